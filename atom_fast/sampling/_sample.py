"""The stateless form of a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from atom_fast._base.arguments import check_size, counts, integer, one_per_row, optional_flag
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._contract.checks import MAX_HISTORY, MAX_VOCAB
from atom_fast._contract.packing import is_greedy
from atom_fast._contract.params import SamplingParams
from atom_fast.sampling._arguments import token_ids
from atom_fast.sampling._compile import outside_graphs
from atom_fast.sampling._rows import new_rows
from atom_fast.sampling._sampler import Sampler


@outside_graphs
def sample(
    logits: torch.Tensor,
    params: SamplingParams | Sequence[SamplingParams],
    *,
    history: Sequence[Sequence[int]] | torch.Tensor | None = None,
    step: int | Sequence[int] | None = None,
    bitmask: torch.Tensor | None = None,
    backend: str = "auto",
    strict: bool | None = None,
) -> torch.Tensor:
    """Draws one token per row and keeps no state. In a loop, a `Sampler` is faster.

    Args:
        logits: float32, float16 or bfloat16 `[rows, vocab]`, with any strides.
        params: one for all rows, which then draw independently, or one per row.
        history: one list of token ids per row.
        step: how many tokens were generated so far; one count, or one per row. A seeded draw needs
            it, as do the vllm dialect's bad words, frequency and presence. Otherwise it is 0.
        bitmask: int32 `[rows, words]`; bit `t % 32` of word `t // 32` allows token `t`.
        backend: "auto", "reference", "cpu" or "triton".
        strict: unless False, a row that fails raises `SamplingError`. With False it gives token 0.

    Returns:
        int64 `[rows]`, on the device of `logits`.
    """
    count, width = check_tensor("logits", logits, LOGIT_TYPES, 2, None)
    if logits.is_meta:
        raise ValueError("logits is on the meta device, which holds no values")
    vocab_size = integer("the vocabulary size of logits", width, 1, MAX_VOCAB)
    rows = new_rows(params, count)
    if step is None and any(
        row.params.seed is not None and not is_greedy(row.params) for row in rows
    ):
        raise ValueError("a seeded draw needs step, or a loop would use the same noise every time")
    if step is None and history is not None and any(_counts_by_step(row.params) for row in rows):
        raise ValueError(
            "the vllm dialect's bad words and its frequency and presence penalties need step, "
            "which says how many of the history's last tokens they see"
        )
    if step is None and history is not None and any(_thinks_from_start(row.params) for row in rows):
        raise ValueError("a thinking_budget with no thinking_start needs step, which it counts")
    steps = counts("step", 0 if step is None else step, count)
    histories = _histories(history, count)
    rows = [
        row._replace(
            history=token_ids(f"history[{index}]", histories[index], vocab_size), step=steps[index]
        )
        for index, row in enumerate(rows)
    ]
    sampler = Sampler.__new__(Sampler)
    room = max((len(row.history) for row in rows), default=0) + 1
    strict = optional_flag("strict", strict, True)
    sampler._start(rows, vocab_size, logits.device, backend, strict, max_history=room)
    return sampler.step(logits, bitmask)


def _counts_by_step(params: SamplingParams) -> bool:
    has_words = any(len(word) > 1 for word in params.bad_words)
    has_counts = bool(params.frequency_penalty or params.presence_penalty)
    return params.dialect == "vllm" and (has_words or has_counts)


def _thinks_from_start(params: SamplingParams) -> bool:
    return params.thinking_budget is not None and not params.thinking_start


def _histories(history: Any, rows: int) -> list[Any]:
    if history is None:
        return [()] * rows
    is_array = isinstance(history, torch.Tensor | np.ndarray) and history.ndim > 1
    if is_array and len(history) == rows:
        # Its rows stay arrays, and come from a GPU in one copy.
        check_size("a row of history", history[0] if rows else (), MAX_HISTORY)
        return list(history.cpu() if isinstance(history, torch.Tensor) else np.asarray(history))
    return one_per_row("history", history, rows)
