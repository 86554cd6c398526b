"""`token_nats`: the choice of backend, and its place in a compiled graph."""

import torch

from atom_fast import _native
from atom_fast.kernels.backends import choose_backend
from atom_fast.reference import nats as reference
from atom_fast.scoring._logit_rows import check_range, check_tensors, native_layout, row_offsets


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

    For a gradient, a temperature or the entropy, use `token_logprobs`.
    """
    if torch.compiler.is_compiling():
        nats: torch.Tensor = _operation(logits.detach(), targets, backend)
        return nats
    return _token_nats(logits, targets, backend)


def _token_nats(logits: torch.Tensor, targets: torch.Tensor, backend: str) -> torch.Tensor:
    check_tensors(logits, targets)
    device = logits.device
    backend, home = choose_backend(backend, device)
    logits, targets = logits.detach().resolve_neg(), targets.long().contiguous()
    check_range(targets, logits.shape[-1])
    if logits.numel() == 0:
        return torch.zeros_like(targets, dtype=torch.float32)
    if backend == "reference" or logits.dtype == torch.float64:
        return reference.token_nats(logits, targets)

    logits, targets = logits.to(home), targets.to(home)
    nats = torch.empty_like(targets, dtype=torch.float32)
    by_row = row_offsets(logits), targets.view(-1), nats.view(-1)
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
    layout = native_layout(logits)
    _native.token_nats(
        *layout, offsets.numpy(), targets.numpy(), out.numpy(), torch.get_num_threads()
    )
