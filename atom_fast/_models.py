"""What decoding and scoring both need to know of a Hugging Face model."""

import inspect
from typing import Any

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
