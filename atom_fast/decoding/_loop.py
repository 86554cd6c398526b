"""The decode loop: rows are put in batches, and each batch runs until its last row ends."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from atom_fast._adapters.causal_driver import Memory
from atom_fast._adapters.drivers import Driver
from atom_fast.decoding._drafts import NewDrafter
from atom_fast.decoding._drawing import Drawing, Settings
from atom_fast.decoding._fusion import Fused
from atom_fast.decoding._odds import PassCosts
from atom_fast.decoding._output import Completion, Delta, Output, joined_error
from atom_fast.interventions import forbids_cache
from atom_fast.invariance import is_invariant
from atom_fast.sampling import OutputHead, SamplingParams

# From the logits' width to each row's parameters, with their seeds.
FinalParams = Callable[[int], list[SamplingParams]]

# What a batch holds at most, unless the caller gives a size. The tokens are its padded prompts'.
_BATCH_ROWS = 256
_BATCH_TOKENS = 32_768


@dataclasses.dataclass
class Loop:
    model: Any
    driver: Driver
    rows: list[Output]
    batches: list[list[Output]]
    params: FinalParams
    settings: Settings
    new_drafter: NewDrafter | None = None
    head: OutputHead | None = None  # With one, the driver gives hidden states in place of logits.
    edits: Callable[[], Any] = contextlib.nullcontext  # A context around each forward pass.
    new_memory: Callable[[], Memory | None] = lambda: None  # For each batch.
    fuse_if_it_pays: Callable[[], Fused | None] = lambda: None
    strict: bool = True
    drafted: int = 0
    accepted: int = 0
    _first_failure: tuple[float, torch.Tensor | None] = (math.inf, None)  # Its row and tokens.

    def run(self, *, is_stream: bool = False) -> Iterator[Delta]:
        """While a stream waits, its caller may hook or change the model. So a stream fuses no head
        unasked, and a cache gets only what was read before it first waits.
        """
        if not is_stream and (both := self.fuse_if_it_pays()):
            self.driver, self.head = both
        for rows in self.batches:
            yield from self._run_batch(rows, is_stream)
        if self.strict and (error := joined_error(self.rows, self._first_failure[1])):
            error.completions = self.completions()
            raise error

    def completions(self) -> list[Completion]:
        wanted = {"with_logprobs": self.settings.top is not None, "with_kept": self.settings.kept}
        return [row.completion(**wanted) for row in self.rows]

    def _run_batch(self, rows: list[Output], is_stream: bool) -> Iterator[Delta]:
        batch = self.driver.new_batch(takes_back=bool(self.new_drafter), memory=self.new_memory())
        logits, use_cache = self._forward(batch.start, [list(row.ids) for row in rows])
        if is_stream:
            batch.leave_memory()
        width = logits.shape[1] if self.head is None else cast(int, self.driver.width)
        params = self.params(width)
        own_params = [params[row.number] for row in rows]
        drawing = Drawing(rows, own_params, self.settings, width, logits.device)
        costs = PassCosts(logits.device)
        drafter = self.new_drafter and self.new_drafter(rows, drawing, costs)
        logits = logits[:, None]
        drafts: list[list[int]] = [[] for _ in rows]
        started = None
        while True:
            outcomes = drawing.draw(logits, self.head, rows, drafts)
            if started is not None:
                costs.record(logits.shape[0] * logits.shape[1], time.perf_counter() - started)
            for row, draft, outcome in zip(rows, drafts, outcomes, strict=True):
                self.drafted += len(draft)
                self.accepted += max(len(outcome.drawn) - 1, 0)
                for delta in row.advance(*outcome):
                    if not (self.strict and delta.error):
                        yield delta
                if outcome.failure and row.error and row.number < self._first_failure[0]:
                    self._first_failure = row.number, outcome.failure.tokens
            going = [index for index, row in enumerate(rows) if not row.has_ended]
            if not going:
                batch.leave_memory()
                return
            if len(going) < len(rows):
                batch.keep(going)
            if any(missed := [len(drafts[i]) + 1 - len(outcomes[i].drawn) for i in going]):
                batch.take_back(missed)
            rows = [rows[index] for index in going]
            # A patch moves with the last position, so each token needs a pass of its own.
            if drafter and use_cache:
                drafts = drafter.propose(rows, self._context_left(rows))
            else:
                drafts = [[] for _ in rows]
            fed = [[row.ids[-1], *draft] for row, draft in zip(rows, drafts, strict=True)]
            started = time.perf_counter() if drafter and is_invariant(self.model) else None
            logits, use_cache = self._forward(batch.extend, fed)

    def _forward(
        self, run: Callable[..., torch.Tensor], ids: list[list[int]]
    ) -> tuple[torch.Tensor, bool]:
        """The logits, and whether the cache was in use."""
        with torch.no_grad(), self.edits():
            use_cache = not (isinstance(self.model, torch.nn.Module) and forbids_cache(self.model))
            return run(ids, use_cache=use_cache), use_cache

    def _context_left(self, rows: list[Output]) -> int:
        if self.driver.context is None:
            return max(row.room for row in rows)
        return self.driver.context - max(len(row.ids) for row in rows)


def in_batches(
    rows: list[Output], size: int | None, copies: int, *, pads: bool
) -> list[list[Output]]:
    """Rows of similar length together, the longest first, so that a lack of memory shows at once.

    A prompt's `copies` rows stay together if they fit.
    """
    ordered = sorted((row for row in rows if row.room), key=lambda row: -len(row.ids))
    batches = []
    for _, members in itertools.groupby(ordered, lambda row: pads or len(row.ids)):
        group, start = list(members), 0
        while start < len(group):
            most = size or max(min(_BATCH_ROWS, _BATCH_TOKENS // len(group[start].ids)), 1)
            end = start + (most // copies * copies or most)
            batches.append(sorted(group[start:end], key=lambda row: row.number))
            start = end
    return batches
