"""What each row of a generation is held to: its parameters, its grammar and when it stops."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import torch

from atom_fast._adapters.generation import rule_alone, rules_of
from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import one_per_row
from atom_fast._base.bitmask import clear_bits
from atom_fast._base.errors import GrammarError, listed_by_row
from atom_fast._base.pickles import PickledByName
from atom_fast._base.warnings import warn
from atom_fast._contract.params import checked_params
from atom_fast.decoding._text import TextStream
from atom_fast.grammar import Grammar, Matcher, Vocabulary, vocabulary_of
from atom_fast.sampling import SamplingError, SamplingParams

FinishReason = Literal["stop", "length", "error"]
Grammars = Grammar | str | Sequence[Grammar | str | None] | None

_PARAMETERS_OF_RULES = {
    "repetition_penalty": ["repetition_penalty"],
    "no_repeat_ngram_size": ["no_repeat_ngram"],
    "min_new_tokens": ["min_tokens"],
    "suppress_tokens": ["mask_ranges"],
    "bad_words_ids": ["bad_words"],
    "sequence_bias": ["logit_bias", "bad_words"],
    "forced_eos_token_id": ["forced"],
}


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


def warn_of_unfollowed_rules(model: Any, params: list[SamplingParams], count_prompt: bool) -> None:
    """A rule that every row's own parameters repeat is followed."""

    def is_followed(rule: str) -> bool:
        if rule not in _PARAMETERS_OF_RULES:
            return False
        try:
            asked = SamplingParams.from_generation_config(rule_alone(model, rule))
        except (TypeError, ValueError):
            return False
        reads_history = asked.repetition_penalty != 1 or asked.no_repeat_ngram > 0
        if not count_prompt and (reads_history or any(len(word) > 1 for word in asked.bad_words)):
            return False
        return all(
            _includes(getattr(each, name), getattr(asked, name))
            for each in params
            for name in _PARAMETERS_OF_RULES[rule]
        )

    if names := [rule for rule in rules_of(model) if not is_followed(rule)]:
        warn(
            f"generate does not follow these fields of the model's generation_config: "
            f"{', '.join(sorted(names))}. Its output can differ from model.generate's"
        )


def _includes(own: Any, asked: Any) -> bool:
    return set(own) >= set(asked) if isinstance(asked, tuple) else bool(own == asked)


@dataclasses.dataclass(frozen=True)
class Delta(PickledByName):
    """One new token of a row, and the whole characters that it completes, if any."""

    row: int
    token: int
    text: str
    finish_reason: FinishReason | None


@dataclasses.dataclass(eq=False)
class Output:
    """One row's output as it grows.

    Under a grammar a stop token ends the row only after a whole sentence. Elsewhere it is text.
    """

    number: int
    stops: set[int]
    min_tokens: int
    room: int
    matcher: Matcher | None
    text: TextStream
    count: int = 0
    error: SamplingError | GrammarError | None = None

    @property
    def can_stop(self) -> bool:
        return self.matcher is None or self.matcher.can_stop

    @property
    def is_held_back(self) -> bool:
        return self.count < self.min_tokens and self.can_stop

    def fill_mask(self, out: torch.Tensor) -> None:
        """With `min_tokens` too, since only the matcher knows where a stop token would stop."""
        if self.matcher is not None:
            try:
                self.matcher.bitmask(out)
            except GrammarError as error:
                self.error = error
        elif self.min_tokens:
            out.fill_(-1)
        if self.is_held_back:
            clear_bits(out.numpy(), self.stops)

    def take(self, token: int) -> Delta | None:
        """None if the row fails."""
        is_stop = token in self.stops and self.can_stop
        if self.matcher is not None:
            try:
                self.matcher.accept(token)
            except GrammarError as error:
                self.error = GrammarError(f"the forced {error}")
                return None
        self.count += 1
        if is_stop:
            return Delta(self.number, token, self.text.rest(), "stop")
        text = self.text.add(token)
        if self.count < self.room:
            return Delta(self.number, token, text, None)
        return Delta(self.number, token, text + self.text.rest(), "length")

    def fail(self, error: SamplingError, mask: torch.Tensor | None) -> None:
        """Adds to the sampler's cause what only the loop knows."""
        cause = error.causes[self.number]
        if cause.startswith("no allowed token"):
            held = f"min_tokens={self.min_tokens:,} forbids stopping after {self.count:,}"
            if mask is not None and not mask[self.number].any():
                cause = f"no allowed token: the grammar allows only a stop token here, and {held}"
            else:
                cause += ", under the row's grammar" * (self.matcher is not None)
                cause += f", and {held}" * self.is_held_back
        self.error = SamplingError(cause, tokens=error.tokens)


def joined_error(rows: list[Output]) -> SamplingError | GrammarError | None:
    """One error for all failed rows, of the first one's kind."""
    errors = {row.number: row.error for row in rows if row.error is not None}
    if not errors:
        return None
    first, causes = next(iter(errors.values())), {row: str(error) for row, error in errors.items()}
    if isinstance(first, SamplingError):
        return SamplingError(listed_by_row(causes), causes, first.tokens)
    return GrammarError(listed_by_row(causes))
