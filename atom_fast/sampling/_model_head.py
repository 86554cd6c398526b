"""Builds the `OutputHead` of a Hugging Face model."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from atom_fast._adapters import heads


class _Head(Protocol):
    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


Head = TypeVar("Head", bound=_Head)


def checked_head(model: Any, build: Callable[..., Head]) -> Head:
    """`build` takes the weight, the bias, the scale, the soft cap and some hidden states."""
    head = build(*heads.described(model))
    heads.check_reproduces(model, head.logits)
    return head
