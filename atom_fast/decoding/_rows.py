"""What each row of a generation is held to: its parameters, its grammar and when it stops."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from atom_fast._adapters.generation import config_up_to, rule_alone, rules_of
from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import integer, one_per_row
from atom_fast._base.warnings import warn
from atom_fast._contract.checks import MAX_HISTORY
from atom_fast._contract.params import checked_params, with_defaults_of
from atom_fast.decoding._prompts import Prompt
from atom_fast.decoding._text import checked_stops
from atom_fast.grammar import Grammar, Vocabulary, grammar_of, vocabulary_of
from atom_fast.sampling import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
_Grammar = Grammar | str | Mapping[str, Any] | type | None
Grammars = _Grammar | Sequence[_Grammar]

_PARAMETERS_OF_RULES = {
    "repetition_penalty": ["repetition_penalty"],
    "no_repeat_ngram_size": ["no_repeat_ngram"],
    "min_new_tokens": ["min_tokens"],
    "suppress_tokens": ["mask_ranges"],
    "bad_words_ids": ["bad_words"],
    "sequence_bias": ["logit_bias", "bad_words"],
    "forced_eos_token_id": ["forced"],
}


def model_vocabulary(model: Any, tokenizer: Any, *, chat: bool = False) -> Vocabulary:
    return vocabulary_ending_in(_end_tokens(model, tokenizer, chat), tokenizer)


def vocabulary_ending_in(ends: Sequence[int], tokenizer: Any) -> Vocabulary:
    if set(ends) == {getattr(tokenizer, "eos_token_id", None)}:
        return vocabulary_of(tokenizer)
    return vocabulary_of(tokenizer, tuple(ends) or None)


def _end_tokens(model: Any, tokenizer: Any, chat: bool) -> tuple[int, ...]:
    """A fine-tuned model often leaves the end of a turn out of its configuration."""
    ends, own = adapted(tokenizer).end_tokens(model), getattr(tokenizer, "eos_token_id", None)
    return (*ends, own) if chat and own is not None and own not in ends else ends


def ends_of_rows(
    prompts: list[Prompt], grammars: list[Grammar | None], model: Any, tokenizer: Any
) -> list[set[int]]:
    """Any grammar's EOS ends every row, but a chat's own ends only chats."""
    plain, chat = ({*_end_tokens(model, tokenizer, each)} for each in (False, True))
    for prompt, grammar in zip(prompts, grammars, strict=True):
        if grammar is not None:
            ends = set(grammar.vocabulary.eos_ids)
            plain |= ends - chat if prompt.is_chat else ends
            chat |= ends
    return [chat if prompt.is_chat else plain for prompt in prompts]


def lengths_of_rows(max_new_tokens: Any, rows: int) -> list[int]:
    check = functools.partial(integer, "max_new_tokens", low=0, high=MAX_HISTORY)
    if isinstance(max_new_tokens, Iterable) and getattr(max_new_tokens, "ndim", None) != 0:
        return list(map(check, one_per_row("max_new_tokens", max_new_tokens, rows)))
    return [check(max_new_tokens)] * rows


def params_of_rows(params: Params, lengths: list[int], model: Any) -> list[SamplingParams]:
    if params is None:
        by_length = {each: _configured_params(model, each) for each in set(lengths)}
        return [by_length[each] for each in lengths]
    if not isinstance(params, Sequence):
        return [checked_params(params)] * len(lengths)
    return list(map(checked_params, one_per_row("params", params, len(lengths))))


def with_stage_defaults(params: list[SamplingParams], tokenizer: Any) -> list[SamplingParams]:
    if tokenizer is None:
        return params
    filled = {
        key: with_defaults_of(tokenizer, each) for key, each in {id(x): x for x in params}.items()
    }
    return [filled[id(each)] for each in params]


def _configured_params(model: Any, max_new_tokens: int) -> SamplingParams:
    if (config := config_up_to(model, max(max_new_tokens, 1))) is None:
        return SamplingParams()
    try:
        # The loop knows the row's EOS itself, and the config's may be outside the vocabulary.
        return dataclasses.replace(SamplingParams.from_generation_config(config), stop_tokens=())
    except (TypeError, ValueError) as error:
        advice = "the model's generation_config cannot be followed, so pass params"
        raise type(error)(f"{advice}: {error}") from None


def check_followed(model: Any, n: int) -> None:
    """For a call without `params`. These two fields of the config are not the sampler's."""
    rules = rules_of(model)
    if "max_time" in rules:
        raise ValueError(
            "the max_time of the model's generation_config cannot be followed: pass params"
        )
    if (asked := rules.get("num_return_sequences", n)) != n:
        cause = f"the model's generation_config has num_return_sequences={asked}"
        raise ValueError(f"{cause}: pass n={asked}, or params")


def configured_stops(model: Any) -> tuple[str, ...]:
    return checked_stops(rules_of(model).get("stop_strings", ()))


def grammars_of_rows(
    grammar: Grammars, prompts: list[Prompt], model: Any, tokenizer: Any
) -> list[Grammar | None]:
    chats = [prompt.is_chat for prompt in prompts]
    return compiled_grammars(grammar, chats, lambda x: model_vocabulary(model, tokenizer, chat=x))


def compiled_grammars(
    grammar: Grammars, chats: list[bool], vocabulary: Callable[[bool], Vocabulary]
) -> list[Grammar | None]:
    """One for each prompt. The vocabulary depends on whether that is a chat."""
    rows = len(chats)
    is_list = isinstance(grammar, Sequence) and not isinstance(grammar, str | bytes)
    given: Sequence[Any] = one_per_row("grammar", grammar, rows) if is_list else [grammar] * rows
    vocabulary = functools.cache(vocabulary)
    compiled: dict[object, Grammar] = {}

    def of(each: Any, chat: bool) -> Grammar | None:
        if isinstance(each, Grammar | None):  # These need no tokenizer.
            return each
        if (key := (each if isinstance(each, str) else id(each), chat)) not in compiled:
            compiled[key] = grammar_of(each, vocabulary(chat))
        return compiled[key]

    return list(map(of, given, chats))


def warn_of_replaced_rules(model: Any, params: list[SamplingParams], count_prompt: bool) -> None:
    """`model.generate` would add the config's rules to those of a call, and `generate` does not."""

    def is_repeated(rule: str) -> bool:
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

    rules = rules_of(model).keys() - {"stop_strings", "num_return_sequences"}
    if names := sorted(rule for rule in rules if not is_repeated(rule)):
        warn(
            f"params replaces these fields of the model's generation_config: {', '.join(names)}. "
            "To keep them, start from SamplingParams.from_generation_config, with count_prompt=True"
        )


def _includes(own: Any, asked: Any) -> bool:
    return set(own) >= set(asked) if isinstance(asked, tuple) else bool(own == asked)
