"""Reads the sampling fields of a request to an OpenAI-style API, with the extra ones of vLLM
and llama.cpp.
"""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from atom_fast._adapters import stage_texts
from atom_fast._adapters.foreign import Given, refuse_unsupported
from atom_fast._base.arguments import MAX_SEED, integer, items, pairs, real

_NUMBERS = ("temperature", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# What counts only while its stage is on. Clients send these whatever is.
_SETTINGS = {
    "dry_multiplier": (
        "dry_base",
        "dry_allowed_length",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
    ),
    "xtc_probability": ("xtc_threshold",),
}
# llama.cpp's names for the stages, and the values at which their parameters are off.
_STAGES: dict[str, dict[str, tuple[int, ...]]] = {
    "penalties": dict(zip(_PENALTIES, ((1,), (0,), (0,)), strict=True)),
    "dry": {"dry_multiplier": ()},
    "top_n_sigma": {"top_n_sigma": ()},
    "temperature": {"temperature": (1,)},
    "top_k": {"top_k": (0, -1)},
    "top_p": {"top_p": (1,)},
    "min_p": {"min_p": (0,)},
    "xtc": {"xtc_probability": ()},
}
_STAGE_LETTERS = dict(zip("edstkpmx", _STAGES, strict=True))
_BUDGETS = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_LLAMA_NO_SEED = 2**32 - 1

# Fields with which some server changes the choice of token, and the values that change nothing.
# Their sub-settings, such as mirostat_tau, do nothing alone. Clients send those whatever is on.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_beam_search", "penalty_alpha", "top_a", "skew", "watermarking"), (0,)),
    "min_keep": (0, 1),
    **dict.fromkeys(("num_beams", "length_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("typical_p", "typical", "typ_p", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "epsilon_cutoff", "eta_cutoff"), (0,)),
    "nsigma": (0, -1),
    "adaptive_target": (0, -1, -0.01),
    **dict.fromkeys(("smoothing_factor", "dynatemp_range", "dynamic_temperature"), (0,)),
    **dict.fromkeys(("sampler_order", "sampler_priority", "top_h"), ()),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "vllm_xargs"), ()),
    **dict.fromkeys(("banned_strings", "banned_tokens", "custom_token_bans"), ()),
    # Other servers' names for what `SamplingParams` has. Their exact rules are theirs.
    **dict.fromkeys(("rep_pen", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "min_length"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias"), ()),
    **dict.fromkeys(("random_seed", "sampling_seed", "sampler_seed"), ()),
    "do_sample": (True,),
    # Our own names, which no API has.
    **dict.fromkeys(("forced", "mask_ranges", "allowed_tokens", "stop_tokens"), ()),
    **dict.fromkeys(("penalty_window", "ban_window", "no_repeat_ngram", "dry_window"), (0,)),
    **dict.fromkeys(("dry_breakers", "thinking_budget", "thinking_start", "thinking_end"), ()),
}
# Likewise, but these change nothing while their stage is off.
_UNSUPPORTED_SETTINGS: dict[str, dict[str, tuple[Any, ...]]] = {
    "penalties": dict.fromkeys(
        ("repetition_penalty_range", "rep_pen_range", "repetition_decay"), (0,)
    ),
    "dry": dict.fromkeys(("dry_range", "dry_last_n"), (0,)),
    "thinking": {f"reasoning_budget_{name}": () for name in ("start_tag", "end_tag", "message")},
}
# Clients such as SillyTavern send one value under every server's name for it.
_COPIES = {
    "rep_pen": ("repetition_penalty", "repeat_penalty"),
    "nsigma": ("top_n_sigma",),
    "sampler_seed": ("seed",),
    **dict.fromkeys(("repetition_penalty_range", "rep_pen_range"), ("repeat_last_n",)),
    **dict.fromkeys(("dry_range", "dry_last_n"), ("dry_penalty_last_n",)),
}

READ = (
    *_NUMBERS,
    *_PENALTIES,
    *("top_k", "min_tokens", "seed", "logit_bias", "bad_words"),
    *("stop_token_ids", "allowed_token_ids", "top_n_sigma", *_BUDGETS),
    *("repeat_penalty", "repeat_last_n", "samplers"),
    *(field for switch, settings in _SETTINGS.items() for field in (switch, *settings)),
)
# Real fields that only look like one that we read.
_LOOKALIKES = (
    *("max_tokens", "bos_token_id", "eos_token_id", "pad_token_id", "prompt_token_ids"),
    *("speed", "logit_bias_type", "dynatemp_mode", "repetition_detection", "sampler"),
    *(field for settings in _UNSUPPORTED_SETTINGS.values() for field in settings),
)
_LONGEST_NAME = 64


def read_request(request: Any, tokenizer: Any, dialect: str, most: int) -> dict[str, Given]:
    """By the name of each parameter that the request sets. No list may be longer than `most`."""
    fields = _set_fields("request", request)
    # OpenAI's client merges this into the body that it sends.
    fields |= _set_fields("extra_body", fields.get("extra_body", {}))
    found = _common_fields(fields, tokenizer, most) | _further_stages(fields, tokenizer)
    _read_penalties(fields, found)
    if dialect == "llama.cpp" and fields.get("seed") == _LLAMA_NO_SEED:
        del found["seed"]

    unsupported = {**_UNSUPPORTED, "best_of": (1, fields.get("n")), "dialect": (dialect,)}
    is_judged = any(_is_on(stage, found) for stage in ("top_p", "min_p", "xtc"))
    if is_judged and fields.get("temperature", 1) not in (0, 1):
        unsupported["temperature_last"] = (dialect == "llama.cpp",)
    for stage, settings in _UNSUPPORTED_SETTINGS.items():
        if "thinking_budget" in found if stage == "thinking" else _is_on(stage, found):
            unsupported |= settings
    for copy in _COPIES.keys() & unsupported.keys():
        unsupported[copy] += tuple(map(fields.get, _COPIES[copy]))
    refuse_unsupported("the request", fields, unsupported)
    if isinstance(listed := fields.get("samplers"), str):
        listed = map(_STAGE_LETTERS.get, listed)
    if listed is not None:
        _check_order(items("samplers", listed, most), found, dialect)
    for field, value in fields.items():
        if field not in {*READ, *unsupported, *_LOOKALIKES, "extra_body", "temperature_last"}:
            _refuse_if_misplaced(field, value)
    return {**found, "dialect": Given("dialect", dialect)}


def _common_fields(fields: dict[str, Any], tokenizer: Any, most: int) -> dict[str, Given]:
    found = {}
    for field, value in fields.items():
        if field in _NUMBERS or field in _PENALTIES:
            found[field] = Given(field, _number(field, value))
        elif field in ("top_k", "min_tokens"):
            found[field] = Given(field, _whole(value))
        elif field == "seed":
            seed = integer(field, _whole(value), -(2**63), MAX_SEED)
            found[field] = Given(field, None if seed == -1 else seed & MAX_SEED)
        elif field == "logit_bias":
            biases = [
                (_token(token), _number("a value in logit_bias", bias))
                for token, bias in pairs(field, value, most)
            ]
            found[field] = Given(field, biases)
        elif field == "bad_words":
            found[field] = Given(field, _words(items(field, value, most), tokenizer))
        elif field == "stop_token_ids":
            found["stop_tokens"] = Given(field, value)
        elif field == "allowed_token_ids":
            found["allowed_tokens"] = Given(field, value)
    return found


def _further_stages(fields: dict[str, Any], tokenizer: Any) -> dict[str, Given]:
    found: dict[str, Given] = {}
    for switch, settings in _SETTINGS.items():
        given = {field: fields[field] for field in (switch, *settings) if field in fields}
        for field in given.keys() - {"dry_sequence_breakers"}:
            real(field, _number(field, given[field]))
        if given.get(switch):
            found |= {field: Given(field, _whole(value)) for field, value in given.items()}
    if window := found.pop("dry_penalty_last_n", None):
        found["dry_window"] = window
        if not _window(*window):
            found = {name: each for name, each in found.items() if not name.startswith("dry_")}
    if texts := found.pop("dry_sequence_breakers", None):
        listed = items(texts.field, texts.value, stage_texts.MOST_BREAKERS)
        ids = stage_texts.breakers(_needed(tokenizer, texts.field), listed) if listed else None
        found["dry_breakers"] = Given(texts.field, ids or None)
    # Either engine takes -1 for off.
    if real("top_n_sigma", sigmas := _number("top_n_sigma", fields.get("top_n_sigma", 0))) > 0:
        found["top_n_sigma"] = Given("top_n_sigma", sigmas)
    for field in _BUDGETS:
        if (budget := _whole(_number(field, fields.get(field, -1)))) != -1:
            first = found.setdefault("thinking_budget", Given(field, budget))
            if first.field != field and first.value != budget:
                raise ValueError(f"the request sets both {first.field} and {field}: drop one")
    return found


def _read_penalties(fields: dict[str, Any], found: dict[str, Given]) -> None:
    """llama.cpp's name for the repetition penalty, and its window for all three."""
    if (penalty := _number("repeat_penalty", fields.get("repeat_penalty", 1))) != 1:
        if fields.get("repetition_penalty", 1) not in (1, penalty):
            raise ValueError(
                "the request sets both repeat_penalty and repetition_penalty: drop one"
            )
        found["repetition_penalty"] = Given("repeat_penalty", penalty)
    if "repeat_last_n" in fields and _is_on("penalties", found):
        if window := _window("repeat_last_n", fields["repeat_last_n"]):
            found["penalty_window"] = Given("repeat_last_n", window)
        else:
            for name in _PENALTIES:
                found.pop(name, None)


def _window(field: str, value: Any) -> int:
    """0 switches its stage off."""
    if (window := integer(field, _whole(_number(field, value)), -(2**63))) < 0:
        raise ValueError(
            f"the request sets {field}={window}, which newer llama.cpp reads as off and older as "
            "the whole text: give 0 for the first, or leave it out for the second"
        )
    return window


def _is_on(stage: str, found: dict[str, Given]) -> bool:
    values = {name: found[name].value for name in _STAGES[stage].keys() & found.keys()}
    return any(values[name] not in _STAGES[stage][name] for name in values)


def _check_order(listed: Iterable[Any], found: dict[str, Given], dialect: str) -> None:
    """Only the stages that are on must stand in the dialect's order."""
    order = list(_STAGES)
    if dialect != "transformers":
        moved, place = ("min_p", 4) if dialect == "vllm" else ("temperature", len(order))
        order.insert(place, order.pop(order.index(moved)))
    order = [stage for stage in order if _is_on(stage, found)]
    if (asked := [stage for stage in listed if stage in order]) != order:
        raise ValueError(
            f"the request's samplers has {asked} of the stages that it switches on, but the "
            f"dialect {dialect!r} runs {order}"
        )


def _refuse_if_misplaced(field: Any, value: Any) -> None:
    """An API gains fields, so unknown ones pass, unless they seem meant for the sampler."""
    if meant := _meant_by(field):
        raise ValueError(f"the request sets {field!r}, which is no field: did you mean {meant!r}?")
    holds_users_keys = field == "metadata" or str(field).endswith("_kwargs")
    if isinstance(value, Mapping) and not holds_users_keys:
        for inner in _set_fields(field, value):
            if meant := inner if inner in _UNSUPPORTED else _meant_by(inner):
                raise ValueError(
                    f"the request sets {inner!r} inside {reprlib.repr(field)}, where it has no "
                    f"effect: set {meant!r} in the request itself"
                )


def _meant_by(name: Any) -> str | None:
    if not isinstance(name, str) or len(name) > _LONGEST_NAME or name in _LOOKALIKES:
        return None
    known = {_letters(field): field for field in (*READ, *_LOOKALIKES)} | {"temp": "temperature"}
    letters = _letters(name)
    swapped = [each for each in known if sorted(each) == sorted(letters)]
    close = swapped or difflib.get_close_matches(letters, known, 1, 0.8)
    return next((known[each] for each in close if known[each] in READ), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _set_fields(name: str, fields: Any) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(fields).__name__}")
    return {field: value for field, value in fields.items() if value is not None}


def _number(name: str, value: Any) -> Any:
    """Python would take JSON's false for 0, where llama.cpp's clients mean a ban by it."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not bool")
    return value


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so some clients write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token(key: Any) -> Any:
    if not isinstance(key, str):
        return key
    if not re.fullmatch(r"-?[0-9]{1,20}", key):
        raise ValueError(f"a key of logit_bias must be a token id, not {reprlib.repr(key)}")
    return int(key)


def _words(words: Iterable[Any], tokenizer: Any) -> list[Any]:
    found: list[Any] = []
    for word in words:
        is_text = isinstance(word, str)
        found += stage_texts.spellings(_needed(tokenizer, "bad_words"), word) if is_text else [word]
    return found


def _needed(tokenizer: Any, field: str) -> Any:
    if tokenizer is None:
        raise ValueError(f"{field} holds text, which needs a tokenizer: pass one to from_openai")
    return tokenizer
