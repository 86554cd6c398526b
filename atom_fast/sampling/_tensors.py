"""Checks of tensor arguments. They run on every step, so the good case is kept short."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NoReturn

import torch

from atom_fast.sampling._values import integer

LOGIT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str,
    value: Any,
    types: Collection[torch.dtype],
    dimensions: int | None = None,
    device: torch.device | None = None,
) -> torch.Size:
    """Returns the shape."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}")
    if value.dtype not in types:
        raise TypeError(f"{name} must be {' or '.join(map(str, types))}, not {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the sampler is on {device}")
    shape = value.shape
    if len(shape) != dimensions and dimensions is not None:
        raise ValueError(f"{name} must have {dimensions} dimensions, not shape {list(shape)}")
    return shape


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
