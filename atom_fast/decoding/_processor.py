"""The fused sampler as a logits processor, for a `model.generate` call that already exists."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from atom_fast._adapters.generate_call import GenerateCall, current_call
from atom_fast._base.arguments import integer, optional_flag
from atom_fast._base.errors import listed_by_row
from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._contract.params import checked_params
from atom_fast.decoding._drawing import open_thought
from atom_fast.sampling import Sampler, SamplingError, SamplingParams

_NO_BEAMS = "SamplerLogitsProcessor draws one token per row, so it cannot serve beam search"


class SamplerLogitsProcessor(PickledByName):
    """Draws each row's token, and returns scores that leave no other. List it last.

    Args:
        params: one for all rows, which then draw independently, or one per row.
        count_prompt: whether penalties and bans see the prompt.
        pad_token_id: with `count_prompt`, the left padding to leave out in a loop of your own.
            In `model.generate` the attention mask tells it.
    """

    _call: object = None  # Stands for the `model.generate` call that `_run` belongs to.

    def __init__(
        self,
        params: SamplingParams | Sequence[SamplingParams],
        *,
        count_prompt: bool = False,
        pad_token_id: int | None = None,
    ) -> None:
        self._params: SamplingParams | list[SamplingParams]
        if isinstance(params, Sequence):
            self._params = [checked_params(each) for each in params]
        else:
            self._params = checked_params(params)
        self._count_prompt = optional_flag("count_prompt", count_prompt, False)
        self._pad = None if pad_token_id is None else integer("pad_token_id", pad_token_id, 0)
        self._run: _Run | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """New scores `[rows, width]`: 0 for the drawn token and -inf for the rest.

        Each `model.generate` call is a new generation. In another loop, ids `[rows, length]` go on
        from the last call's, or from a start of them, by one token. Any others are new prompts.
        """
        check_tensor("input_ids", input_ids, (torch.int64, torch.int32), 2, None)
        check_tensor("scores", scores, (*LOGIT_TYPES, torch.float64), 2, None)
        if len(input_ids) != len(scores):
            raise ValueError(f"{len(input_ids)} rows of ids do not fit scores {list(scores.shape)}")
        ids = input_ids.to(scores.device, torch.int64)
        run, self._run = self._run, None  # An error ends the generation.
        call = current_call()
        if (identity := call and call.config) is not self._call:
            run, self._call = None, identity
        if run is not None and run.is_continued_by(ids):
            run.follow(ids)
        elif run is None or call is None:
            run = self._start(ids, scores.shape[1], call)
        elif run.has_prompts(ids):  # The model now checks the first drafts.
            run.rewind()
        else:
            raise ValueError(
                "the ids do not go on from those of the last step. With a SamplerLogitsProcessor, "
                "an assistant must share the model's tokenizer"
            )
        tokens = run.draw(ids, scores.float() if scores.dtype is torch.float64 else scores, call)
        self._run = run
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_run": self._run and vars(self._run)}
        state.pop("_call", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if run := state["_run"]:
            self._run = _Run.__new__(_Run)
            vars(self._run).update(run)

    def _start(self, prompts: torch.Tensor, width: int, call: GenerateCall | None) -> "_Run":
        if call is not None and call.config.num_beams > 1:
            raise ValueError(f"{_NO_BEAMS}: pass num_beams=1")
        ends = {token for token in (call.end_tokens() if call else ()) if 0 <= token < width}

        def with_ends(each: SamplingParams) -> SamplingParams:
            """So that `min_tokens` holds back the call's EOS too."""
            stops = sorted({*each.stop_tokens, *ends})
            return dataclasses.replace(each, stop_tokens=stops) if each.min_tokens else each

        given = self._params
        params = list(map(with_ends, given)) if isinstance(given, list) else with_ends(given)
        sampler = Sampler(params, width, rows=len(prompts), device=prompts.device, strict=True)
        listed = given if isinstance(given, list) else [given] * len(prompts)
        if self._count_prompt or any(each.thinking_budget is not None for each in listed):
            mask = None if call is None else call.prompt_mask()
            if mask is None or mask.shape != prompts.shape:  # Embeddings have a mask but no ids.
                mask = torch.ones_like(prompts)
            for row, prompt in enumerate(map(itertools.compress, prompts.tolist(), mask.tolist())):
                unpadded = itertools.dropwhile(lambda token: token == self._pad, prompt)
                # An input-only id, such as an image's, has no score to penalise.
                history = [token for token in unpadded if 0 <= token < width]
                if self._count_prompt or (history := open_thought(listed[row], history)):
                    sampler.reset(row, history=history)
        stop_tokens = {token for each in listed for token in each.stop_tokens}
        return _Run(sampler, prompts, width, stop_tokens)


class _Run:
    """One generation. Past the prompts, the sampler has recorded exactly `_ids`."""

    _doubts: tuple[tuple[int, SamplingError], ...] = ()  # Failed draws among drafts, by position.
    _is_watching = False

    def __init__(
        self, sampler: Sampler, prompts: torch.Tensor, width: int, stop_tokens: set[int]
    ) -> None:
        self._sampler = sampler
        self._ids = prompts
        self._prompt_length = prompts.shape[1]
        self._width = width
        self._stop_tokens = stop_tokens

    def has_prompts(self, ids: torch.Tensor) -> bool:
        return torch.equal(ids, self._ids[:, : self._prompt_length].to(ids.device))

    def rewind(self) -> None:
        self._sampler.rollback(self._ids.shape[1] - self._prompt_length)

    def is_continued_by(self, ids: torch.Tensor) -> bool:
        known, length = self._ids, ids.shape[1]
        if (len(ids), ids.device) != (len(known), known.device):
            return False
        if not self._prompt_length < length <= known.shape[1]:
            return False
        stems, known_stems = ids[:, :-1], known[:, : length - 1]
        if torch.equal(stems, known_stems):
            return True
        if length == known.shape[1] > self._prompt_length + 1:
            is_known = (stems[:, None] == known_stems).all(dim=2).any(dim=1)
            if is_known.all():
                raise ValueError(f"the rows have changed places. {_NO_BEAMS}")
        return False

    def follow(self, ids: torch.Tensor) -> None:
        """Makes the sampler's record agree with what the loop really kept."""
        undone = self._ids.shape[1] - ids.shape[1]
        if not undone and torch.equal(ids[:, -1], self._ids[:, -1]):
            return
        self._sampler.rollback(undone + 1)
        # Padding may lie outside the scores, and what a padded row draws is thrown away.
        self._sampler.accept(ids[:, -1].clamp(0, self._width - 1))

    def draw(
        self, ids: torch.Tensor, scores: torch.Tensor, call: GenerateCall | None
    ) -> torch.Tensor:
        self._doubts = tuple(each for each in self._doubts if each[0] < ids.shape[1])
        try:
            tokens = self._sampler.step(scores)
        except SamplingError as error:
            if error.tokens is None:
                raise
            self._raise_unless_harmless(error, ids, call)
            tokens = error.tokens
            failed = torch.tensor(list(error.causes), device=tokens.device)
            tokens[failed] = scores[failed].argmax(dim=1)  # If possible, one that a grammar allows.
            self._sampler.accept(tokens[failed], slots=failed)
        self._ids = torch.cat([ids, tokens[:, None]], dim=1)
        return tokens

    def _raise_unless_harmless(
        self, error: SamplingError, ids: torch.Tensor, call: GenerateCall | None
    ) -> None:
        """A finished row may fail without harm, and so may a draft that is then thrown away."""
        running, advice = None if call is None else call.running_rows(), ""
        if running is None:
            outputs = ids[:, self._prompt_length :].tolist()
            running = list(map(self._stop_tokens.isdisjoint, outputs))
            advice = ". A row counts as finished once it has given one of stop_tokens"
        elif call is not None and call.is_assisted():
            self._doubts += ((ids.shape[1], error),)
            if not self._is_watching:
                call.after_each_step(self._raise_if_kept)
                self._is_watching = True
            return
        if causes := {row: cause for row, cause in error.causes.items() if running[row]}:
            raise SamplingError(listed_by_row(causes) + advice, causes, error.tokens) from None

    def _raise_if_kept(self, ids: torch.Tensor) -> None:
        for position, error in self._doubts:
            if position < ids.shape[1]:
                raise error
