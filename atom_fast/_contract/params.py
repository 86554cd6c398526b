"""Every sampling parameter, declared once. It loads no NumPy, as `atom-fast --help` reads it."""

import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from atom_fast._adapters.foreign import Given
from atom_fast._adapters.generation_config import read_config
from atom_fast._adapters.openai_request import read_request
from atom_fast._base.arguments import (
    MAX_SEED,
    check_size,
    integer,
    items,
    iterable,
    non_negative,
    pairs,
    real,
)
from atom_fast._base.pickles import PickledByName
from atom_fast._contract.declarations import (
    Converted,
    Entries,
    Field,
    Forbids,
    ForbidsRanges,
    Option,
    Permits,
    declarations_of,
    parameter,
)

MAX_VOCAB = 1 << 20
MAX_HISTORY = 1 << 28
MAX_ENTRIES = 1 << 24
# Matching costs history x length at worst, so n-grams and bad words have a longest length.
MAX_PHRASE = 1024
# Top-p aims a little low, so that ten equal logits at p = 0.3 keep three in any precision.
NUCLEUS_SLACK = 1 - 2.0**-21

DIALECTS = ("transformers", "vllm", "llama.cpp")

_MAX_FORCED_STEP = (1 << 31) - 1
_FLOAT32_MAX = 2.0**128 - 2.0**104

_Pairs = tuple[tuple[int, int], ...]
_Params = TypeVar("_Params", bound="SamplingParams")


def float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded


# Checks.

_count = partial(integer, low=0)


def _above_zero(name: str, value: Any) -> float:
    if float32(number := real(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return number


def _share(name: str, value: Any) -> float:
    if not 0 <= (number := real(name, value)) <= 1:
        raise ValueError(f"{name} must be 0 to 1, not {value}")
    return number


def _share_above_zero(name: str, value: Any) -> float:
    if not 0 < (number := real(name, value)) <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value}")
    return number


def _seed(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, 0, MAX_SEED)


def _dialect(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if value not in DIALECTS:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, DIALECTS))}, not {value!r}")
    return str(value)


def _token(name: str, value: Any) -> int:
    return integer(f"a token id in {name}", value, 0, MAX_VOCAB - 1)


def _tokens(name: str, values: Any) -> tuple[int, ...]:
    listed = items(name, values, MAX_ENTRIES, ordered=False)
    return tuple(listed if _are_plain_tokens(listed) else (_token(name, each) for each in listed))


def _are_plain_tokens(values: Sequence[Any]) -> bool:
    """The usual case, checked in bulk: a server makes parameters for each request."""
    return set(map(type, values)) == {int} and min(values) >= 0 and max(values) < MAX_VOCAB


def _allowed(name: str, values: Any) -> tuple[int, ...] | None:
    if values is None:
        return None
    if not (tokens := _tokens(name, values)):
        raise ValueError(f"{name} is empty, so no token could be drawn. None allows all")
    return tuple(dict.fromkeys(sorted(tokens)))


def _mapping(name: str, found: list[tuple[int, Any]]) -> tuple[tuple[int, Any], ...]:
    found.sort(key=operator.itemgetter(0))
    if len(dict(found)) < len(found):
        key = next(key for (key, _), (other, _) in itertools.pairwise(found) if key == other)
        raise ValueError(f"{name} has two values for {key}")
    return tuple(found)


def _tokens_by_step(name: str, values: Any) -> _Pairs:
    found = [
        (integer(f"a step in {name}", step, 0, _MAX_FORCED_STEP), _token(name, token))
        for step, token in pairs(name, values, MAX_ENTRIES)
    ]
    return _mapping(name, found)


def _biases(name: str, values: Any) -> tuple[tuple[int, float], ...]:
    listed, each = pairs(name, values, MAX_VOCAB), f"a value in {name}"
    tokens = _tokens(name, [token for token, _ in listed])
    biases = [real(each, bias, minus_infinity=True) for _, bias in listed]
    return _mapping(name, list(zip(tokens, biases, strict=True)))


def _ranges(name: str, values: Any) -> _Pairs:
    listed = pairs(name, values, MAX_ENTRIES)
    firsts, lasts = (_tokens(name, [pair[side] for pair in listed]) for side in (0, 1))
    found = tuple(zip(firsts, lasts, strict=True))
    for first, last in found:
        if first > last:
            raise ValueError(f"{name} holds the reversed range ({first}, {last})")
    return found


def _words(name: str, values: Any) -> tuple[tuple[int, ...], ...]:
    check_size(name, values, MAX_ENTRIES)
    words, total = [], 0
    for given in iterable(name, values, ordered=False):
        words.append(word := items(f"a word in {name}", given, MAX_PHRASE))
        total += integer(f"the length of a word in {name}", len(word), 1, MAX_PHRASE)
        if total > MAX_ENTRIES:
            raise ValueError(f"{name} must hold at most {MAX_ENTRIES:,} ids in all")
    if _are_plain_tokens(list(itertools.chain.from_iterable(words))):
        return tuple(map(tuple, words))
    return tuple(_tokens(name, word) for word in words)


# What the backends read, where that is not the parameter's own value.


def _finite_biases(params: "SamplingParams") -> Iterator[tuple[int, int]]:
    """(token, the bits of its float32 bias), by token."""
    for token, bias in params.logit_bias:
        if bias != -math.inf:
            yield token, struct.unpack("i", struct.pack("f", bias))[0]


def _penalized_tokens(params: "SamplingParams", _: int) -> int:
    """How many history tokens the penalties see. Off: 0."""
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    is_off = list(map(float32, penalties)) == [1, 0, 0]
    return 0 if is_off else min(params.penalty_window or MAX_HISTORY, MAX_HISTORY)


def _longer_words(params: "SamplingParams") -> Iterator[tuple[int, int]]:
    """(token, the word's length on its last token and else 0)."""
    for word in params.bad_words:
        if len(word) > 1:
            yield from ((token, 0) for token in word[:-1])
            yield word[-1], len(word)


def is_greedy(params: "SamplingParams") -> bool:
    return float32(params.temperature) == 0 or params.top_k == 1


def _scale(params: "SamplingParams", _: int) -> float:
    """A token's weight is 2 ** ((score - best) * scale)."""
    # An infinite scale would make the best token's weight 0 * inf.
    return float32(min(math.log2(math.e) / (float32(params.temperature) or 1), _FLOAT32_MAX))


def _nucleus_scale(params: "SamplingParams", vocab_size: int) -> float:
    """The scale at which top-p weighs tokens. Without top-p it is the row's own."""
    if params.dialect == "llama.cpp" and _nucleus(params, vocab_size) < 1:
        return float32(math.log2(math.e))
    return _scale(params, vocab_size)


def _top_k(params: "SamplingParams", vocab_size: int) -> int:
    """Off: 0. A greedy row has 1."""
    if is_greedy(params):
        return 1
    return params.top_k if 0 < params.top_k < vocab_size else 0


def _nucleus(params: "SamplingParams", _: int) -> float:
    """Top-p less its slack. Off: 1."""
    top_p = float32(params.top_p)
    return 1.0 if top_p == 1 or is_greedy(params) else top_p * NUCLEUS_SLACK


def _min_gap(params: "SamplingParams", _: int) -> float:
    """Min-p keeps score >= best + min_gap, added in double. Off: -inf."""
    min_p = float32(params.min_p)
    if min_p == 0 or is_greedy(params):
        return -math.inf
    return (1 if params.dialect == "llama.cpp" else float32(params.temperature)) * math.log(min_p)


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams(PickledByName):
    """How one row is sampled. The arguments stand in the order in which their stages run.

    Args:
        forced: step -> token, returned whatever the logits and masks say.
        logit_bias: token -> value added to its logit; -inf masks the token.
        repetition_penalty: divides a seen token's logit if that is positive, else multiplies it.
        frequency_penalty: subtracted once for each time the token was seen.
        presence_penalty: subtracted if the token was seen.
        penalty_window: the penalties see this many of the last history tokens; 0 is all.
        mask_ranges: inclusive (first, last) id ranges that cannot be drawn.
        allowed_tokens: only these ids can be drawn; None is all. Kept sorted, each id once.
        ban_window: this many of the last history tokens cannot be drawn.
        no_repeat_ngram: no token that would repeat an n-gram of this length; 0 is off.
        bad_words: token sequences that cannot be completed.
        stop_tokens: masked while the row's step is below `min_tokens`.
        temperature: 0 is greedy.
        top_k: keeps exactly the k best, the lower id first on ties; 0 and -1 are off.
        top_p: of those, keeps the shortest best-first prefix with this much of the mass.
        min_p: of those, keeps the tokens at least `min_p` times as likely as the best.
        seed: 0 to 2**64 - 1; None takes one from torch's global generator.
        dialect: whose reading of these applies: "transformers", "vllm" or "llama.cpp".

    Mappings may come as dicts or as pairs, and are kept as sorted tuples of pairs.
    """

    forced: Converted[Mapping[int, int] | Iterable[tuple[int, int]], _Pairs] = parameter(
        (),
        _tokens_by_step,
        Entries(1, "forced_end", lambda params: params.forced),
        ids=lambda forced: (token for _, token in forced),
        keeps_bound=True,
    )
    logit_bias: Converted[
        Mapping[int, float] | Iterable[tuple[int, float]], tuple[tuple[int, float], ...]
    ] = parameter(
        (),
        _biases,
        Entries(0, "bias_end", _finite_biases),
        Forbids(lambda params: [t for t, bias in params.logit_bias if bias == -math.inf]),
        ids=lambda biases: (token for token, _ in biases[-1:]),
        keeps_bound=True,
    )
    repetition_penalty: float = parameter(
        1.0, _above_zero, Field("f8"), option=Option(), keeps_bound=True
    )
    frequency_penalty: float = parameter(0.0, real, Field("f8"), option=Option(), keeps_bound=True)
    presence_penalty: float = parameter(0.0, real, Field("f8"), option=Option(), keeps_bound=True)
    penalty_window: int = parameter(
        0,
        _count,
        Field("i8", _penalized_tokens),
        option=Option("The last tokens that penalties see. 0 is all."),
        keeps_bound=True,
    )
    mask_ranges: Converted[Iterable[tuple[int, int]], _Pairs] = parameter(
        (),
        _ranges,
        ForbidsRanges(lambda params: params.mask_ranges),
        ids=partial(map, operator.itemgetter(1)),
        keeps_bound=True,
    )
    allowed_tokens: Converted[Iterable[int] | None, tuple[int, ...] | None] = parameter(
        None,
        _allowed,
        Permits(lambda params: params.allowed_tokens),
        ids=lambda tokens: tokens[-1:] if tokens else (),
        keeps_bound=True,
    )
    ban_window: int = parameter(
        0,
        _count,
        Field("i8", lambda params, _: min(params.ban_window, MAX_HISTORY)),
        option=Option("Forbids this many of the last tokens."),
        keeps_bound=True,
    )
    no_repeat_ngram: int = parameter(
        0,
        partial(integer, low=0, high=MAX_PHRASE),
        Field("i8"),
        option=Option("Forbids repeats of this many tokens."),
        keeps_bound=True,
    )
    bad_words: Converted[Iterable[Sequence[int]], tuple[tuple[int, ...], ...]] = parameter(
        (),
        _words,
        Entries(3, "bad_words_end", _longer_words),
        Forbids(lambda params: [word[0] for word in params.bad_words if len(word) == 1]),
        Field(
            "i8", lambda params, _: max(map(len, params.bad_words), default=0), "longest_bad_word"
        ),
        ids=itertools.chain.from_iterable,
        keeps_bound=True,
    )
    stop_tokens: Converted[Iterable[int], tuple[int, ...]] = parameter(
        (),
        _tokens,
        Entries(
            2, "stop_end", lambda params: ((t, 0) for t in params.stop_tokens if params.min_tokens)
        ),
        ids=iter,
        option=Option("An id. Repeatable.", int, "--stop-token"),
        keeps_bound=True,
    )
    min_tokens: int = parameter(
        0,
        _count,
        Field("i8"),
        option=Option("Forbids stopping before this many."),
        keeps_bound=True,
    )
    temperature: float = parameter(
        1.0,
        non_negative,
        Field("f8", _scale, "scale"),
        option=Option("0 is greedy."),
        keeps_bound=True,
    )
    top_k: int = parameter(
        0,
        partial(integer, low=-1),
        Field("i8", _top_k),
        option=Option("0 is off."),
        keeps_bound=True,
    )
    top_p: float = parameter(
        1.0, _share_above_zero, Field("f8", _nucleus, "nucleus"), option=Option(), keeps_bound=True
    )
    min_p: float = parameter(
        0.0, _share, Field("f8", _min_gap, "min_gap"), option=Option(), keeps_bound=True
    )
    # Its place is the row's key, which `Sampler` resolves.
    seed: int | None = parameter(
        None, _seed, option=Option("[default: random]", int), keeps_bound=True
    )
    dialect: str = parameter(
        "transformers",
        _dialect,
        # Whether frequency, presence and bad words see only the tokens since the reset.
        Field("i8", lambda params, _: params.dialect == "vllm", "sees_new_only"),
        # Whether top-p takes its share of what min-p has left.
        Field("i8", lambda params, _: params.dialect == "vllm", "min_p_first"),
        Field("f8", _nucleus_scale, "nucleus_scale"),
        option=Option("transformers, vllm or llama.cpp."),
        keeps_bound=True,
    )

    @classmethod
    def from_openai(cls: type[_Params], request: Mapping[str, Any]) -> _Params:
        """From the body of an OpenAI-style request, with vLLM's extra fields and in its dialect.

        Fields that are not about the choice of token, such as `n` and `stop`, are passed over.

        Raises:
            ValueError, TypeError: names a field that is invalid, or that cannot be honoured.
        """
        return cls(**_checked(read_request(request, MAX_ENTRIES)))

    @classmethod
    def from_generation_config(cls: type[_Params], config: Any) -> _Params:
        """From a transformers `GenerationConfig` or its dict, with `model.generate`'s defaults.

        There penalties and bans see the prompt, so pass it as the row's history.

        Raises:
            ValueError, TypeError: names a field that is invalid, or that cannot be honoured.
        """
        return cls(**_checked(read_config(config, MAX_ENTRIES)))

    def __post_init__(self) -> None:
        values = vars(self)
        for name, declared in DECLARATIONS.items():
            if values[name] is not declared.default:
                values[name] = declared.check(name, values[name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older pickle lacks the parameters that came later.
        vars(self).update({name: each.default for name, each in DECLARATIONS.items()}, **state)

    def __repr__(self) -> str:
        values = as_dict(self).items()
        given = (
            f"{name}={value!r}" for name, value in values if value != DECLARATIONS[name].default
        )
        return f"SamplingParams({', '.join(given)})"


DECLARATIONS = declarations_of(SamplingParams)


def _checked(found: Mapping[str, Given]) -> dict[str, Any]:
    """Another engine's values, checked under its own names for them."""
    # Others take a top-p of 0 to keep the best token alone.
    is_best_only = "top_p" in found and real(*found["top_p"]) == 0
    values = {
        name: DECLARATIONS[name].check(*given)
        for name, given in found.items()
        if not (is_best_only and name == "top_p")
    }
    return {**values, "top_k": 1} if is_best_only else values


def as_dict(params: SamplingParams) -> dict[str, Any]:
    return {name: getattr(params, name) for name in DECLARATIONS}


def checked_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    return params
