"""What each row of a generation is held to: its parameters, its grammar and when it stops."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import torch

from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import one_per_row
from atom_fast._base.errors import GrammarError
from atom_fast._base.pickles import PickledByName
from atom_fast._contract.params import checked_params
from atom_fast.decoding._text import TextStream
from atom_fast.grammar import Grammar, Matcher, Vocabulary, vocabulary_of
from atom_fast.sampling import SamplingParams

FinishReason = Literal["stop", "length"]
Grammars = Grammar | str | Sequence[Grammar | str | None] | None


def model_vocabulary(model: Any, tokenizer: Any) -> Vocabulary:
    ends = adapted(tokenizer).end_tokens(model)
    if set(ends) == {getattr(tokenizer, "eos_token_id", None)}:
        return vocabulary_of(tokenizer)
    return Vocabulary.from_tokenizer(tokenizer, eos_ids=ends or None)


def params_of_rows(
    params: SamplingParams | Sequence[SamplingParams], rows: int
) -> list[SamplingParams]:
    if not isinstance(params, Sequence):
        return [checked_params(params)] * rows
    return list(map(checked_params, one_per_row("params", params, rows)))


def grammars_of_rows(
    grammar: Grammars, rows: int, model: Any, tokenizer: Any
) -> list[Grammar | None]:
    is_list = isinstance(grammar, Sequence) and not isinstance(grammar, str)
    given: Sequence[Any] = one_per_row("grammar", grammar, rows) if is_list else [grammar] * rows
    for each in given:
        if not isinstance(each, Grammar | str | None):
            raise TypeError(f"grammar must be a Grammar or GBNF text, not {type(each).__name__}")
    compiled = {}
    if texts := [each for each in dict.fromkeys(given) if isinstance(each, str)]:
        vocabulary = model_vocabulary(model, tokenizer)
        compiled = {text: Grammar(text, vocabulary) for text in texts}
    return [compiled[each] if isinstance(each, str) else each for each in given]


def with_stops(params: SamplingParams, ends: set[int], width: int) -> SamplingParams:
    """So that `min_tokens` holds back EOS too."""
    stops = sorted({*params.stop_tokens, *(token for token in ends if 0 <= token < width)})
    return dataclasses.replace(params, stop_tokens=tuple(stops))


@dataclasses.dataclass(frozen=True)
class Delta(PickledByName, once_in="decoding"):
    """One new token of a row, and the whole characters that it completes, if any."""

    row: int
    token: int
    text: str
    finish_reason: FinishReason | None


@dataclasses.dataclass(eq=False)
class Output:
    """One row's output as it grows."""

    number: int
    stops: set[int]
    room: int
    matcher: Matcher | None
    text: TextStream

    def fill_mask(self, out: torch.Tensor) -> None:
        if self.matcher is not None:
            try:
                self.matcher.bitmask(out)
            except GrammarError as error:
                raise GrammarError(f"row {self.number}: {error}") from None

    def take(self, token: int) -> Delta:
        if self.matcher is not None:
            try:
                self.matcher.accept(token)
            except GrammarError as error:
                raise GrammarError(f"row {self.number}: the forced {error}") from None
        self.room -= 1
        if token in self.stops:
            return Delta(self.number, token, self.text.rest(), "stop")
        text = self.text.add(token)
        if self.room:
            return Delta(self.number, token, text, None)
        return Delta(self.number, token, text + self.text.rest(), "length")
