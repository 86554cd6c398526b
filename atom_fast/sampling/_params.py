from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atom_fast.sampling._values import MAX_SEED, MAX_VOCAB, integer, items, pairs, real

# Matching costs history x length at worst, so n-grams and bad words have a longest length.
MAX_PHRASE = 1024
_MAX_FORCED_STEP = (1 << 31) - 1


@dataclass(frozen=True, init=False)
class SamplingParams:
    """How one row is sampled. The arguments stand in the order in which their stages run.

    Args:
        forced: step -> token, returned whatever the logits and masks say.
        logit_bias: token -> value added to its logit; -inf masks the token.
        repetition_penalty: divides a seen token's logit if that is positive, else multiplies it.
        frequency_penalty: subtracted once for each time the token was seen.
        presence_penalty: subtracted if the token was seen.
        penalty_window: the penalties see this many of the last history tokens; 0 is all.
        mask_ranges: inclusive (first, last) id ranges that cannot be drawn.
        ban_window: this many of the last history tokens cannot be drawn.
        no_repeat_ngram: no token that would repeat an n-gram of this length; 0 is off.
        bad_words: token sequences that cannot be completed.
        stop_tokens: masked while the row's step is below `min_tokens`.
        temperature: 0 is greedy.
        top_k: keeps exactly the k best, the lower id first on ties; 0 and -1 are off.
        top_p: of those, keeps the shortest best-first prefix with this much of the mass.
        min_p: of those, keeps the tokens at least `min_p` times as likely as the best.
        seed: 0 to 2**64 - 1; None takes one from torch's global generator.

    Mappings may come as dicts or as pairs, and are kept as sorted tuples of pairs.
    """

    forced: tuple[tuple[int, int], ...]
    logit_bias: tuple[tuple[int, float], ...]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    penalty_window: int
    mask_ranges: tuple[tuple[int, int], ...]
    ban_window: int
    no_repeat_ngram: int
    bad_words: tuple[tuple[int, ...], ...]
    stop_tokens: tuple[int, ...]
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None

    def __init__(
        self,
        *,
        forced: Mapping[int, int] | Iterable[tuple[int, int]] = (),
        logit_bias: Mapping[int, float] | Iterable[tuple[int, float]] = (),
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        penalty_window: int = 0,
        mask_ranges: Iterable[tuple[int, int]] = (),
        ban_window: int = 0,
        no_repeat_ngram: int = 0,
        bad_words: Iterable[Sequence[int]] = (),
        stop_tokens: Iterable[int] = (),
        min_tokens: int = 0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
    ) -> None:
        vars(self).update(
            forced=_forced(forced),
            logit_bias=_logit_bias(logit_bias),
            repetition_penalty=real("repetition_penalty", repetition_penalty),
            frequency_penalty=real("frequency_penalty", frequency_penalty),
            presence_penalty=real("presence_penalty", presence_penalty),
            penalty_window=integer("penalty_window", penalty_window, 0),
            mask_ranges=_mask_ranges(mask_ranges),
            ban_window=integer("ban_window", ban_window, 0),
            no_repeat_ngram=integer("no_repeat_ngram", no_repeat_ngram, 0, MAX_PHRASE),
            bad_words=tuple(
                _bad_word(word) for word in items("bad_words", bad_words, ordered=False)
            ),
            stop_tokens=_tokens("stop_tokens", stop_tokens),
            min_tokens=integer("min_tokens", min_tokens, 0),
            temperature=real("temperature", temperature),
            top_k=integer("top_k", top_k, -1),
            top_p=real("top_p", top_p),
            min_p=real("min_p", min_p),
            seed=None if seed is None else integer("seed", seed, 0, MAX_SEED),
        )
        if np.float32(self.repetition_penalty) <= 0:
            raise ValueError(f"repetition_penalty must be above 0, not {repetition_penalty}")
        if self.temperature < 0:
            raise ValueError(f"temperature must be at least 0, not {temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be 0 to 1, not {min_p}")

    def __repr__(self) -> str:
        defaults = vars(SamplingParams())
        given = (f"{key}={value!r}" for key, value in vars(self).items() if value != defaults[key])
        return f"SamplingParams({', '.join(given)})"


def _token(name: str, value: Any) -> int:
    return integer(f"a token id in {name}", value, 0, MAX_VOCAB - 1)


def _tokens(name: str, values: Any) -> tuple[int, ...]:
    return tuple(_token(name, value) for value in items(name, values, ordered=False))


def _mapping(name: str, found: list[tuple[int, Any]]) -> tuple[tuple[int, Any], ...]:
    mapping: dict[int, Any] = {}
    for key, value in found:
        if key in mapping:
            raise ValueError(f"{name} has two values for {key}")
        mapping[key] = value
    return tuple(sorted(mapping.items()))


def _forced(values: Any) -> tuple[tuple[int, int], ...]:
    found = [
        (integer("a step in forced", step, 0, _MAX_FORCED_STEP), _token("forced", token))
        for step, token in pairs("forced", values)
    ]
    return _mapping("forced", found)


def _logit_bias(values: Any) -> tuple[tuple[int, float], ...]:
    found = [
        (_token("logit_bias", token), real("a value in logit_bias", bias, minus_infinity=True))
        for token, bias in pairs("logit_bias", values)
    ]
    return _mapping("logit_bias", found)


def _mask_ranges(values: Any) -> tuple[tuple[int, int], ...]:
    found = tuple(
        (_token("mask_ranges", first), _token("mask_ranges", last))
        for first, last in pairs("mask_ranges", values)
    )
    for first, last in found:
        if first > last:
            raise ValueError(f"mask_ranges holds the reversed range ({first}, {last})")
    return found


def _bad_word(values: Any) -> tuple[int, ...]:
    word = _tokens("bad_words", items("each item of bad_words", values))
    integer("the length of a word in bad_words", len(word), 1, MAX_PHRASE)
    return word
