"""Checks of the token ids and the slots that a `Sampler` is given."""

import array
import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._base.arguments import integer, iterable, known_length
from atom_fast._base.tensors import check_tensor
from atom_fast._contract.checks import MAX_HISTORY

NO_TOKENS = np.zeros(0, np.int32)

_PIECE = 1 << 16  # How many ids are held as Python objects at a time.
_FEW = 128  # Up to here, a list is quicker to check than an array.
INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def refuse_rows(name: str, found: int, rows: int) -> NoReturn:
    raise ValueError(f"{name} must have {rows} rows, not {found}")


def count_indices(name: str, values: Any, device: torch.device) -> int:
    return check_tensor(name, values, INDEX_TYPES, 1, device)[0]


def checked_indices(name: str, values: Any, rows: int, device: torch.device) -> torch.Tensor:
    found = check_tensor(name, values, INDEX_TYPES, 1, device)[0]
    if found != rows:
        refuse_rows(name, found, rows)
    return values.long().contiguous()  # type: ignore[no-any-return]


def checked_slots(
    slots: Any, rows: int, device: torch.device, state_rows: int, on_host: bool
) -> torch.Tensor:
    """Off the host, the kernels check the values, and report through the status."""
    checked = checked_indices("slots", slots, rows, device)
    if on_host:
        checked = checked.cpu()
        _check_slots(checked.tolist(), state_rows)
    return checked


def _check_slots(slots: list[int], state_rows: int) -> None:
    named = set(slots) - {-1}
    in_range = not named or (min(named) >= 0 and max(named) < state_rows)
    if in_range and len(named) + slots.count(-1) == len(slots):
        return
    for slot, uses in Counter(slots).items():
        integer("a value in slots", slot, -1, state_rows - 1)
        if uses > 1 and slot >= 0:
            raise ValueError(f"slots names row {slot} more than once")


def token_ids(
    name: str, values: Any, vocab_size: int, most: int = MAX_HISTORY
) -> NDArray[np.int32]:
    """At most `most` ids, which may share the memory of `values`."""
    if type(values) in (list, tuple) and len(values) <= min(most, _PIECE):
        return _listed_ids(name, values, vocab_size)
    if (found := known_length(values)) > most:
        raise ValueError(f"{name} has {found} tokens, but max_history is {most}")
    if found and isinstance(values, torch.Tensor | np.ndarray):
        return _array_ids(name, values, vocab_size)
    rest = iter(iterable(name, values))
    pieces, found = [], 0
    while listed := list(itertools.islice(rest, min(_PIECE, most + 1 - found))):
        if (found := found + len(listed)) > most:
            raise ValueError(f"{name} has more than {most} tokens, but max_history is {most}")
        pieces.append(_listed_ids(name, listed, vocab_size))
    return np.concatenate([NO_TOKENS, *pieces])


def _array_ids(name: str, values: Any, vocab_size: int) -> NDArray[np.int32]:
    if values.ndim != 1:
        raise TypeError(f"{name} must have one dimension, not shape {list(values.shape)}")
    if len(values) <= _FEW:
        return _listed_ids(name, values.tolist(), vocab_size)
    each = f"a token id in {name}"
    integer(each, values[:1].tolist()[0], 0, vocab_size - 1)  # Refuses floats and booleans.
    ids = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    if ids.dtype == object or hasattr(ids, "mask"):  # Either may hold a None.
        return _listed_ids(name, ids.tolist(), vocab_size)
    for extreme in (ids.min(), ids.max()):
        integer(each, int(extreme), 0, vocab_size - 1)
    return np.asarray(ids, np.int32)


def _listed_ids(name: str, listed: Sequence[Any], vocab_size: int) -> NDArray[np.int32]:
    if set(map(type, listed)) <= {int}:
        # Histories are long, so plain integers are checked in bulk.
        with contextlib.suppress(OverflowError):
            tokens = np.frombuffer(array.array("I", listed), np.uint32)
            if not listed or tokens.max() < vocab_size:
                return tokens.view(np.int32)
    listed = [integer(f"a token id in {name}", token, 0, vocab_size - 1) for token in listed]
    return np.array(listed, dtype=np.int32)
