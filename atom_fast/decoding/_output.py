"""One completion as it grows, and what callers are given of it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from atom_fast._base.bitmask import clear_bits
from atom_fast._base.errors import GrammarError, listed_by_row
from atom_fast._base.pickles import PickledByName
from atom_fast.decoding._text import TextStream
from atom_fast.grammar import Matcher
from atom_fast.sampling import SamplingError, SamplingParams

FinishReason = Literal["stop", "length", "error"]
NO_TOKEN = -1


@dataclasses.dataclass(frozen=True)
class Delta(PickledByName):
    """One new token of a completion, and the text that it releases, if any.

    `logprobs` is the token's log-probability, and `top_logprobs` maps the likeliest ids to theirs.
    `kept` lists the ids that it was drawn from.
    With `strict=False`, a failed row's last delta has the token -1, and the cause in `error`.
    """

    row: int
    token: int
    text: str
    finish_reason: FinishReason | None
    logprobs: float | None = None
    top_logprobs: dict[int, float] | None = dataclasses.field(default=None, hash=False)
    error: str | None = None
    kept: list[int] | None = dataclasses.field(default=None, hash=False)


@dataclasses.dataclass(frozen=True)
class Completion(PickledByName):
    """`tokens` are the new ones, with the stop token. `text` is without it, or the stop string.

    `logprobs`, `top_logprobs` and `kept` have an item for each token. `error` is why the row
    failed. `prompt_tokens` are the ids that the model read first, and `==` ignores them.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    error: str | None = None
    kept: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    prompt_tokens: Sequence[int] = dataclasses.field(default=(), compare=False, repr=False)


class Drawn(NamedTuple):
    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    kept: list[int] | None = None


class Failure(NamedTuple):
    cause: str
    tokens: torch.Tensor  # Of all rows at that step.
    mask: torch.Tensor | None


@dataclasses.dataclass(eq=False)
class Output:
    """Under a grammar a stop token ends the row only after a whole sentence. Else it is text."""

    number: int
    ids: list[int]  # The prompt, and then the new tokens.
    params: SamplingParams
    stream: int
    ends: set[int]  # The model's, the grammars' and a chat's.
    room: int
    matcher: Matcher | None
    text: TextStream | None
    is_json: bool = False  # Its text is then of no use unless it is whole.
    deltas: list[Delta] = dataclasses.field(default_factory=list)
    error: SamplingError | GrammarError | None = None

    @functools.cached_property
    def stops(self) -> set[int]:
        return {*self.ends, *self.params.stop_tokens}

    @property
    def count(self) -> int:
        return len(self.deltas)

    @property
    def has_ended(self) -> bool:
        return not self.room or bool(self.deltas and self.deltas[-1].finish_reason)

    @property
    def can_stop(self) -> bool:
        return self.matcher is None or self.matcher.can_stop

    @property
    def is_held_back(self) -> bool:
        return self.count < self.params.min_tokens and self.can_stop

    @property
    def draft_room(self) -> int:
        """The longest draft that is of use. Where `min_tokens` meets a grammar there is none."""
        if self.matcher is not None and self.count < self.params.min_tokens:
            return 0
        return self.room - self.count - 1

    def fill_masks(self, out: torch.Tensor, draft: list[int]) -> None:
        """int32 `[len(draft) + 1, words]`. Raises GrammarError if the grammar has no way on.

        With `min_tokens` too, since only the matcher knows where a stop token would stop.
        """
        if self.matcher is None:
            out.fill_(-1)
        elif draft:
            masks = self.matcher.bitmasks(draft)
            if not masks[-1].numpy().any():  # Only a plain step names a dead end's cause.
                raise GrammarError("the draft leads to a dead end")
            out.zero_()[:, : masks.shape[1]] = masks
        else:
            self.matcher.bitmask(out[0])
        if self.is_held_back:
            for mask in out[: self.params.min_tokens - self.count]:
                clear_bits(mask.numpy(), self.stops)

    def advance(self, drawn: list[Drawn], failure: Failure | None) -> list[Delta]:
        """Takes tokens until the row ends. If it fails, the last delta says why."""
        start = self.count
        for each in drawn:
            if self.error or self.has_ended:
                break
            self._take(each)
        if failure and not self.error and not self.has_ended:
            self._fail(failure)
        if self.error:
            self.deltas.append(
                Delta(self.number, NO_TOKEN, self._rest(), "error", error=str(self.error))
            )
        return self.deltas[start:]

    def _take(self, drawn: Drawn) -> None:
        token = drawn.token
        is_stop = token in self.stops and self.can_stop
        if self.matcher is not None:
            try:
                self.matcher.accept(token)
            except GrammarError as error:
                self.error = GrammarError(f"the forced {error}")
                return
        self.ids.append(token)
        text = "" if is_stop or self.text is None else self.text.push(token)
        reason: FinishReason | None = None
        if is_stop or self.count + 1 == self.room or self._met_stop_string():
            text += self._rest()
            reason = "stop" if is_stop or self._met_stop_string() else "length"
        if self.is_json and self._met_stop_string():
            cause = "a stop string cut the JSON short: leave it out, as a schema ends by itself"
            reason, self.error = None, GrammarError(cause)
        self.deltas.append(Delta(self.number, token, text, reason, *drawn[1:3], kept=drawn.kept))

    def _fail(self, failure: Failure) -> None:
        """Adds to the sampler's cause what only the loop knows."""
        cause, _, mask = failure
        if cause.startswith("no allowed token"):
            held = f"min_tokens={self.params.min_tokens:,} forbids stopping after {self.count:,}"
            if mask is not None and not mask.any():
                cause = f"no allowed token: the grammar allows only a stop token here, and {held}"
            else:
                cause += ", under the row's grammar" * (self.matcher is not None)
                cause += f", and {held}" * self.is_held_back
        self.error = SamplingError(cause)

    def completion(self, *, with_logprobs: bool, with_kept: bool) -> Completion:
        drawn = [delta for delta in self.deltas if delta.token != NO_TOKEN]
        logprobs = [delta.logprobs for delta in drawn if delta.logprobs is not None]
        tops = [delta.top_logprobs for delta in drawn if delta.top_logprobs is not None]
        return Completion(
            "".join(delta.text for delta in self.deltas),
            [delta.token for delta in drawn],
            (self.deltas and self.deltas[-1].finish_reason) or "length",
            logprobs if with_logprobs else None,
            tops if with_logprobs else None,
            self.deltas[-1].error if self.deltas else None,
            [delta.kept for delta in drawn if delta.kept is not None] if with_kept else None,
            self.ids[: len(self.ids) - len(drawn)],
        )

    def _met_stop_string(self) -> bool:
        return self.text is not None and self.text.stopped

    def _rest(self) -> str:
        return "" if self.text is None else self.text.finish()


def joined_error(
    rows: list[Output], tokens: torch.Tensor | None
) -> SamplingError | GrammarError | None:
    """One error for all failed rows, of the first one's kind. `tokens` are those of its step."""
    errors = {row.number: row.error for row in rows if row.error is not None}
    if not errors:
        return None
    first, causes = next(iter(errors.values())), {row: str(error) for row, error in errors.items()}
    if isinstance(first, SamplingError):
        return SamplingError(listed_by_row(causes), causes, tokens)
    return GrammarError(listed_by_row(causes))
