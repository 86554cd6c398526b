"""Two sources of drafts. A draft decides how many tokens a pass gives, and never which."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from atom_fast._adapters.drivers import Batch, Driver, driver_of
from atom_fast._adapters.models import evaluating
from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.errors import GrammarError
from atom_fast.decoding._drawing import Drawing
from atom_fast.decoding._fusion import count_weights, fused
from atom_fast.decoding._lookup import Lookup
from atom_fast.decoding._odds import LONGEST_DRAFT, Guess, Kind, Odds, PassCosts, best_length
from atom_fast.decoding._output import Output
from atom_fast.sampling import OutputHead

_HOPELESS = 0.05  # A draft ends where the chance of all its guesses falls below this.
_MODEL = Kind("model", 0.3)
_LONGEST_REST = 64  # Passes between trials of a draft model that does not pay.
_MOST_HEAD_PADDING = 1024


class Drafter(Protocol):
    def propose(self, rows: list[Output], most: int) -> list[list[int]]:
        """For each running row, at most `most` tokens that may follow its last."""


NewDrafter = Callable[[list[Output], Drawing, PassCosts], Drafter]


def drafter_of(
    draft: Any, model: Any, driver: Driver, tokenizer: Any, *, fuse_head: bool
) -> NewDrafter | None:
    """Checks `generate`'s argument."""
    if draft is None:
        return None
    if isinstance(draft, str) and draft != "lookup":
        raise ValueError(f"draft must be None, 'lookup' or a model, not {draft!r:.60}")
    driver.check_can_take_back()
    if isinstance(draft, str):
        return lambda rows, drawing, costs: _LookupDrafter(rows, drawing, costs, tokenizer)
    try:
        small = driver_of(draft)
    except TypeError:
        kind = type(draft).__name__
        raise TypeError(f"draft must be None, 'lookup' or a causal model, not {kind}") from None
    small.check_can_take_back()
    if abs((small.width or 0) - (driver.width or 0)) >= _MOST_HEAD_PADDING:
        sizes = f"it has {small.width:,} tokens, and the model has {driver.width:,}"
        raise ValueError(f"the draft model must have the model's vocabulary, but {sizes}")
    cost = count_weights(draft) / count_weights(model)
    head = None
    if fuse_head and small.width == driver.width and draft.device == model.device:
        with contextlib.suppress(ValueError):  # Its own head gives drafts that are just as good.
            if (both := fused(draft)) and both.driver.width == driver.width:
                small, head = both
    return lambda rows, drawing, costs: _ModelDrafter(drawing, costs, draft, small, head, cost)


class _Record:
    """A row's last guesses, and how its earlier ones fared."""

    def __init__(self) -> None:
        self.odds = Odds()
        self.guesses: list[Guess] = []
        self.start = 0  # Where in the row's ids the guesses would stand.

    def renew(self, row: Output) -> None:
        self.odds.learn(self.guesses, row.ids[self.start :])
        self.guesses, self.start = [], len(row.ids)

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]


class _LookupDrafter:
    def __init__(
        self, rows: list[Output], drawing: Drawing, costs: PassCosts, tokenizer: Any
    ) -> None:
        self._width, self._costs, self._tokenizer = drawing.width, costs, tokenizer
        self._lookups = {row: Lookup(row, self._spell) for row in rows}
        self._records = {row: _Record() for row in rows}

    def propose(self, rows: list[Output], most: int) -> list[list[int]]:
        chances = [self._guess(row, min(most, row.draft_room, LONGEST_DRAFT)) for row in rows]
        length = best_length(chances, self._costs)
        return [self._records[row].tokens[:length] for row in rows]

    def _guess(self, row: Output, most: int) -> list[float]:
        record, chances, all_right = self._records[row], [], 1.0
        record.renew(row)
        with contextlib.closing(self._lookups[row].guesses()) as guesses:
            for guess in itertools.islice(guesses, most):
                if guess.token >= self._width:
                    break
                record.guesses.append(guess)
                chances.append(record.odds.chance(guess.kind))
                if (all_right := all_right * chances[-1]) < _HOPELESS:
                    break
        return chances

    def _spell(self, forced: bytes) -> list[int]:
        """A character that is cut at either end is left to the model."""
        ids: list[int] = adapted(self._tokenizer).text_ids(forced.decode(errors="ignore")).tolist()
        return ids


class _ModelDrafter:
    """While the small model does not pay, it is tried on one token at growing intervals."""

    def __init__(
        self,
        drawing: Drawing,
        costs: PassCosts,
        model: Any,
        driver: Driver,
        head: OutputHead | None,
        cost: float,
    ) -> None:
        self._drawing, self._costs = drawing, costs
        self._model, self._driver, self._head, self._cost = model, driver, head, cost
        self._batch: Batch | None = None
        self._read: dict[Output, list[int]] = {}  # For each row in the batch, the ids it has read.
        self._records: dict[Output, _Record] = {}
        self._rest, self._next_rest = 0, 4

    def propose(self, rows: list[Output], most: int) -> list[list[int]]:
        records = [self._records.setdefault(row, _Record()) for row in rows]
        for row, record in zip(rows, records, strict=True):
            if record.guesses and record.tokens[0] == row.ids[record.start] and len(rows) == 1:
                self._rest = 0
            record.renew(row)
        if self._driver.context is not None:
            # One row may have a token more to read than another, which is then padded.
            longest = max(len(row.ids) for row in rows) + 1
            most = max(min(most, self._driver.context - longest), 0)
        rooms = [min(most, row.draft_room, LONGEST_DRAFT) for row in rows]
        chances = [
            [record.odds.chance(_MODEL)] * room for record, room in zip(records, rooms, strict=True)
        ]
        length = best_length(chances, self._costs, self._cost)
        if length:
            self._rest, self._next_rest = 0, 4
        elif self._rest or max(rooms) < 1:
            self._rest = max(self._rest - 1, 0)
            return [[] for _ in rows]
        else:
            self._rest, self._next_rest = self._next_rest, min(4 * self._next_rest, _LONGEST_REST)
        self._guess(rows, records, [min(room, max(length, 1)) for room in rooms])
        return [record.tokens[:length] for record in records]

    def _guess(self, rows: list[Output], records: list[_Record], lengths: list[int]) -> None:
        for turn in range(max(lengths)):
            drafts = [record.tokens for record in records]
            with evaluating(self._model):
                logits = self._logits_after(rows, drafts)
            tokens = self._drawing.peek(logits, self._head, rows, drafts)
            for row, record, length, token in zip(rows, records, lengths, tokens, strict=True):
                if len(record.guesses) == turn < length and _may_follow(row, record.tokens, token):
                    record.guesses.append(Guess(token, _MODEL))
            if all(len(record.guesses) <= turn for record in records):
                return

    def _logits_after(self, rows: list[Output], drafts: list[list[int]]) -> torch.Tensor:
        """Brings the small model to the end of each row's draft: `[rows, the driver's output]`."""
        wanted = [row.ids + draft for row, draft in zip(rows, drafts, strict=True)]
        if self._batch is None:
            self._batch = self._driver.new_batch(takes_back=True)
            logits = self._batch.start(self._readable(wanted), use_cache=True)
        else:
            if len(rows) < len(self._read):
                self._batch.keep([index for index, row in enumerate(self._read) if row in rows])
            read = [self._read[row] for row in rows]
            shared = list(map(_shared_length, read, wanted))
            self._batch.take_back([len(ids) - n for ids, n in zip(read, shared, strict=True)])
            new = [ids[n:] for ids, n in zip(wanted, shared, strict=True)]
            logits = self._batch.extend(self._readable(new), use_cache=True)
            logits = logits[range(len(rows)), [len(ids) - 1 for ids in new]]
        self._read = dict(zip(rows, wanted, strict=True))
        return logits

    def _readable(self, rows: list[list[int]]) -> list[list[int]]:
        known = self._driver.known_tokens
        return [[token if known is None or token < known else 0 for token in ids] for ids in rows]


def _shared_length(read: list[int], wanted: list[int]) -> int:
    """Short of the last wanted id. The two can only differ within a draft's length of the end."""
    most = min(len(read), len(wanted) - 1)
    places = range(max(len(read) - LONGEST_DRAFT, 0), most)
    return next((place for place in places if read[place] != wanted[place]), most)


def _may_follow(row: Output, draft: list[int], token: int) -> bool:
    """A token that is forced need not fit the grammar."""
    may_be_forced = row.params.forced or row.params.thinking_budget is not None
    if token < 0 or row.matcher is None or not may_be_forced:
        return token >= 0
    matcher = row.matcher.fork()
    try:
        for each in (*draft, token):
            matcher.accept(each)
    except GrammarError:
        return False
    return True
