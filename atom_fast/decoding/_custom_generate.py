"""Runs the decode loop from inside transformers' `model.generate`."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from atom_fast._adapters.custom_call import CustomCall
from atom_fast._adapters.generate_call import current_call
from atom_fast.decoding._generate import continue_ids
from atom_fast.decoding._output import Delta
from atom_fast.sampling import SamplingParams


def custom_generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    stop_strings: str | Sequence[str] | None = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=atom_fast.custom_generate)`, which calls it.

    Returns what transformers would: int64 `[rows, length]` with the prompts and padding, or an
    output that holds it as `sequences`. Sampling has the same distribution but other tokens.

    Raises:
        ValueError: names each argument that the loop cannot honour.
    """
    if (running := current_call()) is None or running.config is not generation_config:
        raise TypeError(
            "do not call custom_generate: pass it as model.generate(custom_generate=...)"
        )
    streamer = running.argument("streamer")
    try:
        call = CustomCall(running, model, input_ids)
        criteria = call.with_stop_strings(stopping_criteria, stop_strings)
        # The sampler does the work of `logits_processor`, which was made from the same config.
        params = SamplingParams.from_generation_config(call.sampling_fields())
        deltas = continue_ids(
            model,
            call.prompts,
            dataclasses.replace(params, stop_tokens=()),  # An EOS may be outside the vocabulary.
            most=call.max_new_tokens,
            ends=call.ends,
            draft=call.draft,
        )
        return call.result(_extended(input_ids, deltas, call.pad, criteria, streamer))
    finally:
        if streamer is not None:  # After an error too, or its reader would wait for ever.
            streamer.end()


def _extended(
    sequences: torch.Tensor, deltas: Iterator[Delta], pad: int | None, criteria: Any, streamer: Any
) -> torch.Tensor:
    """Adds one column at a time, as criteria and streamers expect, though rows may run ahead."""
    rows = _Rows(deltas, len(sequences))
    stopped = [False] * len(sequences)
    while not all(stopped):
        tokens = [
            None if has_stopped and pad is not None else rows.next_token(row)
            for row, has_stopped in enumerate(stopped)
        ]
        # A row also runs out at the last position that the model has.
        if set(tokens) == {None} or (pad is None and None in tokens):
            break
        column = sequences.new_tensor([pad if x is None else x for x in tokens], dtype=torch.int64)
        sequences = torch.cat([sequences, column[:, None]], dim=1)
        if streamer is not None:
            streamer.put(column.cpu())
        verdicts = criteria(sequences, None).tolist()
        stopped = [before or now for before, now in zip(stopped, verdicts, strict=True)]
    return sequences


class _Rows:
    """Reads the loop no further than the token that is asked for."""

    def __init__(self, deltas: Iterator[Delta], count: int) -> None:
        self._deltas = deltas
        self._waiting: list[collections.deque[int]] = [collections.deque() for _ in range(count)]
        self._ended: set[int] = set()

    def next_token(self, row: int) -> int | None:
        while not self._waiting[row]:
            if row in self._ended or (delta := next(self._deltas, None)) is None:
                return None
            self._waiting[delta.row].append(delta.token)
            if delta.finish_reason:
                self._ended.add(delta.row)
        return self._waiting[row].popleft()
