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

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SAMPLERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_handle(sampler: object) -> torch.Tensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # Else it could not be written to outside that mode.
            return new_handle(sampler)
    _SAMPLERS[id(sampler)] = sampler
    return torch.full((), id(sampler), dtype=torch.int64, device="cpu")


def fits_the_operation(logits: object, *others: object) -> bool:
    """What does not is left to an eager step, whose checks name the fault."""
    are_tensors = all(each is None or isinstance(each, torch.Tensor) for each in others)
    return are_tensors and isinstance(logits, torch.Tensor) and logits.ndim == 2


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


@sampler_step.register_fake
def _(*arguments: torch.Tensor | None) -> None:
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
