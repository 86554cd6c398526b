"""Every sampling parameter, declared once. It loads no NumPy, as `atom-fast --help` reads it."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from atom_fast._adapters import stage_texts
from atom_fast._adapters.foreign import Given
from atom_fast._adapters.generation_config import read_config
from atom_fast._adapters.openai_request import read_request
from atom_fast._adapters.tokenizer_kinds import check_tokenizer
from atom_fast._base.arguments import integer, non_negative, real
from atom_fast._base.pickles import PickledByName
from atom_fast._contract import checks, packing
from atom_fast._contract.checks import MAX_ENTRIES, MAX_HISTORY, MAX_PHRASE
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

_Params = TypeVar("_Params", bound="SamplingParams")


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams(PickledByName):
    """How one row is sampled. The arguments stand in the order in which their stages run.

    Args:
        forced: step -> token, returned whatever the logits and masks say.
        thinking_budget: after this many tokens of a thought, `thinking_end` is forced; None is off.
        thinking_start: the ids that open a thought. If empty, the row thinks from step 0.
        thinking_end: the ids that close it.
        logit_bias: token -> value added to its logit; -inf masks the token.
        repetition_penalty: divides a seen token's logit if that is positive, else multiplies it.
        frequency_penalty: subtracted once for each time the token was seen.
        presence_penalty: subtracted if the token was seen.
        penalty_window: the penalties see this many of the last history tokens; 0 is all.
        dry_multiplier: what a token loses if it would extend a repeat of `dry_allowed_length`.
        dry_base: that loss is multiplied by this for each further token of the repeat.
        dry_allowed_length: shorter repeats cost nothing.
        dry_window: DRY sees this many of the last history tokens; 0 is all.
        dry_breakers: ids that end a repeat. If it is empty, `generate` takes the usual ones, and
            None keeps it from that.
        mask_ranges: inclusive (first, last) id ranges that cannot be drawn.
        allowed_tokens: only these ids can be drawn; None is all. Kept sorted, each id once.
        ban_window: this many of the last history tokens cannot be drawn.
        no_repeat_ngram: no token that would repeat an n-gram of this length; 0 is off.
        bad_words: token sequences that cannot be completed.
        stop_tokens: masked while the row's step is below `min_tokens`.
        top_n_sigma: keeps the scores within so many standard deviations of the best; 0 is off.
        temperature: 0 is greedy.
        top_k: keeps exactly the k best, the lower id first on ties; 0 and -1 are off.
        top_p: of those, keeps the shortest best-first prefix with this much of the mass.
        min_p: of those, keeps the tokens at least `min_p` times as likely as the best.
        xtc_probability: the chance that all but the last of the top choices are left out.
        xtc_threshold: a top choice has at least this share of what the filters kept.
        seed: 0 to 2**64 - 1; None takes one from torch's global generator.
        dialect: whose reading of these applies: "transformers", "vllm" or "llama.cpp".

    Mappings may come as dicts or as pairs, and are kept as sorted tuples of pairs.
    """

    forced: Converted[Mapping[int, int] | Iterable[tuple[int, int]], checks.Pairs] = parameter(
        (),
        checks.tokens_by_step,
        Entries(1, "forced_end", lambda params: params.forced),
        ids=lambda forced: (token for _, token in forced),
        keeps_bound=True,
    )
    thinking_budget: int | None = parameter(
        None,
        checks.optional_length,
        Field("i8", packing.thinking_budget),
        option=Option("Ends a thought after this many tokens.", int),
        keeps_bound=True,
    )
    thinking_start: Converted[Iterable[int], tuple[int, ...]] = parameter(
        (),
        checks.phrase,
        Entries(4, "start_tag_end", partial(packing.thinking_tag, "thinking_start")),
        ids=iter,
        keeps_bound=True,
    )
    thinking_end: Converted[Iterable[int], tuple[int, ...]] = parameter(
        (),
        checks.phrase,
        Entries(5, "end_tag_end", partial(packing.thinking_tag, "thinking_end")),
        ids=iter,
        keeps_bound=True,
    )
    logit_bias: Converted[
        Mapping[int, float] | Iterable[tuple[int, float]], tuple[tuple[int, float], ...]
    ] = parameter(
        (),
        checks.biases_by_token,
        Entries(0, "bias_end", packing.finite_biases),
        Forbids(lambda params: [t for t, bias in params.logit_bias if bias == -math.inf]),
        ids=lambda biases: (token for token, _ in biases[-1:]),
        keeps_bound=True,
    )
    repetition_penalty: float = parameter(
        1.0, checks.above_zero, Field("f8"), option=Option(), keeps_bound=True
    )
    frequency_penalty: float = parameter(0.0, real, Field("f8"), option=Option(), keeps_bound=True)
    presence_penalty: float = parameter(0.0, real, Field("f8"), option=Option(), keeps_bound=True)
    penalty_window: int = parameter(
        0,
        checks.count,
        Field("i8", packing.penalized_tokens),
        option=Option("The last tokens that penalties see. 0 is all."),
        keeps_bound=True,
    )
    dry_multiplier: float = parameter(
        0.0,
        non_negative,
        Field("f8"),
        option=Option("Penalises repeats. 0 is off."),
        keeps_bound=True,
    )
    dry_base: float = parameter(
        1.75,
        partial(checks.within, 1, math.inf),
        Field("f8"),
        Field("i8", packing.dry_longest, "dry_longest"),
        option=Option(),
        keeps_bound=True,
    )
    dry_allowed_length: int = parameter(
        2, partial(integer, low=0, high=MAX_HISTORY), Field("i8"), option=Option(), keeps_bound=True
    )
    dry_window: int = parameter(
        0,
        checks.count,
        Field("i8", packing.dry_window),
        option=Option("The last tokens that DRY sees. 0 is all."),
        keeps_bound=True,
    )
    dry_breakers: Converted[Iterable[int] | None, tuple[int, ...] | None] = parameter(
        (),
        checks.breakers,
        Entries(6, "breakers_end", packing.breakers),
        ids=lambda tokens: tokens[-1:] if tokens else (),
        keeps_bound=True,
    )
    mask_ranges: Converted[Iterable[tuple[int, int]], checks.Pairs] = parameter(
        (),
        checks.id_ranges,
        ForbidsRanges(lambda params: params.mask_ranges),
        ids=partial(map, operator.itemgetter(1)),
        keeps_bound=True,
    )
    allowed_tokens: Converted[Iterable[int] | None, tuple[int, ...] | None] = parameter(
        None,
        checks.allowed_list,
        Permits(lambda params: params.allowed_tokens),
        ids=lambda tokens: tokens[-1:] if tokens else (),
        keeps_bound=True,
    )
    ban_window: int = parameter(
        0,
        checks.count,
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
        checks.word_list,
        Entries(3, "bad_words_end", packing.longer_words),
        Forbids(lambda params: [word[0] for word in params.bad_words if len(word) == 1]),
        Field(
            "i8", lambda params, _: max(map(len, params.bad_words), default=0), "longest_bad_word"
        ),
        ids=itertools.chain.from_iterable,
        keeps_bound=True,
    )
    stop_tokens: Converted[Iterable[int], tuple[int, ...]] = parameter(
        (),
        checks.token_list,
        Entries(
            2, "stop_end", lambda params: ((t, 0) for t in params.stop_tokens if params.min_tokens)
        ),
        ids=iter,
        option=Option("An id. Repeatable.", int, "--stop-token"),
        keeps_bound=True,
    )
    min_tokens: int = parameter(
        0,
        checks.count,
        Field("i8"),
        option=Option("Forbids stopping before this many."),
        keeps_bound=True,
    )
    top_n_sigma: float = parameter(
        0.0, non_negative, Field("f8", packing.top_n_sigma), option=Option("0 is off.")
    )
    temperature: float = parameter(
        1.0,
        non_negative,
        Field("f8", packing.scale, "scale"),
        option=Option("0 is greedy."),
        keeps_bound=True,
    )
    top_k: int = parameter(
        0,
        partial(integer, low=-1),
        Field("i8", packing.top_k),
        option=Option("0 is off."),
        keeps_bound=True,
    )
    top_p: float = parameter(
        1.0,
        checks.share_above_zero,
        Field("f8", packing.nucleus, "nucleus"),
        option=Option(),
        keeps_bound=True,
    )
    min_p: float = parameter(
        0.0,
        checks.share,
        Field("f8", packing.min_gap, "min_gap"),
        option=Option(),
        keeps_bound=True,
    )
    xtc_probability: float = parameter(
        0.0,
        checks.share,
        Field("f8", packing.xtc_probability),
        option=Option("Of leaving out the top choices."),
        keeps_bound=True,
    )
    xtc_threshold: float = parameter(
        0.1,
        partial(checks.within, 0.01, 1),
        Field("f8", packing.xtc_threshold),
        option=Option(),
        keeps_bound=True,
    )
    # Its place is the row's key, which `Sampler` resolves.
    seed: int | None = parameter(
        None, checks.optional_seed, option=Option("[default: random]", int), keeps_bound=True
    )
    dialect: str = parameter(
        "transformers",
        checks.dialect_name,
        # Whether frequency, presence and bad words see only the tokens since the reset.
        Field("i8", lambda params, _: params.dialect == "vllm", "sees_new_only"),
        # Whether top-p takes its share of what min-p has left.
        Field("i8", lambda params, _: params.dialect == "vllm", "min_p_first"),
        Field("f8", packing.nucleus_scale, "nucleus_scale"),
        option=Option("transformers, vllm or llama.cpp."),
        keeps_bound=True,
    )

    @classmethod
    def from_openai(
        cls: type[_Params],
        request: Mapping[str, Any],
        tokenizer: Any = None,
        *,
        dialect: str = "vllm",
    ) -> _Params:
        """From the body of an OpenAI-style request, with the extra fields of vLLM and llama.cpp.

        Fields that are not about the choice of token, such as `n` and `stop`, are passed over.
        The tokenizer turns texts into ids, and gives the usual breakers and its thinking tags.

        Raises:
            ValueError, TypeError: names a field that is invalid, or that cannot be honoured.
        """
        if tokenizer is not None:
            check_tokenizer(tokenizer)
        dialect = checks.dialect_name("dialect", dialect)
        params = cls(**checked_values(read_request(request, tokenizer, dialect, MAX_ENTRIES)))
        return params if tokenizer is None else with_defaults_of(tokenizer, params)

    @classmethod
    def from_generation_config(cls: type[_Params], config: Any) -> _Params:
        """From a transformers `GenerationConfig` or its dict, with `model.generate`'s defaults.

        There penalties and bans see the prompt, so pass it as the row's history.

        Raises:
            ValueError, TypeError: names a field that is invalid, or that cannot be honoured.
        """
        return cls(**checked_values(read_config(config, MAX_ENTRIES)))

    def __post_init__(self) -> None:
        values = vars(self)
        for name, declared in DECLARATIONS.items():
            if values[name] is not declared.default:
                values[name] = declared.check(name, values[name])
        if self.xtc_probability and not checks.float32(self.temperature):
            raise ValueError("xtc_probability needs a temperature above 0, as it reweights a draw")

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


def checked_values(found: Mapping[str, Given]) -> dict[str, Any]:
    """Another engine's values, checked under its own names for them."""
    # Others take a top-p of 0 to keep the best token alone.
    is_best_only = "top_p" in found and real(*found["top_p"]) == 0
    values = {
        name: DECLARATIONS[name].check(*given)
        for name, given in found.items()
        if not (is_best_only and name == "top_p")
    }
    return {**values, "top_k": 1} if is_best_only else values


def with_defaults_of(tokenizer: Any, params: _Params) -> _Params:
    """Fills in the breakers and thinking tags of the stages that are on and have none."""
    found: dict[str, Any] = {}
    if params.dry_multiplier and params.dry_breakers == ():
        found["dry_breakers"] = stage_texts.usual_breakers(tokenizer)
    if params.thinking_budget is not None and not params.thinking_end:
        start, found["thinking_end"] = stage_texts.thinking_tags(tokenizer)
        found["thinking_start"] = params.thinking_start or start
    return replace(params, **found) if found else params


def as_dict(params: SamplingParams) -> dict[str, Any]:
    return {name: getattr(params, name) for name in DECLARATIONS}


def checked_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    return params
