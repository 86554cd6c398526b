"""What the backends read, where that is not a parameter's own value."""

import math
import struct
from collections.abc import Iterator
from typing import Any

from atom_fast._contract.checks import MAX_HISTORY, float32

# Top-p aims a little low, so that ten equal logits at p = 0.3 keep three in any precision.
NUCLEUS_SLACK = 1 - 2.0**-21
MOST_DRY_LOSS = 1e38

_FLOAT32_MAX = 2.0**128 - 2.0**104

_Params = Any  # `SamplingParams`, whose declarations need this file.


def finite_biases(params: _Params) -> Iterator[tuple[int, int]]:
    """(token, the bits of its float32 bias), by token."""
    for token, bias in params.logit_bias:
        if bias != -math.inf:
            yield token, struct.unpack("i", struct.pack("f", bias))[0]


def penalized_tokens(params: _Params, _: int) -> int:
    """How many history tokens the penalties see. Off: 0."""
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    is_off = list(map(float32, penalties)) == [1, 0, 0]
    return 0 if is_off else int(min(params.penalty_window or MAX_HISTORY, MAX_HISTORY))


def longer_words(params: _Params) -> Iterator[tuple[int, int]]:
    """(token, the word's length on its last token and else 0)."""
    for word in params.bad_words:
        if len(word) > 1:
            yield from ((token, 0) for token in word[:-1])
            yield word[-1], len(word)


def is_greedy(params: _Params) -> bool:
    return bool(float32(params.temperature) == 0 or params.top_k == 1)


def scale(params: _Params, _: int) -> float:
    """A token's weight is 2 ** ((score - best) * scale)."""
    # An infinite scale would make the best token's weight 0 * inf.
    return float32(min(math.log2(math.e) / (float32(params.temperature) or 1), _FLOAT32_MAX))


def nucleus_scale(params: _Params, vocab_size: int) -> float:
    """The scale at which top-p and XTC weigh tokens. Without those it is the row's own."""
    is_judged = nucleus(params, vocab_size) < 1 or xtc_probability(params, vocab_size) > 0
    if params.dialect == "llama.cpp" and is_judged:
        return float32(math.log2(math.e))
    return scale(params, vocab_size)


def top_k(params: _Params, vocab_size: int) -> int:
    """Off: 0. A greedy row has 1."""
    if is_greedy(params):
        return 1
    return int(params.top_k) if 0 < params.top_k < vocab_size else 0


def nucleus(params: _Params, _: int) -> float:
    """Top-p less its slack. Off: 1."""
    top_p = float32(params.top_p)
    return 1.0 if top_p == 1 or is_greedy(params) else top_p * NUCLEUS_SLACK


def min_gap(params: _Params, _: int) -> float:
    """Min-p keeps score >= best + min_gap, added in double. Off: -inf."""
    min_p = float32(params.min_p)
    if min_p == 0 or is_greedy(params):
        return -math.inf
    return (1 if params.dialect == "llama.cpp" else float32(params.temperature)) * math.log(min_p)


def dry_window(params: _Params, _: int) -> int:
    """How many history tokens DRY sees. Off: 0."""
    window: int = min(params.dry_window or MAX_HISTORY, MAX_HISTORY)
    return window if float32(params.dry_multiplier) else 0


def dry_longest(params: _Params, _: int) -> int:
    """A length beyond which a repeat loses no more, so that matching may stop there."""
    multiplier, base = float32(params.dry_multiplier), float32(params.dry_base)
    rises = math.log(MOST_DRY_LOSS / multiplier, base) + 2 if multiplier and base > 1 else 0
    return min(int(params.dry_allowed_length + max(rises, 0)), MAX_HISTORY)


def breakers(params: _Params) -> Iterator[tuple[int, int]]:
    """(token, 0), by token."""
    return ((token, 0) for token in params.dry_breakers or () if params.dry_multiplier)


def top_n_sigma(params: _Params, _: int) -> float:
    return 0 if is_greedy(params) else float32(params.top_n_sigma)


def xtc_probability(params: _Params, _: int) -> float:
    return 0 if is_greedy(params) else float32(params.xtc_probability)


def xtc_threshold(params: _Params, _: int) -> float:
    """With the slack of top-p, so that ten equal logits reach 0.1."""
    return float32(params.xtc_threshold) * NUCLEUS_SLACK


def thinking_budget(params: _Params, _: int) -> int:
    """Off: -1."""
    if params.thinking_budget is None:
        return -1
    if not params.thinking_end:
        raise ValueError("thinking_budget needs thinking_end, the ids that close a thought")
    return int(params.thinking_budget)


def thinking_tag(name: str, params: _Params) -> Iterator[tuple[int, int]]:
    """(token, 0), in order."""
    return ((token, 0) for token in getattr(params, name) if params.thinking_budget is not None)
