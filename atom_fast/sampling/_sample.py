from collections.abc import Sequence

import numpy as np
import torch

from atom_fast.sampling._new_rows import new_rows
from atom_fast.sampling._params import SamplingParams
from atom_fast.sampling._stepper import Stepper
from atom_fast.sampling._tensors import LOGIT_TYPES, check_tensor
from atom_fast.sampling._values import (
    MAX_VOCAB,
    counts,
    integer,
    one_a_row,
    optional_flag,
    token_ids,
)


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
    """Draws one token a row and keeps no state. In a loop, a `Sampler` is faster.

    Args:
        logits: float32, float16 or bfloat16 `[rows, vocab]`, with any strides.
        params: one for all rows, which then draw independently, or one a row.
        history: one list of token ids a row.
        step: how many tokens were generated so far; one count, or one a row. A seeded draw needs
            it, and otherwise it defaults to 0.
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
    if step is None and any(_is_seeded_draw(row.params) for row in rows):
        raise ValueError("a seeded draw needs step, or a loop would use the same noise every time")
    steps = counts("step", 0 if step is None else step, count)
    histories = [()] * count if history is None else one_a_row("history", history, count)
    rows = [
        row._replace(
            history=token_ids(f"history[{index}]", histories[index], vocab_size), step=steps[index]
        )
        for index, row in enumerate(rows)
    ]
    stepper = Stepper(
        rows,
        vocab_size,
        logits.device,
        backend,
        strict=optional_flag("strict", strict, True),
        max_history=max((len(row.history) for row in rows), default=0) + 1,
    )
    return stepper.step(logits, bitmask)


def _is_seeded_draw(params: SamplingParams) -> bool:
    return params.seed is not None and bool(np.float32(params.temperature)) and params.top_k != 1
