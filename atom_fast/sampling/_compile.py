"""How a `Sampler` meets `torch.compile`.

A step is one opaque operation in the graph. The rows are not its arguments, since their tables are
replaced as they grow. It takes a handle instead: a tensor that holds the sampler's number. The
operation claims to write to it, which keeps a sampler's steps in order and all of them alive. And
being a tensor, another sampler's handle needs no new graph.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from atom_fast._contract.request import MAX_TOP
from atom_fast.sampling._draws import Draws

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SAMPLERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_handle(sampler: object) -> torch.Tensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # Else it could not be written to outside that mode.
            return new_handle(sampler)
    _SAMPLERS[id(sampler)] = sampler
    return torch.full((), id(sampler), dtype=torch.int64, device="cpu")


def fits_the_operation(logits: object, *others: object, dimensions: int = 2) -> bool:
    """What does not is left to an eager step, whose checks name the fault."""
    are_tensors = all(each is None or isinstance(each, torch.Tensor) for each in others)
    return are_tensors and isinstance(logits, torch.Tensor) and logits.ndim == dimensions


# A CUDA graph that Inductor recorded for one sampler would step that one for any handle.
@torch.library.custom_op(
    "atom_fast::sampler_step",
    mutates_args=("handle", "out", "logprobs_out"),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def sampler_step(
    handle: torch.Tensor,
    logits: torch.Tensor,
    bitmask: torch.Tensor | None,
    slots: torch.Tensor | None,
    out: torch.Tensor,
    logprobs_out: torch.Tensor | None,
) -> None:
    # Not through `self.step`, where a subclass's additions would run a second time.
    _SAMPLERS[int(handle)]._eager_step(
        logits, bitmask, slots=slots, out=out, logprobs_out=logprobs_out
    )


def fits_the_report(top: object, mode: object, out: object) -> bool:
    is_whole = isinstance(out, Draws) and all(isinstance(each, torch.Tensor) for each in out)
    is_count = type(top) is int and 0 <= top <= MAX_TOP
    return is_count and isinstance(mode, str) and (out is None or is_whole)


@torch.library.custom_op(
    "atom_fast::sampler_step_with_logprobs",
    mutates_args=("handle", *Draws._fields),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def sampler_step_with_logprobs(
    handle: torch.Tensor,
    logits: torch.Tensor,
    bitmask: torch.Tensor | None,
    slots: torch.Tensor | None,
    top: int,
    mode_name: str,  # torch's functionalisation has a `mode` of its own.
    tokens: torch.Tensor,
    logprobs: torch.Tensor,
    entropy: torch.Tensor,
    top_tokens: torch.Tensor,
    top_logprobs: torch.Tensor,
) -> None:
    out = Draws(tokens, logprobs, entropy, top_tokens, top_logprobs)
    _SAMPLERS[int(handle)]._eager_step_with_logprobs(
        logits, bitmask, slots=slots, top=top, mode=mode_name, out=out
    )


@torch.library.custom_op(
    "atom_fast::sampler_peek", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,)
)
def sampler_peek(
    handle: torch.Tensor,
    logits: torch.Tensor,
    bitmask: torch.Tensor | None,
    after: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    sampler = _SAMPLERS[int(handle)]
    tokens: torch.Tensor = sampler._eager_peek(logits, bitmask, after=after, slots=slots)
    return tokens


@sampler_peek.register_fake
def _(handle: torch.Tensor, logits: torch.Tensor, *others: object) -> torch.Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


@torch.library.custom_op(
    "atom_fast::sampler_verify", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,)
)
def sampler_verify(
    handle: torch.Tensor,
    logits: torch.Tensor,
    drafts: torch.Tensor,
    bitmask: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, counts = _SAMPLERS[int(handle)]._eager_verify(logits, drafts, bitmask, slots=slots)
    return tokens, counts


@sampler_verify.register_fake
def _(handle: torch.Tensor, logits: torch.Tensor, *others: object) -> tuple[torch.Tensor, ...]:
    tokens = logits.new_empty(logits.shape[:2], dtype=torch.int64)
    return tokens, tokens.new_empty(logits.shape[0])


@sampler_step.register_fake
@sampler_step_with_logprobs.register_fake
def _(*arguments: object) -> None:
    """It makes no tensor, and its arguments are checked when it runs."""


def outside_graphs(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For any other use of the rows. A graph would not know that a step changes their tables."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if is_dynamo_compiling():
            untraced: Callable[_P, _T] = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
            return untraced(*args, **kwargs)
        return function(*args, **kwargs)

    return call
