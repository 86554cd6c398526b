"""Draws the tokens of one batch's rows, through their masks and past their drafts."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._base.bitmask import Words, set_places, words_for
from atom_fast._base.errors import GrammarError
from atom_fast.decoding._output import Drawn, Failure, Output
from atom_fast.reference.thinking import thought
from atom_fast.sampling import Draws, OutputHead, Sampler, SamplingError, SamplingParams


class Settings(NamedTuple):
    count_prompt: bool
    mask_tokens: int  # The widest grammar's, or 0 with no grammar.
    top: int | None  # How many log-probabilities to list, or None for none at all.
    all_rows: int
    mode: str = "raw"
    kept: bool = False


class Outcome(NamedTuple):
    """A row's new tokens, and then the reason why it could not draw the next, if there is one."""

    drawn: list[Drawn]
    failure: Failure | None


class Drawing:
    """`params` are the rows' own, with their seeds. `width` is that of the logits."""

    def __init__(
        self,
        rows: Sequence[Output],
        params: Sequence[SamplingParams],
        settings: Settings,
        width: int,
        device: torch.device,
    ) -> None:
        self.width, self._device, self._settings = width, device, settings
        self._slots = {row: slot for slot, row in enumerate(rows)}
        given = [self._final(*each) for each in zip(rows, params, strict=True)]
        # Strict costs nothing here, as every token is read back anyway.
        self._sampler = Sampler(given, self.width, device=self._device, strict=True)
        for row, slot in self._slots.items():
            if (history := self._history(row)) or row.stream:
                self._sampler.reset(slot, history=history, stream=row.stream)

    @classmethod
    def with_slots(cls, slots: int, width: int, device: torch.device) -> "Drawing":
        """For rows that come and go: see `seat`."""
        idle = SamplingParams(seed=0)
        rows = [Output(0, [], idle, 0, set(), 0, None, None) for _ in range(slots)]
        return cls(rows, [idle] * slots, Settings(False, 0, None, slots), width, device)

    def seat(
        self, rows: Mapping[Output, SamplingParams], settings: Settings, keep: Container[Output]
    ) -> None:
        """Readies these rows for draws under `settings`, each from where it stands.

        One without a slot takes that of a row which has ended, or else has rested longest. The rows
        in `keep` are to be drawn in this step too, and keep theirs.
        """
        self._settings, slots = settings, self._slots
        for row, params in rows.items():
            if row in slots:
                slots[row] = slots.pop(row)  # They stand in the order of their last use.
                continue
            ended = (each for each in reversed(slots) if each.has_ended)
            leaving = next(each for each in itertools.chain(ended, slots) if each not in keep)
            slot = slots[row] = slots.pop(leaving)
            self._sampler.reset(
                slot, self._final(row, params), self._history(row), stream=row.stream
            )
            drawn = torch.tensor(row.ids[len(row.ids) - row.count :], device="cpu")
            self._sampler._resume(slot, drawn)

    def draw(
        self,
        logits: torch.Tensor,
        head: OutputHead | None,
        rows: list[Output],
        drafts: list[list[int]],
    ) -> list[Outcome]:
        """From `[rows, longest draft + 1, vocabulary]`: each row's tokens up to its first miss.

        With a `head`, hidden states are given in place of the logits.
        """
        masks, drafts, broken = self._masks(rows, drafts, logits.shape[1])
        for row, error in broken.items():
            row.error = error
        on_device = None if masks is None else masks.to(self._device)
        slots, causes = self._slots_of(rows, broken), {}
        padded = self._padded(drafts, logits.shape[1] - 1)
        call, draws, top = (logits, padded, on_device), None, self._settings.top
        shape = *logits.shape[:2], words_for(self.width)
        kept = logits.new_empty(shape, dtype=torch.int32) if self._settings.kept else None
        try:
            if top is None and kept is None:
                tokens, counts = self._sampler.verify(*call, slots=slots, head=head)
            else:
                mode = "processed" if top is None else self._settings.mode  # The cheapest.
                draws, counts = self._sampler.verify_with_logprobs(
                    *call, slots=slots, top=top or 0, mode=mode, head=head, kept_out=kept
                )
                tokens = draws.tokens
        except SamplingError as error:
            if error.verified is None:
                raise
            (tokens, counts), draws, causes = error.verified, error.draws, error.causes
        outcomes, by_row = [], _drawn(tokens, counts, None if top is None else draws)
        if kept is not None:
            by_row = list(map(self._with_kept, by_row, kept.cpu().numpy()))
        for index, (row, drawn) in enumerate(zip(rows, by_row, strict=True)):
            failure = None
            if cause := causes.get(self._slots[row]):
                mask = None if masks is None else masks[index, len(drawn)]
                failure = Failure(cause, self._of_all_rows(rows, tokens[:, len(drawn)]), mask)
            outcomes.append(Outcome(drawn, failure))
        return outcomes

    def peek(
        self,
        logits: torch.Tensor,
        head: OutputHead | None,
        rows: list[Output],
        drafts: list[list[int]],
    ) -> list[int]:
        """What these `[rows, any width]` logits would give after the drafts, or else -1.

        With a `head`, which has the model's width and device, hidden states are given instead.
        """
        longest = max(map(len, drafts))
        masks, drafts, broken = self._masks(rows, drafts, longest + 1)
        if masks is not None:
            masks = masks[range(len(rows)), list(map(len, drafts))].to(self._device)
        after, slots = self._padded(drafts, longest), self._slots_of(rows, broken)
        if head is None:
            spare = self.width - logits.shape[1]  # Models of one family may pad heads unequally.
            logits = torch.nn.functional.pad(logits.to(self._device), (0, spare), value=-math.inf)
        try:
            tokens = self._sampler.peek(logits, masks, after=after, slots=slots, head=head).tolist()
        except SamplingError:
            return [-1] * len(rows)  # A draft's failure is not the row's.
        return [-1 if row in broken else token for row, token in zip(rows, tokens, strict=True)]

    def _with_kept(self, drawn: list[Drawn], masks: Words) -> list[Drawn]:
        pairs = zip(drawn, masks, strict=False)
        return [each._replace(kept=self._ids[set_places(mask)].tolist()) for each, mask in pairs]

    @functools.cached_property
    def _ids(self) -> NDArray[np.object_]:
        """The sets share these Python integers, which would else take most of their memory."""
        return np.arange(self.width).astype(object)

    def _masks(
        self, rows: list[Output], drafts: list[list[int]], positions: int
    ) -> tuple[torch.Tensor | None, list[list[int]], dict[Output, GrammarError]]:
        """The masks, the drafts that they cover, and the rows whose grammar has no way on."""
        if not self._settings.mask_tokens:
            return None, drafts, {}
        words = words_for(max(self._settings.mask_tokens, self.width))
        masks = torch.zeros((len(rows), positions, words), dtype=torch.int32, device="cpu")
        drafts, broken = list(drafts), {}
        for index, row in enumerate(rows):
            # A draft may lead where the row itself never goes.
            for draft in (drafts[index], []):
                drafts[index] = draft
                try:
                    row.fill_masks(masks[index, : len(draft) + 1], draft)
                    break
                except GrammarError as error:
                    if not draft:
                        broken[row] = error
        return masks, drafts, broken

    def _slots_of(self, rows: list[Output], skipped: dict[Output, GrammarError]) -> torch.Tensor:
        slots = [-1 if row in skipped else self._slots[row] for row in rows]
        return torch.tensor(slots, device=self._device)

    def _padded(self, drafts: list[list[int]], length: int) -> torch.Tensor:
        padded = [draft + [-1] * (length - len(draft)) for draft in drafts]
        return torch.tensor(padded, dtype=torch.int64, device=self._device)

    def _of_all_rows(self, rows: list[Output], tokens: torch.Tensor) -> torch.Tensor:
        spread = tokens.new_zeros(self._settings.all_rows)
        spread[[row.number for row in rows]] = tokens
        return spread

    def _history(self, row: Output) -> list[int]:
        prompt = row.ids[: len(row.ids) - row.count]
        return prompt if self._settings.count_prompt else open_thought(row.params, prompt)

    def _final(self, row: Output, params: SamplingParams) -> SamplingParams:
        return with_breakers_below(self.width, self._with_stops(row, params))

    def _with_stops(self, row: Output, params: SamplingParams) -> SamplingParams:
        """So that `min_tokens` holds back EOS too. Where rows have bitmasks, those see to it."""
        if not params.min_tokens:
            return params
        if self._settings.mask_tokens:
            return dataclasses.replace(params, min_tokens=0)
        stops = {*params.stop_tokens, *(token for token in row.ends if 0 <= token < self.width)}
        return dataclasses.replace(params, stop_tokens=sorted(stops))


def with_breakers_below(width: int, params: SamplingParams) -> SamplingParams:
    """A tokenizer may have more tokens than its model."""
    if (breakers := params.dry_breakers) and breakers[-1] >= width:
        return dataclasses.replace(params, dry_breakers=[x for x in breakers if x < width])
    return params


def open_thought(params: SamplingParams, prompt: list[int]) -> list[int]:
    """The end of the prompt that a budget must see. Many chat templates open the thought."""
    if params.thinking_budget is None or (begun := thought(params, prompt, 0)) is None:
        return []
    return [*params.thinking_start, *begun]


def _drawn(tokens: torch.Tensor, counts: torch.Tensor, draws: Draws | None) -> list[list[Drawn]]:
    """What each row recorded."""
    fields = [tokens] if draws is None else [tokens, draws.logprobs, *draws[3:]]
    rows = zip(counts.tolist(), *(field.tolist() for field in fields), strict=True)
    return [list(map(_as_drawn, *(each[:count] for each in row))) for count, *row in rows]


def _as_drawn(
    token: int, logprob: float | None = None, ids: Sequence[int] = (), values: Sequence[float] = ()
) -> Drawn:
    if logprob is None:
        return Drawn(token)
    listed = {id_: value for id_, value in zip(ids, values, strict=True) if value > -math.inf}
    return Drawn(token, logprob, listed)
