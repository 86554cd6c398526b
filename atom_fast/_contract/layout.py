"""What a sampler's row looks like in memory, worked out from the parameters' declarations.

A row has a header, a fixed mask, a history, and entries: int32 pairs in runs. The Triton kernels
read the layout from here, and csrc/sampling/rows.h is checked against it at import.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.arguments import integer
from atom_fast._base.bitmask import Words, pack_bits, pack_ranges
from atom_fast._contract.checks import MAX_ENTRIES, float32
from atom_fast._contract.declarations import Entries, Field, Forbids, ForbidsRanges, Permits
from atom_fast._contract.params import DECLARATIONS, SamplingParams

_PLACES = [(name, place) for name, each in DECLARATIONS.items() for place in each.places]
_FIELDS = {place.name or name: place for name, place in _PLACES if isinstance(place, Field)}
_RUNS = sorted(
    (place for _, place in _PLACES if isinstance(place, Entries)), key=lambda run: run.order
)
_FORBIDS = [place for _, place in _PLACES if isinstance(place, Forbids)]
_RANGES = [place for _, place in _PLACES if isinstance(place, ForbidsRanges)]
_PERMITS = [place for _, place in _PLACES if isinstance(place, Permits)]

# Every field is 8 bytes wide, so a table of headers is an int64 tensor too.
HEADER = np.dtype(
    [
        ("length", "i8"),  # tokens in the history
        ("step", "i8"),
        ("seed", "u8"),
        ("stream", "i8"),
        ("has_permitted", "i8"),  # whether the fixed mask forbids anything
        ("needs_all_logits", "i8"),  # whether it uses a stage that an output head's bound fails
        *((name, field.type) for name, field in _FIELDS.items()),
        *((run.end, "i8") for run in _RUNS),
    ]
)
FIELD: dict[str, int] = {name: index for index, name in enumerate(HEADER.names or ())}


class PackedParams(NamedTuple):
    header: NDArray[np.int64]  # with no history, step or key yet
    entries: NDArray[np.int32]  # [count, 2]
    permitted: Words  # the fixed mask


@functools.lru_cache(maxsize=64)
def pack(params: SamplingParams, vocab_size: int) -> PackedParams:
    """Raises ValueError if `params` names a token past the vocabulary."""
    for name, declared in DECLARATIONS.items():
        if declared.ids is not None:
            highest = max(declared.ids(getattr(params, name)), default=0)
            integer(f"a token id in {name}", highest, 0, vocab_size - 1)

    header = np.zeros(1, HEADER)
    for name, field in _FIELDS.items():
        header[name] = field.pack(params, vocab_size) if field.pack else _own_value(params, name)

    header["needs_all_logits"] = any(
        not declared.keeps_bound and getattr(params, name) != declared.default
        for name, declared in DECLARATIONS.items()
    )

    entries: list[tuple[int, int]] = []
    for run in _RUNS:
        entries += run.pack(params)
        header[run.end] = len(entries)
    integer("the number of entries in the parameters", len(entries), 0, MAX_ENTRIES)

    everything = pack_bits(np.ones(vocab_size, np.bool_))
    permitted = _fixed_mask(params, everything, vocab_size)
    header["has_permitted"] = not np.array_equal(permitted, everything)
    return PackedParams(header.view(np.int64), _pair_array(entries).astype(np.int32), permitted)


def _fixed_mask(params: SamplingParams, words: Words, vocab_size: int) -> Words:
    for permits in _PERMITS:
        if (tokens := permits.pack(params)) is not None:
            words = words & _pack_tokens(tokens, vocab_size)
    for forbids in _FORBIDS:
        if tokens := forbids.pack(params):
            words = words & ~_pack_tokens(tokens, vocab_size)
    for place in _RANGES:
        if len(ranges := _pair_array(place.pack(params))):
            words = words & ~pack_ranges(ranges, vocab_size)
    return words


def _pack_tokens(tokens: Sequence[int], vocab_size: int) -> Words:
    flags = np.zeros(vocab_size, np.bool_)
    flags[np.fromiter(tokens, np.int64, len(tokens))] = True
    return pack_bits(flags)


def _pair_array(pairs: Iterable[tuple[int, int]]) -> NDArray[np.int64]:
    """Several times quicker than `np.array`, which has to find the shape."""
    return np.fromiter(itertools.chain.from_iterable(pairs), np.int64).reshape(-1, 2)


def _own_value(params: SamplingParams, name: str) -> float:
    value: float = getattr(params, name)
    return float32(value) if isinstance(value, float) else value
