"""A call of `model.generate` that hands its work to `custom_generate`, in the loop's terms."""

import copy
import types
from typing import Any

import torch

from atom_fast._adapters.generate_call import GenerateCall
from atom_fast._adapters.models import is_causal, text_config, why_passes_differ
from atom_fast._base.extras import import_extra

_FOLLOWED = {"input_ids", "attention_mask", "tokenizer", "logits_to_keep"}
_UNSUPPORTED_ARGUMENTS = ("logits_processor", "prefix_allowed_tokens_fn", "synced_gpus")
_UNSUPPORTED_FIELDS = (
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
    *("assistant_early_exit", "use_mtp", "speculation_type"),
)
_ALIASES = {"cache": "cache (past_key_values)"}  # `generate` has renamed it by now.
# The other kinds hold the same keys and values as the loop's own cache, in the same place.
_OTHER_CACHES = ("quantized", "offloaded")


class CustomCall:
    """`input_ids` has each prompt once per returned sequence."""

    def __init__(self, call: GenerateCall, model: Any, input_ids: torch.Tensor) -> None:
        if not is_causal(model):
            raise TypeError(
                f"custom_generate needs a causal model, not {type(model).__name__}: leave it out, "
                "and pass a SamplerLogitsProcessor, after any grammar.logits_processor(), as "
                "logits_processor. They work with encoder-decoder models"
            )
        # Early releases keep a static cache on the model, and later fail on an unused one.
        if not getattr(vars(model).get("_cache"), "is_initialized", True):
            del model._cache
        _refuse_unsupported(call, model)
        if call.argument("synced_gpus") is None and _is_sharded(model):
            raise ValueError(
                "atom_fast.custom_generate does not support synced_gpus, which transformers turns "
                "on under FSDP and ZeRO-3: leave out custom_generate, and pass a "
                "SamplerLogitsProcessor as logits_processor"
            )
        config = self._config = call.config
        self.tokenizer = call.keywords()["tokenizer"]
        self._width: int = input_ids.shape[1]
        self.copies: int = config.num_return_sequences or 1
        self.prompts = _unpadded(input_ids, call.prompt_mask())[:: self.copies]
        self.max_new_tokens: int = config.max_length - self._width
        self.ends = call.end_tokens()
        assistant = call.argument("assistant_model")
        self.draft = "lookup" if config.prompt_lookup_num_tokens else assistant

    def pad(self, further_ends: list[int]) -> int | None:
        """Without an EOS, transformers pads nothing, and a stopped row goes on with the others."""
        if not (ends := [*self.ends, *further_ends]):
            return None
        return ends[0] if (own := self._config._pad_token_tensor) is None else int(own)

    def tokenizer_for(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs the model's tokenizer: pass it as tokenizer=")
        return self.tokenizer

    def replaced_rules(self) -> Any:
        """Stands for a model whose generation_config has the rules that `params` replaces."""
        if (self._config.num_beams or 1) > 1:
            raise ValueError("atom_fast.custom_generate does not support num_beams")
        config = copy.copy(self._config)
        vars(config).update(self.sampling_fields(), min_length=None, max_time=None)
        return types.SimpleNamespace(generation_config=config)

    def without_eos(self, criteria: Any) -> Any:
        kind = _generation().EosTokenCriteria
        return type(criteria)(each for each in criteria if not isinstance(each, kind))

    def sampling_fields(self) -> dict[str, Any]:
        """The generation config, with its lengths counted from the end of the prompt."""
        least = max((self._config.min_length or 0) - self._width, 0)
        lengths = {"min_new_tokens": least, "max_new_tokens": self.max_new_tokens}
        return {**vars(self._config), **lengths}

    def with_stop_strings(self, criteria: Any, strings: Any) -> Any:
        """transformers' own test, which unlike the loop's sees the prompt and special tokens."""
        if strings is None:
            return criteria
        stop = _generation().StopStringCriteria(self.tokenizer_for("stop_strings"), strings)
        return type(criteria)([*criteria, stop])

    def result(self, sequences: torch.Tensor) -> Any:
        if not self._config.return_dict_in_generate:
            return sequences
        return _generation().GenerateDecoderOnlyOutput(sequences=sequences)


def _generation() -> Any:
    return import_extra("transformers.generation", "transformers", "custom_generate")


def _is_sharded(model: Any) -> bool:
    """Then each forward pass waits for the other ranks, which may have finished."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    known = import_extra("transformers.integrations", "transformers", "custom_generate")
    is_split = known.is_deepspeed_zero3_enabled() or known.is_fsdp_managed_module(model)
    return bool(is_split) and torch.distributed.get_world_size() > 1


def _refuse_unsupported(call: GenerateCall, model: Any) -> None:
    """`SamplingParams.from_generation_config` refuses the fields that choose tokens."""
    config = call.config
    given = {name: x for name, x in call.keywords().items() if not hasattr(config, name)}
    given |= {name: call.argument(name) for name in _UNSUPPORTED_ARGUMENTS}
    given[model.main_input_name] = given.get(model.main_input_name, call.argument("inputs"))
    # Beside images, type 0 is plain text. In PaliGemma it is a prefix that looks ahead.
    if text_config(model) is not model.config and not why_passes_differ(model):
        for name in ("token_type_ids", "mm_token_type_ids"):
            if given.get(name) is not None and not given[name].any():
                del given[name]
    names = [name for name in given.keys() - _FOLLOWED if _is_given(given[name])]
    names += [name for name in _UNSUPPORTED_FIELDS if getattr(config, name, None)]
    if (config.cache_implementation or "").startswith(_OTHER_CACHES):
        names.append(f"cache_implementation={config.cache_implementation!r}")
    if names:
        listed = ", ".join(sorted({_ALIASES.get(name, name) for name in names}))
        raise ValueError(f"atom_fast.custom_generate does not support {listed}")


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, list | tuple | dict | bool) else value is not None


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
