"""What the package needs to know of a Hugging Face model."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import torch

# transformers has had several names for the argument that takes a cache.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")


def context_length(model: Any) -> int | None:
    """The most tokens that the model can read at once, if it has a limit."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    lengths = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def forward_arguments(model: Any) -> set[str]:
    """By name. Wrappers such as torch.compile's and PEFT's hide those of the model within."""
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return set(inspect.signature(type(model).forward).parameters)


def in_beam_search() -> bool:
    """A processor's arguments cannot tell beams from samples of one prompt, but its caller can."""
    return any(
        frame.f_code.co_name == "_beam_search"
        and frame.f_globals.get("__name__", "").partition(".")[0] == "transformers"
        for frame, _ in traceback.walk_stack(None)
    )


def logit_scale(model: Any) -> float:
    """What the model multiplies its head's output by."""
    config = model.config.get_text_config()
    if config.model_type.startswith("granite"):
        return 1 / float(getattr(config, "logits_scaling", 1))
    return float(getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1))


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No gradients, and no dropout, which would be random and move the caller's generator."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
