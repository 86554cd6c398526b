"""The fused sampler as a logits processor, for a `model.generate` call that already exists."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from atom_fast._adapters.generation import in_beam_search, running_rows
from atom_fast._base.arguments import integer, optional_flag
from atom_fast._base.errors import listed_by_row
from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._base.warnings import warn
from atom_fast._contract.params import checked_params
from atom_fast.sampling import Sampler, SamplingError, SamplingParams

_NO_BEAMS = "SamplerLogitsProcessor draws one token per row, so it cannot serve beam search"


class SamplerLogitsProcessor(PickledByName):
    """Draws each row's token, and returns scores that leave no other. List it last.

    Args:
        params: one for all rows, which then draw independently, or one per row.
        count_prompt: whether penalties and bans see the prompt.
        pad_token_id: with `count_prompt`, the left padding to leave out. A processor is not shown
            the attention mask.
    """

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

        Ids `[rows, length]` go on from the last call's, or from a start of them, by one token.
        Any others are the prompts of a new generation.
        """
        check_tensor("input_ids", input_ids, (torch.int64, torch.int32), 2, None)
        check_tensor("scores", scores, (*LOGIT_TYPES, torch.float64), 2, None)
        if len(input_ids) != len(scores):
            raise ValueError(f"{len(input_ids)} rows of ids do not fit scores {list(scores.shape)}")
        ids = input_ids.to(scores.device, torch.int64)
        run, self._run = self._run, None  # An error ends the generation.
        if run is not None and run.is_continued_by(ids):
            run.follow(ids)
        else:
            run = self._start(ids, scores.shape[1])
        tokens = run.draw(ids, scores.float() if scores.dtype is torch.float64 else scores)
        self._run = run
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": self._run and vars(self._run)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(run := state["_run"], dict):  # The first release pickled the `_Run` itself.
            self._run = _Run.__new__(_Run)
            vars(self._run).update(run)

    def _start(self, prompts: torch.Tensor, width: int) -> "_Run":
        if in_beam_search():
            raise ValueError(f"{_NO_BEAMS}: pass num_beams=1")
        sampler = Sampler(
            self._params, width, rows=len(prompts), device=prompts.device, strict=True
        )
        if self._count_prompt:
            for row, prompt in enumerate(prompts.tolist()):
                unpadded = itertools.dropwhile(lambda token: token == self._pad, prompt)
                # An input-only id, such as an image's, has no score to penalise.
                sampler.reset(row, history=[token for token in unpadded if 0 <= token < width])
        listed = self._params if isinstance(self._params, list) else [self._params]
        stop_tokens = {token for each in listed for token in each.stop_tokens}
        return _Run(sampler, prompts, width, stop_tokens)


class _Run:
    """One generation. Past the prompts, the sampler has recorded exactly `_ids`."""

    def __init__(
        self, sampler: Sampler, prompts: torch.Tensor, width: int, stop_tokens: set[int]
    ) -> None:
        self._sampler = sampler
        self._ids = prompts
        self._prompt_length = prompts.shape[1]
        self._width = width
        self._stop_tokens = stop_tokens
        self._failures: dict[int, str] = {}  # Of the last draw, by row.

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
        if not undone:
            is_kept = (ids[:, -1] == self._ids[:, -1]).tolist()
            if causes := {row: cause for row, cause in self._failures.items() if is_kept[row]}:
                raise SamplingError(f"at the previous step, {listed_by_row(causes)}", causes)
            if all(is_kept):
                return
        self._sampler.rollback(undone + 1)
        # Padding may lie outside the scores, and what a padded row draws is thrown away.
        self._sampler.accept(ids[:, -1].clamp(0, self._width - 1))

    def draw(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        try:
            tokens, self._failures = self._sampler.step(scores), {}
        except SamplingError as error:
            if error.tokens is None:
                raise
            tokens, self._failures = error.tokens, self._in_doubt(error, ids)
            for row in error.causes:
                tokens[row] = _stand_in(scores[row], int(ids[row, -1]))
            failed = torch.tensor(list(error.causes), device=tokens.device)
            self._sampler.accept(tokens[failed], slots=failed)
        self._ids = torch.cat([ids, tokens[:, None]], dim=1)
        return tokens

    def _in_doubt(self, error: SamplingError, ids: torch.Tensor) -> dict[int, str]:
        """The failed rows that may be running. Raises if one surely is.

        A finished row may fail without harm, and a loop may look one step past its end.
        """
        if (running := running_rows(len(ids))) is not None:
            if causes := {row: cause for row, cause in error.causes.items() if running[row]}:
                raise SamplingError(listed_by_row(causes), causes, error.tokens) from None
            return {}
        has_stopped = not self._stop_tokens.isdisjoint(ids[:, -1].tolist())
        is_first = ids.shape[1] == self._prompt_length
        if is_first or (len(error.causes) == len(ids) and not has_stopped):
            raise error
        # The next call shows whether the loop pads the row, but there may be no next call.
        warn(
            f"{error}. Unless the row has finished, its token at position {ids.shape[1]:,} "
            "is a stand-in and not a draw"
        )
        return error.causes


def _stand_in(scores: torch.Tensor, last: int) -> int:
    """A token for a failed row that is not padding, and if possible one that a grammar allows.

    A finished row's last token is often the padding, and so are the ids at a vocabulary's ends.
    """
    best, middle = int(scores.argmax()), len(scores) // 2
    if best != last and scores[best].isfinite():
        return best
    return middle if middle != last else max(middle - 1, 0)
