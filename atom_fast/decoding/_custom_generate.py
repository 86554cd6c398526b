"""Runs the decode loop from inside transformers' `model.generate`."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from atom_fast._adapters.custom_call import CustomCall
from atom_fast._adapters.generate_call import current_call
from atom_fast._base.arguments import optional_flag
from atom_fast.decoding import _rows
from atom_fast.decoding._generate import continue_ids
from atom_fast.decoding._output import Delta
from atom_fast.grammar import Grammar, Vocabulary
from atom_fast.sampling import SamplingParams


def custom_generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    stop_strings: str | Sequence[str] | None = None,
    params: _rows.Params = None,
    grammar: _rows.Grammars = None,
    count_prompt: bool | None = None,
    fuse_head: bool | None = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=atom_fast.custom_generate)`, which calls it.

    Returns what transformers would: int64 `[rows, length]` with the prompts and padding, or an
    output that holds it as `sequences`. Sampling has the same distribution but other tokens.

    `params`, `grammar`, `count_prompt` and `fuse_head` are those of `atom_fast.generate`, and are
    given as keywords of `model.generate` or of a pipeline. `params` replaces the call's sampling.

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
        count_prompt = optional_flag("count_prompt", count_prompt, params is None)
        grammars = _grammars(call, grammar)
        own = _own_params(call, params, count_prompt)
        eos = [token for each in grammars if each for token in each.vocabulary.eos_ids]
        stops = [*eos, *(token for each in own for token in each.stop_tokens)]
        deltas = continue_ids(
            model,
            call.prompts,
            own if isinstance(params, Sequence) else own[0],
            grammars,
            n=call.copies,
            most=call.max_new_tokens,
            ends={*call.ends, *eos},
            count_prompt=count_prompt,
            draft=call.draft,
            fuse_head=optional_flag("fuse_head", fuse_head, False),
        )
        if eos:  # Only the loop knows whether an EOS is text within a sentence.
            criteria = call.without_eos(criteria)
        return call.result(_extended(input_ids, deltas, call.pad(stops), criteria, streamer))
    finally:
        if streamer is not None:  # After an error too, or its reader would wait for ever.
            streamer.end()


def _grammars(call: CustomCall, grammar: _rows.Grammars) -> list[Grammar | None]:
    def vocabulary(_: bool) -> Vocabulary:
        tokenizer = call.tokenizer_for("a grammar that is not yet a Grammar")
        return _rows.vocabulary_ending_in(call.ends, tokenizer)

    return _rows.compiled_grammars(grammar, [False] * len(call.prompts), vocabulary)


def _own_params(call: CustomCall, params: _rows.Params, count_prompt: bool) -> list[SamplingParams]:
    """One for each prompt, or without `params` one for all."""
    if params is None:
        # The sampler does the work of `logits_processor`, which was made from the same config.
        found = SamplingParams.from_generation_config(call.sampling_fields())
        return [dataclasses.replace(found, stop_tokens=())]  # An EOS may be outside the vocabulary.
    listed = _rows.params_of_rows(params, [call.max_new_tokens] * len(call.prompts), None)
    _rows.warn_of_replaced_rules(call.replaced_rules(), listed, count_prompt)
    return _rows.with_stage_defaults(listed, call.tokenizer)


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
