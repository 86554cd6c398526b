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

from atom_fast._contract.request import MAX_TOP, VERIFY, Kind, Report, Request
from atom_fast.sampling._requests import add_outputs

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SAMPLERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_handle(sampler: object) -> torch.Tensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # Else it could not be written to outside that mode.
            return new_handle(sampler)
    _SAMPLERS[id(sampler)] = sampler
    return torch.full((), id(sampler), dtype=torch.int64, device="cpu")


def serve_in_graph(sampler: Any, request: Request) -> Request:
    """`Sampler._serve`, while torch.compile traces it."""
    if not _fits_the_operation(request):
        served: Request = torch.compiler.disable(sampler._serve)(request)  # type: ignore[no-untyped-call]
        return served
    logits, report = request.logits, request.report
    add_outputs(request, logits.shape[0], lambda *sizes: logits.new_empty(sizes, dtype=torch.int64))
    inputs = logits.detach(), request.bitmask, request.slots, request.drafts
    outputs = request.tokens, request.logprobs, request.counts, request.kept
    figures = ("", 0, []) if report is None else (report.mode, report.top, list(report.figures))
    sampler_step(sampler._handle, request.kind.value, *inputs, *outputs, *figures)
    return request


def _fits_the_operation(request: Request) -> bool:
    """What does not is left to an eager step, whose checks name the fault."""
    logits, report = request.logits, request.report
    optional = request.bitmask, request.slots, request.drafts, request.tokens, request.logprobs
    tensors = [logits, *(each for each in (*optional, request.kept) if each is not None)]
    if report is not None:
        tensors += report.figures
        is_count = type(report.top) is int and 0 <= report.top <= MAX_TOP
        if not (is_count and isinstance(report.mode, str)):
            return False
    are_tensors = all(isinstance(each, torch.Tensor) for each in tensors)
    dimensions = 3 if request.kind is VERIFY else 2
    return are_tensors and logits.ndim == dimensions and request.head is None


# A CUDA graph that Inductor recorded for one sampler would step that one for any handle.
@torch.library.custom_op(
    "atom_fast::sampler_step",
    mutates_args=("handle", "tokens", "logprobs", "counts", "kept", "figures"),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def sampler_step(
    handle: torch.Tensor,
    kind: int,
    logits: torch.Tensor,
    bitmask: torch.Tensor | None,
    slots: torch.Tensor | None,
    drafts: torch.Tensor | None,
    tokens: torch.Tensor,
    logprobs: torch.Tensor | None,
    counts: torch.Tensor | None,
    kept: torch.Tensor | None,
    mode_name: str,  # torch's functionalisation has a `mode` of its own.
    top: int,
    figures: list[torch.Tensor],
) -> None:
    report = Report(mode_name, top, tuple(figures)) if figures else None
    request = Request(logits, bitmask, slots, tokens, logprobs, Kind(kind), drafts, report)
    request.counts, request.kept = counts, kept
    _SAMPLERS[int(handle)]._serve(request)


@sampler_step.register_fake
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
