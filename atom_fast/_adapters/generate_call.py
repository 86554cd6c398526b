"""Reads the call of transformers' `generate` that handed its work to a `custom_generate`."""

import inspect
import traceback
from typing import Any

import torch

from atom_fast._adapters.models import CACHE_NAMES, is_causal
from atom_fast._base.extras import import_extra

# `generate` makes these for the model by itself. The loop makes its own.
_PREPARED = {*CACHE_NAMES, "position_ids", "logits_to_keep"}
_FOLLOWED = {"attention_mask", "use_cache", "tokenizer", "streamer", "assistant_model"}
_UNSUPPORTED_OPTIONS = ("logits_processor", "prefix_allowed_tokens_fn", "synced_gpus")
_UNSUPPORTED_ARGUMENTS = (
    *_UNSUPPORTED_OPTIONS,
    *CACHE_NAMES,
    "position_ids",
    "assistant_tokenizer",
)
_UNSUPPORTED_FIELDS = (
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
    *("assistant_early_exit", "use_mtp", "speculation_type"),
)
_ALIASES = {"cache": "cache (past_key_values)"}  # `generate` has renamed it by now.
_PLAIN_CACHES = (None, "dynamic", "static")


def callers_arguments() -> dict[str, Any]:
    """What `model.generate` was given.

    It withholds the streamer, the assistant and the tokenizer from a custom function, and mixes
    the caller's processors with its own. Only its frame still tells them.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__")
        if (module, frame.f_code.co_name) == ("transformers.generation.utils", "generate"):
            # It has removed the tokenizers from its keywords, but its decorator has a copy.
            keywords = frame.f_back.f_locals.get("kwargs", {}) if frame.f_back else {}
            names = ("streamer", "assistant_model", *_UNSUPPORTED_OPTIONS)
            return {**keywords, **{name: frame.f_locals.get(name) for name in names}}
    raise TypeError("do not call custom_generate: pass it as model.generate(custom_generate=...)")


class GenerateCall:
    """A call in the loop's terms. `input_ids` has each prompt once per returned sequence."""

    def __init__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        config: Any,
        arguments: dict[str, Any],
        model_kwargs: dict[str, Any],
    ) -> None:
        if not is_causal(model):
            raise TypeError(f"custom_generate needs a causal model, not {type(model).__name__}")
        _refuse_unsupported(config, arguments, model_kwargs)
        self._config, self._tokenizer = config, arguments.get("tokenizer")
        self._width: int = input_ids.shape[1]
        self.n: int = config.num_return_sequences
        self.prompts = _unpadded(input_ids, model_kwargs.get("attention_mask"))[:: self.n]
        self.max_new_tokens: int = config.max_length - self._width
        ends = config._eos_token_tensor
        self.ends: set[int] = set() if ends is None else set(ends.tolist())
        # Without an EOS, transformers pads nothing, and a stopped row goes on with the others.
        self.pad = int(config._pad_token_tensor) if self.ends else None
        self.draft = "lookup" if config.prompt_lookup_num_tokens else arguments["assistant_model"]

    def sampling_fields(self) -> dict[str, Any]:
        """The generation config, with its lengths counted from the end of the prompt."""
        least = max((self._config.min_length or 0) - self._width, 0)
        lengths = {"min_new_tokens": least, "max_new_tokens": self.max_new_tokens}
        return {**vars(self._config), **lengths}

    def with_stop_strings(self, criteria: Any, strings: Any) -> Any:
        """transformers' own test, which unlike the loop's sees the prompt and special tokens."""
        if strings is None:
            return criteria
        if self._tokenizer is None:
            raise ValueError("stop_strings needs the model's tokenizer: pass it as tokenizer=")
        stop = _generation().StopStringCriteria(self._tokenizer, strings)
        return type(criteria)([*criteria, stop])

    def result(self, sequences: torch.Tensor) -> Any:
        if not self._config.return_dict_in_generate:
            return sequences
        return _generation().GenerateDecoderOnlyOutput(sequences=sequences)


def _generation() -> Any:
    return import_extra("transformers.generation", "transformers", "custom_generate")


def _refuse_unsupported(
    config: Any, arguments: dict[str, Any], model_kwargs: dict[str, Any]
) -> None:
    """`SamplingParams.from_generation_config` refuses the fields that choose tokens."""
    names = [name for name in _UNSUPPORTED_ARGUMENTS if _is_given(arguments.get(name))]
    names += [name for name in _UNSUPPORTED_FIELDS if getattr(config, name, None)]
    inputs = model_kwargs.keys() - _PREPARED - _FOLLOWED
    names += [name for name in inputs if _is_given(model_kwargs[name])]
    if config.cache_implementation not in _PLAIN_CACHES:
        names.append(f"cache_implementation={config.cache_implementation!r}")
    if names:
        listed = ", ".join(sorted({_ALIASES.get(name, name) for name in names}))
        raise ValueError(f"atom_fast.custom_generate does not support {listed}")


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, list | tuple | bool) else value is not None


def _unpadded(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    if mask is None:
        return input_ids.tolist()
    if mask.shape != input_ids.shape:
        raise ValueError("attention_mask must have the shape of input_ids")
    if not mask[:, -1].all():
        raise ValueError(
            "attention_mask hides the end of a prompt: set the tokenizer's padding_side to 'left'"
        )
    return [ids[seen].tolist() for ids, seen in zip(input_ids, mask.bool(), strict=True)]
