"""`token_logprobs`: its two passes on each backend, and their place in autograd."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from atom_fast import _native
from atom_fast._base.arguments import non_negative
from atom_fast._base.pickles import PickledByName
from atom_fast.kernels.backends import choose_backend
from atom_fast.reference import token_logprobs as reference
from atom_fast.scoring._kept_sets import checked_sets
from atom_fast.scoring._logit_rows import check_range, check_tensors, native_layout, row_offsets

_FLOAT32_MAX = torch.finfo(torch.float32).max
# The backward pass keeps each row's best logit, total weight and mean gap: see the C++ `Softmax`.
_SOFTMAX_FIELDS = 3


class _Fields(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


class TokenLogprobs(PickledByName, _Fields):
    """A named tuple of each position's `logprobs` and `entropy`, in nats."""

    __slots__ = ()


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    kept: Tensor | None = None,
    backend: str = "auto",
) -> TokenLogprobs:
    """Each target's log-probability under `softmax(logits / temperature)`, and that one's entropy.

    `logits` is `[..., V]` in float32, float16 or bfloat16, with any strides, and is not copied.
    float64 is taken too, at the reference's speed. `targets` holds integers, `[...]`, on the same
    device, and is not shifted. `temperature` is rounded to float32, and 0 means 1, as in the
    sampler's scaled mode. `backend` is "auto", "cpu", "triton" or "reference".

    Both results are `[...]` on that device, in float32, or float64 for float64 logits. They can be
    differentiated once by the logits, which makes no tensor of their size but the gradient.

    A target of -100 gives 0 for both and for its row's gradient, and the row is not read. A logit
    of -inf has probability 0. A row with a NaN, a +inf, or nothing but -inf gives NaN. On a GPU,
    checking the targets waits for the device once.

    `kept` is integer `[..., k]`: the ids that each token was drawn from, padded with -1. Both
    results are then those of the softmax over these ids alone.
    """
    check_tensors(logits, targets)
    if kept is not None:
        sets = checked_sets(kept, targets, logits.shape[-1])
        members = logits.gather(-1, kept.long().where(sets.is_member, 0))
        logits, targets = members.where(sets.is_member, -math.inf), sets.places
    if isinstance(temperature, Tensor) and temperature.requires_grad:
        raise ValueError("temperature gets no gradient: to learn it, divide the logits by it")
    # As a number, each new temperature would compile the caller again.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    if torch.compiler.is_compiling():
        logprobs, entropy, _ = _forward_operation(logits, targets, one * temperature, backend)
    else:
        checked = one * _effective(temperature)
        logprobs, entropy, _ = _Forward.apply(logits, targets, checked, backend)  # type: ignore[no-untyped-call]
    return TokenLogprobs(logprobs, entropy)


def _effective(temperature: float | Tensor) -> float:
    return float(np.float32(non_negative("temperature", temperature))) or 1.0


def _scale(temperature: float) -> float:
    """A token's weight is 2 ** ((logit - the best logit) * this), as in the sampler."""
    return float(np.float32(min(math.log2(math.e) / temperature, _FLOAT32_MAX)))


def _empty_results(logits: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    shape, dtype = logits.shape[:-1], torch.promote_types(logits.dtype, torch.float32)
    softmaxes = logits.new_empty((*shape, _SOFTMAX_FIELDS), dtype=torch.float32)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=dtype), softmaxes


def _empty_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _forward(
    logits: Tensor, targets: Tensor, given_temperature: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the two results, and what `_backward` needs of each row's softmax."""
    device, temperature = logits.device, _effective(given_temperature)
    backend, home = choose_backend(backend, device)
    logits, targets = logits.detach().resolve_neg(), targets.long().contiguous()
    check_range(targets, logits.shape[-1])
    if backend == "reference" or logits.dtype == torch.float64 or logits.numel() == 0:
        logprobs, entropy, softmaxes = _empty_results(logits)
        exact = reference.token_logprobs(logits, targets, temperature)
        return logprobs.copy_(exact[0]), entropy.copy_(exact[1]), softmaxes.zero_()

    logits = logits.to(home)
    logprobs, entropy, softmaxes = results = _empty_results(logits)
    by_row = [each.view(-1) for each in (row_offsets(logits), targets.to(home), *results)]
    if backend == "triton":
        from atom_fast.kernels.nats import write_logprobs

        write_logprobs(logits, _scale(temperature), *by_row)
    else:
        arrays = (each.numpy() for each in by_row)
        threads = torch.get_num_threads()
        _native.token_logprobs(*native_layout(logits), _scale(temperature), threads, *arrays)
    return logprobs.to(device), entropy.to(device), softmaxes.to(device)


def _backward(
    logits: Tensor,
    targets: Tensor,
    given_temperature: Tensor,
    softmaxes: Tensor,
    by_logprob: Tensor,
    by_entropy: Tensor,
    backend: str,
) -> Tensor:
    device, temperature = logits.device, _effective(given_temperature)
    backend, home = choose_backend(backend, device)
    logits, targets = logits.detach().resolve_neg(), targets.long()
    if backend == "reference" or logits.dtype == torch.float64 or logits.numel() == 0:
        return reference.gradient(logits, targets, temperature, by_logprob, by_entropy).to(device)

    logits = logits.to(home)
    gradient = _empty_gradient(logits)
    given = row_offsets(logits), targets, softmaxes, by_logprob, by_entropy
    by_row = [each.detach().to(home).resolve_neg().contiguous().view(-1) for each in given]
    if backend == "triton":
        from atom_fast.kernels.nats import write_gradient

        write_gradient(logits, _scale(temperature), gradient, *by_row)
    else:
        arrays = (each.numpy() for each in by_row)
        settings = _scale(temperature), torch.get_num_threads(), gradient.data_ptr()
        _native.token_logprobs_gradient(*native_layout(logits), *settings, *arrays)
    return gradient.to(device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(output[2])


def _derivative(backward: Callable[..., Tensor]) -> Callable[..., tuple[Tensor | None, ...]]:
    def by_inputs(
        ctx: Any, by_logprob: Tensor, by_entropy: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        return backward(*ctx.saved_tensors, by_logprob, by_entropy, ctx.backend), None, None, None

    return by_inputs


class _Backward(torch.autograd.Function):
    """`once_differentiable` would let a penalty on the gradient pass for a constant."""

    forward = staticmethod(_backward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "token_logprobs cannot be differentiated twice: "
            "use torch's log_softmax where a second derivative is needed"
        )


class _Forward(torch.autograd.Function):
    forward = staticmethod(_forward)
    setup_context = staticmethod(_remember)
    backward = staticmethod(_derivative(_Backward.apply))


# For `torch.compile` only: an operation loads the compiler on its first call, and takes a forward
# derivative for 0. Both passes read values on the host, which no CUDA graph can hold.
_forward_operation = torch.library.custom_op(
    "atom_fast::token_logprobs", _forward, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_backward_operation = torch.library.custom_op(
    "atom_fast::token_logprobs_backward",
    _backward,
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
)
_forward_operation.register_fake(_empty_results)
_backward_operation.register_fake(_empty_gradient)
_forward_operation.register_autograd(_derivative(_backward_operation), setup_context=_remember)
_backward_operation.register_autograd(_Backward.backward)
