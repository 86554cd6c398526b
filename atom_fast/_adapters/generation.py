"""What the package needs to know of transformers' own `generate`."""

import copy
from typing import Any

# Fields of a generation_config that change the tokens or their end, with the values that do not.
# Those that `SamplingParams` always replaces (do_sample, temperature, top-k, top-p, min-p) are not
# here, since a caller has chosen them.
_IDLE_VALUES: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "top_h")),
    **dict.fromkeys(("stop_strings", "max_time", "exponential_decay_length_penalty")),
    **dict.fromkeys(("constraints", "dola_layers", "watermarking_config")),
}


def rules_of(model: Any) -> dict[str, Any]:
    """The fields of the model's generation_config that `model.generate` would act on."""
    config = getattr(model, "generation_config", None)
    values = {name: getattr(config, name, None) for name in _IDLE_VALUES}
    return {
        name: value
        for name, value in values.items()
        if value not in (None, [], (), {}, _IDLE_VALUES[name])
    }


def rule_alone(model: Any, name: str) -> dict[str, Any]:
    """A generation config with this one of the model's rules, and what its meaning depends on."""
    names = (name, "eos_token_id", "max_new_tokens")
    return {each: getattr(model.generation_config, each, None) for each in names}


def config_up_to(model: Any, max_new_tokens: int) -> Any:
    """A copy of the model's generation_config, if it has one, with this length."""
    if (config := copy.copy(getattr(model, "generation_config", None))) is not None:
        config.max_new_tokens = max_new_tokens
    return config
