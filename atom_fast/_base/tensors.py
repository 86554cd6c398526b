"""Checks of tensors and devices. Some run on every step, so the good case is kept short."""

from collections.abc import Collection
from typing import Any

import torch

# The types of logits, with their numbers in csrc/simd/float_types.h.
LOGIT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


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


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device as its tensors will report it: "cuda" becomes "cuda:0"."""
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {device!r} cannot be used: {reason}") from error
    if resolved.type == "meta":
        raise ValueError("device 'meta' cannot be used: it holds no values")
    return resolved
