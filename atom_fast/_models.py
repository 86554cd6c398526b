"""What decoding and scoring both need to know of a Hugging Face model."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from atom_fast.atoms import AtomTokenizer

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


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    if isinstance(tokenizer, AtomTokenizer):  # Its `encode` would close the text.
        return tokenizer.encode_open(prompt)[0]
    return list(tokenizer.encode(prompt, verbose=False))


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
