"""The limits on sampling parameters, and the checks that turn a given value into a kept one."""

import itertools
import math
import operator
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

from atom_fast._base.arguments import MAX_SEED, check_size, integer, items, iterable, pairs, real

MAX_VOCAB = 1 << 20
MAX_HISTORY = 1 << 28
MAX_ENTRIES = 1 << 24
# Matching costs history x length at worst, so n-grams and bad words have a longest length.
MAX_PHRASE = 1024

DIALECTS = ("transformers", "vllm", "llama.cpp")

_MAX_FORCED_STEP = (1 << 31) - 1

Pairs = tuple[tuple[int, int], ...]


def float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded


count = partial(integer, low=0)


def above_zero(name: str, value: Any) -> float:
    if float32(number := real(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return number


def share_above_zero(name: str, value: Any) -> float:
    if not 0 < (number := real(name, value)) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value}")
    return number


def optional_seed(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, 0, MAX_SEED)


def dialect_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if value not in DIALECTS:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, DIALECTS))}, not {value!r}")
    return str(value)


def _token(name: str, value: Any) -> int:
    return integer(f"a token id in {name}", value, 0, MAX_VOCAB - 1)


def token_list(name: str, values: Any) -> tuple[int, ...]:
    listed = items(name, values, MAX_ENTRIES, ordered=False)
    return tuple(listed if _are_plain_tokens(listed) else (_token(name, each) for each in listed))


def _are_plain_tokens(values: Sequence[Any]) -> bool:
    """The usual case, checked in bulk: a server makes parameters for each request."""
    return set(map(type, values)) == {int} and min(values) >= 0 and max(values) < MAX_VOCAB


def allowed_list(name: str, values: Any) -> tuple[int, ...] | None:
    if values is None:
        return None
    if not (tokens := token_list(name, values)):
        raise ValueError(f"{name} is empty, so no token could be drawn. None allows all")
    return tuple(dict.fromkeys(sorted(tokens)))


def _mapping(name: str, found: list[tuple[int, Any]]) -> tuple[tuple[int, Any], ...]:
    found.sort(key=operator.itemgetter(0))
    if len(dict(found)) < len(found):
        key = next(key for (key, _), (other, _) in itertools.pairwise(found) if key == other)
        raise ValueError(f"{name} has two values for {key}")
    return tuple(found)


def tokens_by_step(name: str, values: Any) -> Pairs:
    found = [
        (integer(f"a step in {name}", step, 0, _MAX_FORCED_STEP), _token(name, token))
        for step, token in pairs(name, values, MAX_ENTRIES)
    ]
    return _mapping(name, found)


def biases_by_token(name: str, values: Any) -> tuple[tuple[int, float], ...]:
    listed, each = pairs(name, values, MAX_VOCAB), f"a value in {name}"
    tokens = token_list(name, [token for token, _ in listed])
    biases = [real(each, bias, minus_infinity=True) for _, bias in listed]
    return _mapping(name, list(zip(tokens, biases, strict=True)))


def id_ranges(name: str, values: Any) -> Pairs:
    listed = pairs(name, values, MAX_ENTRIES)
    firsts, lasts = (token_list(name, [pair[side] for pair in listed]) for side in (0, 1))
    found = tuple(zip(firsts, lasts, strict=True))
    for first, last in found:
        if first > last:
            raise ValueError(f"{name} holds the reversed range ({first}, {last})")
    return found


def word_list(name: str, values: Any) -> tuple[tuple[int, ...], ...]:
    check_size(name, values, MAX_ENTRIES)
    words, total = [], 0
    for given in iterable(name, values, ordered=False):
        words.append(word := items(f"a word in {name}", given, MAX_PHRASE))
        total += integer(f"the length of a word in {name}", len(word), 1, MAX_PHRASE)
        if total > MAX_ENTRIES:
            raise ValueError(f"{name} must hold at most {MAX_ENTRIES:,} ids in all")
    if _are_plain_tokens(list(itertools.chain.from_iterable(words))):
        return tuple(map(tuple, words))
    return tuple(token_list(name, word) for word in words)


def within(low: float, high: float, name: str, value: Any) -> float:
    if not low <= (number := real(name, value)) <= high:
        limits = f"{low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
        raise ValueError(f"{name} must be {limits}, not {value}")
    return number


share = partial(within, 0, 1)


def optional_length(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, 0, MAX_HISTORY)


def phrase(name: str, values: Any) -> tuple[int, ...]:
    return token_list(name, items(name, values, MAX_PHRASE))


def breakers(name: str, values: Any) -> tuple[int, ...] | None:
    return None if values is None else tuple(sorted(set(token_list(name, values))))
