"""A decode loop for Hugging Face causal models, around the fused sampler."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from atom_fast._adapters.batch import Batch
from atom_fast._adapters.models import check_causal, context_length
from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import integer, optional_flag
from atom_fast._base.bitmask import words_for
from atom_fast._base.pickles import PickledByName
from atom_fast._contract.params import MAX_HISTORY
from atom_fast.decoding import _rows
from atom_fast.decoding._prompts import Prompts, encode_prompts
from atom_fast.decoding._rows import Delta, FinishReason, Grammars, Output
from atom_fast.decoding._text import TextStream
from atom_fast.interventions import Intervention as Intervention
from atom_fast.interventions import forbids_cache
from atom_fast.sampling import Sampler, SamplingError, SamplingParams


@dataclasses.dataclass(frozen=True)
class Completion(PickledByName):
    """`tokens` are the new ones, with the stop token. `text` is without it."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    params: SamplingParams | Sequence[SamplingParams],
    *,
    max_new_tokens: int,
    grammar: Grammars = None,
    intervention: Intervention | None = None,
    count_prompt: bool = False,
) -> list[Completion]:
    """Continues each prompt, all in one batch.

    Args:
        prompts: a text, or a list of texts or of lists of ids, or what a tokenizer returns.
        params: one for all rows, or one per row. The model's `generation_config` gives BOS and EOS.
        max_new_tokens: a row also ends, with "length", at the last position that the model has.
        grammar: a `Grammar` or GBNF text, or a list with one or None per row.
        intervention: applied to the model during its forward passes.
        count_prompt: whether penalties and bans see the prompt.

    Raises:
        SamplingError, GrammarError: a row could not go on. The others finish first, and the
            error's `completions` holds what every row made.
    """
    loop = _Loop(
        model, tokenizer, prompts, params, max_new_tokens, grammar, intervention, count_prompt
    )
    for _ in loop.run():
        pass
    return loop.completions()


def generate_stream(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    params: SamplingParams | Sequence[SamplingParams],
    *,
    max_new_tokens: int,
    grammar: Grammars = None,
    intervention: Intervention | None = None,
    count_prompt: bool = False,
) -> Iterator[Delta]:
    """As `generate`, a token at a time. While it waits, the model is as the caller left it."""
    return _Loop(
        model, tokenizer, prompts, params, max_new_tokens, grammar, intervention, count_prompt
    ).run()


def _completion(row: Output, deltas: list[Delta]) -> Completion:
    text, tokens = "".join(delta.text for delta in deltas), [delta.token for delta in deltas]
    if row.error:
        return Completion(text + row.text.rest(), tokens, "error")
    return Completion(text, tokens, (deltas and deltas[-1].finish_reason) or "length")


class _Loop:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: Prompts,
        params: SamplingParams | Sequence[SamplingParams],
        max_new_tokens: int,
        grammar: Grammars,
        intervention: Intervention | None,
        count_prompt: bool,
    ) -> None:
        most = integer("max_new_tokens", max_new_tokens, 0, MAX_HISTORY)
        if not isinstance(intervention, Intervention | None):
            kind = type(intervention).__name__
            raise TypeError(f"intervention must be an Intervention, not {kind}")
        self._model, self._intervention = model, intervention
        self._count_prompt = optional_flag("count_prompt", count_prompt, False)
        check_causal(model)
        context = self._context = context_length(model)
        self._prompts = encode_prompts(model, tokenizer, prompts, context)
        self._params = _rows.params_of_rows(params, len(self._prompts))
        self._shares_params = isinstance(params, SamplingParams)
        grammars = _rows.grammars_of_rows(grammar, len(self._prompts), model, tokenizer)
        vocabularies = {each.vocabulary for each in grammars if each is not None}
        self._mask_tokens = max(map(len, vocabularies), default=0)
        self._ends = set(adapted(tokenizer).end_tokens(model))
        self._ends.update(*(each.eos_ids for each in vocabularies))
        self._deltas: list[list[Delta]] = [[] for _ in self._prompts]
        self.rows = [
            Output(
                number,
                stops={*self._ends, *self._params[number].stop_tokens},
                min_tokens=self._params[number].min_tokens,
                room=most if context is None else min(most, context - len(ids) + 1),
                matcher=None if each is None else each.matcher(),
                # A sentence stands alone, and a special token in it is one that the grammar read.
                text=TextStream(tokenizer, ids)
                if each is None
                else TextStream(tokenizer, specials=True),
            )
            for number, (ids, each) in enumerate(zip(self._prompts, grammars, strict=True))
        ]
        self._edits: Any = contextlib.nullcontext
        if intervention is not None:
            # So that a bad id is reported before the first forward pass.
            width = model.config.get_text_config().vocab_size
            intervention._sampling_params(SamplingParams(), width)
            self._edits = intervention._prepare(model, tokenizer).active
        _rows.warn_of_unfollowed_rules(model, self._params, self._count_prompt)

    def run(self) -> Iterator[Delta]:
        running = [row for row in self.rows if row.room]
        if not running:
            return
        batch = Batch(self._model, self._prompts, self._context)
        logits = self._next_logits(batch)
        sampler, mask = self._sampler(logits), self._open_mask(logits)
        slots = torch.arange(len(self.rows), device=logits.device)
        while True:
            tokens = self._draw(sampler, logits, mask, slots, running)
            drawn = tokens.tolist()
            for row in list(running):
                delta = None if row.error else row.take(drawn[row.number])
                if delta is not None:
                    self._deltas[row.number].append(delta)
                    yield delta
                if delta is None or delta.finish_reason:
                    slots[row.number] = -1
                    running.remove(row)
            if not running:
                break
            batch.append(tokens, [row.number for row in running])
            logits = self._next_logits(batch)
        if error := _rows.joined_error(self.rows):
            error.completions = self.completions()
            raise error

    def completions(self) -> list[Completion]:
        return list(map(_completion, self.rows, self._deltas))

    def _draw(
        self,
        sampler: Sampler,
        logits: torch.Tensor,
        mask: torch.Tensor | None,
        slots: torch.Tensor,
        running: list[Output],
    ) -> torch.Tensor:
        """One token per row. A row that fails gets its `error`, and the others go on."""
        if mask is not None:
            for row in running:
                row.fill_mask(mask[row.number])
        try:
            return sampler.step(
                logits, None if mask is None else mask.to(logits.device), slots=slots
            )
        except SamplingError as error:
            if error.tokens is None:
                raise
            for row in running:
                if row.number in error.causes and row.error is None:
                    row.fail(error, mask)
            return error.tokens

    def _next_logits(self, batch: Batch) -> torch.Tensor:
        with torch.no_grad(), self._edits():
            return batch.next_logits(use_cache=not forbids_cache(self._model))

    def _sampler(self, logits: torch.Tensor) -> Sampler:
        rows, width = logits.shape
        params = self._params[:1] if self._shares_params else self._params
        params = [self._with_stops(each, width) for each in params]
        if self._intervention is not None:
            params = [self._intervention._sampling_params(each, width) for each in params]
        # Strict costs nothing here, as every token is read back anyway.
        given = params[0] if self._shares_params else params
        sampler = Sampler(given, width, rows=rows, device=logits.device, strict=True)
        for row, ids in enumerate(self._prompts if self._count_prompt else ()):
            sampler.reset(row, history=ids)
        return sampler

    def _with_stops(self, params: SamplingParams, width: int) -> SamplingParams:
        """So that `min_tokens` holds back EOS too. Where rows have bitmasks, those see to it."""
        if self._mask_tokens:
            return dataclasses.replace(params, min_tokens=0)
        stops = {*params.stop_tokens, *(token for token in self._ends if 0 <= token < width)}
        return dataclasses.replace(params, stop_tokens=sorted(stops))

    def _open_mask(self, logits: torch.Tensor) -> torch.Tensor | None:
        if not self._mask_tokens:
            return None
        words = words_for(max(self._mask_tokens, logits.shape[1]))
        return torch.full((len(logits), words), -1, dtype=torch.int32, device="cpu")
