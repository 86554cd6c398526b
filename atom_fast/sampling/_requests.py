"""Turns a caller's request into a backend's. This runs on every step, so the good case is short."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from atom_fast._base.arguments import integer
from atom_fast._base.bitmask import words_for
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._contract.checks import MAX_VOCAB
from atom_fast._contract.request import (
    MAX_DRAFTS,
    MAX_TOP,
    PROBABILITIES,
    VERIFY,
    Report,
    Request,
    Tables,
    checked_mode,
)
from atom_fast.sampling._arguments import INDEX_TYPES, checked_slots, refuse_rows, token_ids

_FIGURES = {
    "out.logprobs": torch.float32,
    "out.entropy": torch.float32,
    "out.top_tokens": torch.int64,
    "out.top_logprobs": torch.float32,
}


def check_request(request: Request, state: Tables, device: torch.device, on_host: bool) -> int:
    """Returns the number of rows of logits. Ids and slots are read only if they are `on_host`."""
    logits, verifies = request.logits, request.kind is VERIFY
    shape = check_tensor("logits", logits, LOGIT_TYPES, 3 if verifies else 2, device)
    rows = shape[0]
    if shape[-1] != state.vocab_size:
        raise ValueError(f"logits has {shape[-1]} columns, but vocab_size is {state.vocab_size}")
    if logits.is_neg():  # A view whose sign torch has yet to apply.
        request.logits = logits.resolve_neg()
    if request.slots is not None:
        request.slots = checked_slots(request.slots, rows, device, state.rows, on_host)
    elif rows != state.rows:
        raise ValueError(
            f"logits has {rows} rows, but the sampler has {state.rows}: pass slots to step some"
        )
    if verifies or request.drafts is not None:
        request.drafts = _checked_drafts(request, on_host)
    if request.bitmask is not None:
        request.bitmask = _checked_bitmask(request.bitmask, shape, device)
    if request.report is not None:
        _check_report(request.report, shape[:-1], device)
    if request.tokens is not None or (request.report and request.report.figures):
        name = "out" if request.report is None else "out.tokens"
        _check_output(name, request.tokens, torch.int64, shape[:-1], device)
    if request.logprobs is not None:
        _check_output("logprobs_out", request.logprobs, torch.float32, (rows,), device)
    if request.kept is not None:
        words = words_for(state.vocab_size)
        _check_output("kept_out", request.kept, torch.int32, (*shape[:-1], words), device)
        if request.bitmask is not None and _share_memory(request.bitmask, request.kept):
            request.bitmask = request.bitmask.clone()  # A backend may clear the sets first.
    return rows


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def has_strided_outputs(request: Request) -> bool:
    """Of those that a backend needs contiguous."""
    figures = request.report.figures if request.report else ()
    outputs = figures if request.kept is None else (*figures, request.kept)
    return not all(map(torch.Tensor.is_contiguous, outputs))


def add_outputs(request: Request, rows: int, new_ids: Callable[..., torch.Tensor]) -> None:
    """Those that the caller did not bring. `new_ids` takes the sizes of an int64 tensor."""
    logits, report = request.logits, request.report
    if request.kind is PROBABILITIES:
        request.probabilities = logits.new_empty(logits.shape, dtype=torch.float32)
    elif request.tokens is None:
        if request.kind is VERIFY:
            request.tokens, request.counts = new_ids(rows, logits.shape[1]), new_ids(rows)
        else:
            request.tokens = new_ids(rows)
        if report is not None:
            # Each call is a microsecond, and these forms have the least to parse.
            shape, top = request.tokens.shape, report.top
            logprobs = logits.new_empty(*shape, dtype=torch.float32)
            floats = logprobs.new_empty
            report.figures = logprobs, floats(*shape), new_ids(*shape, top), floats(*shape, top)


def _checked_drafts(request: Request, on_host: bool) -> torch.Tensor | None:
    logits, verifies = request.logits, request.kind is VERIFY
    name, given = "drafts" if verifies else "after", request.drafts
    rows, columns = check_tensor(name, given, INDEX_TYPES, 2, logits.device)
    if rows != len(logits):
        refuse_rows(name, rows, len(logits))
    if columns > MAX_DRAFTS:
        raise ValueError(f"{name} has {columns} tokens per row, but the limit is {MAX_DRAFTS}")
    if verifies and logits.shape[1] != columns + 1:
        raise ValueError(
            f"logits has {logits.shape[1]} positions, but {columns} drafts per row need "
            f"{columns + 1}"
        )
    if given is None or not columns:
        return None
    drafts = given.long().contiguous().resolve_neg()
    if on_host and not verifies:  # In `verify`, an id that is no token is only a miss.
        ids = drafts.numpy(force=True)
        if request.slots is not None:
            ids = ids[request.slots.numpy() >= 0]
        token_ids(
            name, ids[np.logical_and.accumulate(ids != -1, axis=1)], logits.shape[1], ids.size
        )
    return drafts


def _checked_bitmask(
    bitmask: torch.Tensor, shape: torch.Size, device: torch.device
) -> torch.Tensor:
    """`shape` is that of the logits."""
    found = check_tensor("bitmask", bitmask, (torch.int32,), len(shape), device)
    if len(shape) == 3 and found[:2] != shape[:2]:
        raise ValueError(
            f"bitmask must have shape [{shape[0]}, {shape[1]}, words], not {list(found)}"
        )
    if found[0] != shape[0]:
        refuse_rows("bitmask", found[0], shape[0])
    if bitmask.stride()[-1] == 1:
        return bitmask
    return bitmask[..., : words_for(MAX_VOCAB)].contiguous()


def _check_report(report: Report, shape: tuple[int, ...], device: torch.device) -> None:
    report.top = top = integer("top", report.top, 0, MAX_TOP)
    checked_mode("mode", report.mode)
    for (name, dtype), figure in zip(_FIGURES.items(), report.figures, strict=False):
        _check_output(name, figure, dtype, (*shape, top) if "top" in name else shape, device)


def _check_output(
    name: str, output: Any, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    if (found := check_tensor(name, output, (dtype,), None, device)) != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(found)}")
    if not output.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(shape, output.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded: several of its values share one element")
