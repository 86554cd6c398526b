"""Checks of what a `Sampler` is given. Most run on every step, so the good case is kept short."""

import array
import contextlib
from collections import Counter
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._base.arguments import integer, items
from atom_fast._base.tensors import check_tensor

_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def refuse_rows(name: str, found: int, rows: int) -> NoReturn:
    raise ValueError(f"{name} must have {rows} rows, not {found}")


def checked_bitmask(bitmask: torch.Tensor, rows: int, device: torch.device) -> torch.Tensor:
    found = check_tensor("bitmask", bitmask, (torch.int32,), 2, device)[0]
    if found != rows:
        refuse_rows("bitmask", found, rows)
    return bitmask if bitmask.stride()[1] == 1 else bitmask.contiguous()


def checked_indices(name: str, values: Any, device: torch.device) -> torch.Tensor:
    check_tensor(name, values, _INDEX_TYPES, 1, device)
    return values.long().contiguous()  # type: ignore[no-any-return]


def check_host_slots(slots: list[int], state_rows: int) -> None:
    """On a GPU the kernels make these checks, and report through the status."""
    named = set(slots) - {-1}
    in_range = not named or (min(named) >= 0 and max(named) < state_rows)
    if in_range and len(named) + slots.count(-1) == len(slots):
        return
    for slot, uses in Counter(slots).items():
        integer("a value in slots", slot, -1, state_rows - 1)
        if uses > 1 and slot >= 0:
            raise ValueError(f"slots names row {slot} more than once")


def check_output(
    name: str, output: torch.Tensor, dtype: torch.dtype, rows: int, device: torch.device
) -> None:
    found = check_tensor(name, output, (dtype,), 1, device)[0]
    if found != rows:
        refuse_rows(name, found, rows)
    if rows > 1 and output.stride()[0] == 0:
        raise ValueError(f"{name} is expanded: its rows share one element")


def token_ids(name: str, values: Any, vocab_size: int) -> NDArray[np.int32]:
    listed = items(name, values)
    if set(map(type, listed)) <= {int}:
        # Histories are long, so plain integers are checked in bulk.
        with contextlib.suppress(OverflowError):
            tokens = np.frombuffer(array.array("I", listed), np.uint32)
            if not listed or tokens.max() < vocab_size:
                return tokens.view(np.int32)
    listed = [integer(f"a token id in {name}", token, 0, vocab_size - 1) for token in listed]
    return np.array(listed, dtype=np.int32)
