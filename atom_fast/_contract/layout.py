"""What a sampler's row looks like in memory, worked out from the parameters' declarations.

A row has a header, a fixed mask, a history, and entries: int32 pairs in runs. The Triton kernels
read the layout from here, and csrc/sampling/rows.h is checked against it at import.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.arguments import integer
from atom_fast._base.bitmask import Words, pack_bits
from atom_fast._contract.declarations import Entries, Field, Forbids
from atom_fast._contract.params import DECLARATIONS, MAX_ENTRIES, SamplingParams, float32

_PLACES = [(name, place) for name, each in DECLARATIONS.items() for place in each.places]
_FIELDS = {place.name or name: place for name, place in _PLACES if isinstance(place, Field)}
_RUNS = sorted(
    (place for _, place in _PLACES if isinstance(place, Entries)), key=lambda run: run.order
)
_MASKS = [place for _, place in _PLACES if isinstance(place, Forbids)]

# Every field is 8 bytes wide, so a table of headers is an int64 tensor too.
HEADER = np.dtype(
    [
        ("length", "i8"),  # tokens in the history
        ("step", "i8"),
        ("seed", "u8"),
        ("stream", "i8"),
        ("has_permitted", "i8"),  # whether the fixed mask forbids anything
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

    entries: list[tuple[int, int]] = []
    for run in _RUNS:
        entries += run.pack(params)
        header[run.end] = len(entries)
    integer("the number of entries in the parameters", len(entries), 0, MAX_ENTRIES)

    permitted = np.ones(vocab_size, np.bool_)
    for first, last in (span for mask in _MASKS for span in mask.pack(params)):
        permitted[first : last + 1] = False
    header["has_permitted"] = not permitted.all()
    return PackedParams(
        header.view(np.int64), np.array(entries, np.int32).reshape(-1, 2), pack_bits(permitted)
    )


def _own_value(params: SamplingParams, name: str) -> float:
    value: float = getattr(params, name)
    return float32(value) if isinstance(value, float) else value
