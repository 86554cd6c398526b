"""Reads the fields of a transformers `GenerationConfig` that change its choice of token."""

import math
from collections.abc import Mapping
from typing import Any

from atom_fast._adapters.foreign import Given, refuse_unsupported
from atom_fast._base.arguments import integer, items, optional_flag, pairs, real

_DEFAULT_TOP_K = 50  # `generate` fills it in. Its other defaults change nothing.

# With the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "remove_invalid_values"), (0,)),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "watermarking_config"), ()),
    **dict.fromkeys(("begin_suppress_tokens", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_decoder_ids", "assistant_ensemble_weight"), ()),
    "token_healing": (False,),
}
_UNSUPPORTED_FILTERS = {"top_h": (), "typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,)}


def read_config(config: Any, most: int) -> dict[str, Given]:
    """By the name of each parameter that the config sets. No list may be longer than `most`."""
    if not isinstance(config, Mapping) and not hasattr(config, "get_generation_mode"):
        raise TypeError(f"config must be a GenerationConfig or a dict, not {type(config).__name__}")
    values = config if isinstance(config, Mapping) else vars(config)
    fields = {name: value for name, value in values.items() if value is not None}
    fields.setdefault("top_k", _DEFAULT_TOP_K)
    samples = optional_flag("do_sample", fields.get("do_sample"), False)
    ends = [] if is_no_eos(fields.get("eos_token_id")) else _ids("eos_token_id", fields, most)
    suppressed = _ids("suppress_tokens", fields, most)
    last = _ids("forced_eos_token_id", fields, most)

    unsupported = dict(_UNSUPPORTED)
    if samples:
        unsupported |= _UNSUPPORTED_FILTERS
    elif integer("top_k", fields["top_k"], -1) > 1:
        unsupported["penalty_alpha"] = (0,)  # Contrastive search.
    # Without a count of new tokens, these two depend on the prompt's length, which is at least 1.
    if "min_new_tokens" not in fields:
        unsupported["min_length"] = (0, 1)
    if "max_new_tokens" not in fields or len(last) > 1 or set(last) & set(suppressed):
        unsupported["forced_eos_token_id"] = ()
    refuse_unsupported("the generation config", fields, unsupported)

    names = {
        "repetition_penalty": "repetition_penalty",
        "no_repeat_ngram_size": "no_repeat_ngram",
        "min_new_tokens": "min_tokens",
        **{name: name for name in ("temperature", "top_k", "top_p", "min_p") if samples},
    }
    found = {ours: Given(name, fields[name]) for name, ours in names.items() if name in fields}
    if not samples:
        found["temperature"] = Given("do_sample", 0)
    if last:
        step = integer("max_new_tokens", fields["max_new_tokens"], 1) - 1
        found["forced"] = Given("forced_eos_token_id", {step: last[0]})
    return {
        **found,
        **_biases_and_words(fields, ends, most),
        "stop_tokens": Given("eos_token_id", ends),
        "mask_ranges": Given("suppress_tokens", [(token, token) for token in suppressed]),
    }


def is_no_eos(value: Any) -> bool:
    """Continuous batching writes -1 into a config that has no EOS."""
    return isinstance(value, int) and value == -1


def _ids(name: str, fields: Mapping[str, Any], most: int) -> list[int]:
    """One id or a list of them."""
    value = fields.get(name, ())
    is_one = isinstance(value, int) or getattr(value, "ndim", None) == 0
    listed = [value] if is_one else items(name, value, most, ordered=False)
    return [integer(f"a token id in {name}", token, 0) for token in listed]


def _biases_and_words(fields: Mapping[str, Any], ends: list[int], most: int) -> dict[str, Given]:
    # As in transformers, a sequence's last bias counts, and an EOS is no bad word.
    biases = {
        _word("sequence_bias", word, most): real("sequence_bias", bias, minus_infinity=True)
        for word, bias in pairs("sequence_bias", fields.get("sequence_bias", ()), most)
    }
    listed = items("bad_words_ids", fields.get("bad_words_ids", ()), most)
    words = [_word("bad_words_ids", word, most) for word in listed]
    words = [word for word in words if len(word) != 1 or word[0] not in ends]

    longer = {word: bias for word, bias in biases.items() if len(word) != 1 and bias != 0}
    if set(longer.values()) - {-math.inf}:
        raise ValueError("sequence_bias can bias a single token, but only ban a longer sequence")
    singles = {word[0]: bias for word, bias in biases.items() if len(word) == 1}
    return {
        "logit_bias": Given("sequence_bias", singles),
        "bad_words": Given("bad_words_ids" + " or sequence_bias" * bool(longer), [*words, *longer]),
    }


def _word(name: str, word: Any, most: int) -> tuple[int, ...]:
    listed = items(f"each sequence in {name}", word, most)
    return tuple(integer(f"a token id in {name}", token, 0) for token in listed)
