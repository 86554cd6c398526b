"""What `Sampler.step_with_logprobs` returns, and the checks of its own arguments."""

from typing import Any, NamedTuple

import torch

from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import check_tensor
from atom_fast._contract.request import Mode

MODES = {mode.name.lower(): mode for mode in Mode}


class _Tensors(NamedTuple):
    tokens: torch.Tensor
    logprobs: torch.Tensor
    entropy: torch.Tensor
    top_tokens: torch.Tensor
    top_logprobs: torch.Tensor


class Draws(PickledByName, _Tensors):
    """A step's tokens, with figures in nats on each row's distribution. A named tuple.

    Attributes:
        tokens: int64 `[n]`.
        logprobs: float32 `[n]`, of those tokens.
        entropy: float32 `[n]`.
        top_tokens: int64 `[n, top]`, best first, and the lower id first on a tie.
        top_logprobs: float32 `[n, top]`. Places past the support hold `fill_token` and -inf.
    """

    __slots__ = ()


def new_draws(like: torch.Tensor, rows: int, top: int) -> Draws:
    ids, floats = like.new_empty(rows, dtype=torch.int64), like.new_empty(rows, dtype=torch.float32)
    # Each call is a microsecond, and these forms have the least to parse.
    new_floats = floats.new_empty
    return Draws(ids, floats, new_floats(rows), ids.new_empty(rows, top), new_floats(rows, top))


def checked_mode(mode: Any) -> Mode:
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string, not {type(mode).__name__}")
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
    return MODES[mode]


def check_draws(out: Any, rows: int, top: int, device: torch.device) -> None:
    if not isinstance(out, Draws):
        raise TypeError(f"out must be a Draws, not {type(out).__name__}")
    _check_field("out.tokens", out.tokens, torch.int64, (rows,), device)
    _check_field("out.logprobs", out.logprobs, torch.float32, (rows,), device)
    _check_field("out.entropy", out.entropy, torch.float32, (rows,), device)
    _check_field("out.top_tokens", out.top_tokens, torch.int64, (rows, top), device)
    _check_field("out.top_logprobs", out.top_logprobs, torch.float32, (rows, top), device)


def _check_field(
    name: str, field: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    if (found := check_tensor(name, field, (dtype,), None, device)) != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(found)}")
    if not field.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(shape, field.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded: several of its values share one element")


def contiguous_stand_ins(out: Draws) -> Draws:
    """What a backend writes to: `out` itself, or a copy with fresh tensors for the strided ones."""
    if all(map(torch.Tensor.is_contiguous, out)):
        return out
    return Draws(*(each if each.is_contiguous() else each.new_empty(each.shape) for each in out))


def copy_draws(source: Draws, target: Draws) -> None:
    with torch.inference_mode():  # Only here may any tensor be written to, as a backend does.
        for written, wanted in zip(source, target, strict=True):
            if written is not wanted:
                wanted.copy_(written)
