"""Logits and their targets, as `token_nats` and `token_logprobs` check them and pass them on."""

import torch

from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast.reference.nats import IGNORED

FLOAT_TYPES = (*LOGIT_TYPES, torch.float64)
_TARGET_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint32, torch.uint16, torch.uint8)


def native_layout(logits: torch.Tensor) -> tuple[int, int, int, int]:
    """The first arguments of the extension's functions."""
    return logits.data_ptr(), LOGIT_TYPES[logits.dtype], logits.shape[-1], logits.stride(-1)


def row_offsets(logits: torch.Tensor) -> torch.Tensor:
    """Where each row starts, in elements. A `reshape` would copy views such as `logits[:, :-1]`."""
    offsets = torch.zeros(1, dtype=torch.int64, device=logits.device)
    for size, stride in zip(logits.shape[:-1], logits.stride()[:-1], strict=True):
        offsets = offsets[:, None].add(torch.arange(size, device=logits.device), alpha=stride)
        offsets = offsets.view(-1)
    return offsets


def check_tensors(
    rows: torch.Tensor,
    targets: torch.Tensor,
    name: str = "logits",
    last: str = "the vocabulary's size",
) -> None:
    check_tensor(name, rows, FLOAT_TYPES)
    check_tensor("targets", targets, _TARGET_TYPES)
    if rows.ndim == 0 or rows.shape[:-1] != targets.shape:
        raise ValueError(
            f"{name} must have the shape of targets and then {last}, "
            f"but {name} is {list(rows.shape)} and targets is {list(targets.shape)}"
        )
    if rows.device != targets.device:
        raise ValueError(f"{name} is on {rows.device}, but targets is on {targets.device}")


def check_range(targets: torch.Tensor, vocab_size: int) -> None:
    outside = ((targets < 0) & (targets != IGNORED)) | (targets >= vocab_size)
    if outside.any():
        position = outside.nonzero()[0].tolist()
        raise ValueError(
            f"target {int(targets[tuple(position)])} at {position} is outside a vocabulary of "
            f"{vocab_size}; only {IGNORED} marks a position to ignore"
        )
