"""Reads the sampling fields of a request to an OpenAI-style API, with vLLM's extra ones."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from atom_fast._adapters.foreign import Given, refuse_unsupported
from atom_fast._base.arguments import MAX_SEED, integer, items, pairs

_NUMBERS = ("temperature", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")

# Fields with which some server changes the choice of token, and the values that change nothing.
# Their sub-settings, such as mirostat_tau, do nothing alone. Clients send those whatever is on.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_beam_search", "penalty_alpha", "top_a", "min_keep"), (0,)),
    **dict.fromkeys(("num_beams", "length_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("top_n_sigma", "nsigma", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("xtc_probability", "dry_multiplier", "smoothing_factor"), (0,)),
    **dict.fromkeys(("dynatemp_range", "dynamic_temperature", "temperature_last"), (0,)),
    **dict.fromkeys(("samplers", "sampler_order", "sampler_priority", "top_h"), ()),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "vllm_xargs"), ()),
    **dict.fromkeys(("banned_strings", "banned_tokens", "custom_token_bans"), ()),
    # Other servers' names for what `SamplingParams` has. Their exact rules are theirs.
    **dict.fromkeys(("repeat_penalty", "rep_pen", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "min_length"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias"), ()),
    **dict.fromkeys(("random_seed", "sampling_seed"), ()),
    "do_sample": (True,),
    # Our own names, which no API has.
    **dict.fromkeys(("forced", "mask_ranges", "allowed_tokens", "stop_tokens"), ()),
    **dict.fromkeys(("penalty_window", "ban_window", "no_repeat_ngram"), (0,)),
    "dialect": ("vllm",),
}
_PENALTY_WINDOWS = {"repeat_last_n": (-1,), "repetition_penalty_range": (0,), "rep_pen_range": (0,)}

_READ = (
    *_NUMBERS,
    *_PENALTIES,
    *("top_k", "min_tokens", "seed", "logit_bias", "bad_words"),
    *("stop_token_ids", "allowed_token_ids"),
)
# Real fields that only look like one that we read.
_LOOKALIKES = (
    *("max_tokens", "bos_token_id", "eos_token_id", "pad_token_id", "prompt_token_ids"),
    *("speed", "logit_bias_type", "dynatemp_mode", "repetition_detection"),
)
_LONGEST_NAME = 64


def read_request(request: Any, most: int) -> dict[str, Given]:
    """By the name of each parameter that the request sets. No list may be longer than `most`."""
    fields = _set_fields("request", request)
    # OpenAI's client merges this into the body that it sends.
    fields |= _set_fields("extra_body", fields.get("extra_body", {}))
    unsupported = {**_UNSUPPORTED, "best_of": (1, fields.get("n"))}
    if any(fields.get(name, off) != off for name, off in zip(_PENALTIES, (1, 0, 0), strict=True)):
        unsupported |= _PENALTY_WINDOWS
    refuse_unsupported("the request", fields, unsupported)

    for field, value in fields.items():
        if field not in {*_READ, *unsupported, *_PENALTY_WINDOWS, *_LOOKALIKES, "extra_body"}:
            _refuse_if_misplaced(field, value)

    found = {"dialect": Given("dialect", "vllm")}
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
            found[field] = Given(field, _words(items(field, value, most)))
        elif field == "stop_token_ids":
            found["stop_tokens"] = Given(field, value)
        elif field == "allowed_token_ids":
            found["allowed_tokens"] = Given(field, value)
    return found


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
    known = {_letters(field): field for field in (*_READ, *_LOOKALIKES)} | {"temp": "temperature"}
    letters = _letters(name)
    swapped = [each for each in known if sorted(each) == sorted(letters)]
    close = swapped or difflib.get_close_matches(letters, known, 1, 0.8)
    return next((known[each] for each in close if known[each] in _READ), None)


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


def _words(words: Iterable[Any]) -> Iterable[Any]:
    if any(isinstance(word, str) for word in words):
        raise ValueError("bad_words holds text, which needs a tokenizer: give lists of token ids")
    return words
