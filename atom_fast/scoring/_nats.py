"""`token_nats`: its checks, and the choice of backend."""

import torch

from atom_fast import _native
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast.kernels.backends import choose_backend
from atom_fast.reference import nats as reference

_LOGIT_TYPES = (*LOGIT_TYPES, torch.float64)
_TARGET_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint32, torch.uint16, torch.uint8)


def token_nats(
    logits: torch.Tensor, targets: torch.Tensor, *, backend: str = "auto"
) -> torch.Tensor:
    """Each position's negative log-likelihood, `-log softmax(logits)[target]`.

    `logits` is `[..., V]` in float32, float16 or bfloat16, with any strides, and is not copied.
    float64 is taken too, at the reference's speed. `targets` holds integers, `[...]`, on the same
    device, and is not shifted. `backend` is "auto", "cpu", "triton" or "reference".

    Returns float32 `[...]` on that device, with no gradient. A target of -100 gives 0, and its row
    is not read. A target whose logit is -inf gives inf. A row with a NaN, a +inf, or nothing but
    -inf gives NaN. On a GPU, checking the targets waits for the device once.
    """
    if torch.compiler.is_compiling():
        nats: torch.Tensor = _operation(logits.detach(), targets, backend)
        return nats
    return _token_nats(logits, targets, backend)


def _token_nats(logits: torch.Tensor, targets: torch.Tensor, backend: str) -> torch.Tensor:
    _check_tensors(logits, targets)
    device = logits.device
    backend, home = choose_backend(backend, device)
    logits, targets = logits.detach().resolve_neg(), targets.long().contiguous()
    _check_range(targets, logits.shape[-1])
    if logits.numel() == 0:
        return torch.zeros_like(targets, dtype=torch.float32)
    if backend == "reference" or logits.dtype == torch.float64:
        return reference.token_nats(logits, targets)

    logits, targets = logits.to(home), targets.to(home)
    nats = torch.empty_like(targets, dtype=torch.float32)
    by_row = _row_offsets(logits), targets.view(-1), nats.view(-1)
    if backend == "triton":
        from atom_fast.kernels.nats import write_nats

        write_nats(logits, *by_row)
    else:
        _write_on_cpu(logits, *by_row)
    return nats.to(device)


# For `torch.compile` only, as the dispatch would slow a small call. Checking the targets reads
# them back, which no CUDA graph can hold.
_operation = torch.library.custom_op(
    "atom_fast::token_nats", _token_nats, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operation.register_fake
def _(logits: torch.Tensor, targets: torch.Tensor, backend: str) -> torch.Tensor:
    return targets.new_empty(targets.shape, dtype=torch.float32)


def _write_on_cpu(
    logits: torch.Tensor, offsets: torch.Tensor, targets: torch.Tensor, out: torch.Tensor
) -> None:
    layout = logits.data_ptr(), LOGIT_TYPES[logits.dtype], logits.shape[-1], logits.stride(-1)
    _native.token_nats(
        *layout, offsets.numpy(), targets.numpy(), out.numpy(), torch.get_num_threads()
    )


def _row_offsets(logits: torch.Tensor) -> torch.Tensor:
    """Where each row starts, in elements. A `reshape` would copy views such as `logits[:, :-1]`."""
    offsets = torch.zeros(1, dtype=torch.int64, device=logits.device)
    for size, stride in zip(logits.shape[:-1], logits.stride()[:-1], strict=True):
        offsets = offsets[:, None].add(torch.arange(size, device=logits.device), alpha=stride)
        offsets = offsets.view(-1)
    return offsets


def _check_tensors(logits: torch.Tensor, targets: torch.Tensor) -> None:
    check_tensor("logits", logits, _LOGIT_TYPES)
    check_tensor("targets", targets, _TARGET_TYPES)
    if logits.ndim == 0 or logits.shape[:-1] != targets.shape:
        raise ValueError(
            "logits must have the shape of targets and then the vocabulary's size, "
            f"but logits is {list(logits.shape)} and targets is {list(targets.shape)}"
        )
    if logits.device != targets.device:
        raise ValueError(f"logits is on {logits.device}, but targets is on {targets.device}")


def _check_range(targets: torch.Tensor, vocab_size: int) -> None:
    outside = ((targets < 0) & (targets != reference.IGNORED)) | (targets >= vocab_size)
    if outside.any():
        position = outside.nonzero()[0].tolist()
        raise ValueError(
            f"target {int(targets[tuple(position)])} at {position} is outside a vocabulary of "
            f"{vocab_size}; only {reference.IGNORED} marks a position to ignore"
        )
