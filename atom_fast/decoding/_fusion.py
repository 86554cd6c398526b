"""`fuse_head`: a driver that gives hidden states, and the head that turns them into logits."""

import contextlib
import weakref
from typing import Any, NamedTuple

import torch

from atom_fast._adapters.causal_driver import CausalDriver
from atom_fast._adapters.drivers import Driver
from atom_fast._adapters.fingerprints import has_foreign_hooks
from atom_fast._adapters.heads import Headless
from atom_fast.invariance import is_invariant
from atom_fast.sampling import OutputHead, SamplingParams

_PASSES_TO_BUILD = 16  # A head's trials and its table, in passes on one token.

# A head holds its model's weight, but not the model.
_HEADS: "weakref.WeakKeyDictionary[Any, tuple[object, OutputHead]]" = weakref.WeakKeyDictionary()


class Fused(NamedTuple):
    driver: Driver
    head: OutputHead


def fused(model: Any) -> Fused | None:
    """Raises `ValueError`, with the model's class and the cause, if its head cannot be fused.

    None for an invariant model that scales its logits, which may round otherwise than the head.
    """
    headless = Headless(model)
    head = _head_of(model, headless.fingerprint())
    if is_invariant(model) and head._scale != 1:
        return None
    return Fused(CausalDriver(model, headless), head)


def fused_if_it_pays(model: Any, params: list[SamplingParams], most_tokens: int) -> Fused | None:
    """Only for an invariant model, where it changes no token."""
    if not (is_invariant(model) and all(map(_has_few_contenders, params))):
        return None
    if has_foreign_hooks(model):  # They would see the head's trials.
        return None
    with contextlib.suppress(ValueError):
        share = Headless(model).layer.weight.numel() / count_weights(model)
        if model in _HEADS or share * most_tokens >= _PASSES_TO_BUILD:
            return fused(model)
    return None


def count_weights(model: Any) -> int:
    return sum(map(torch.Tensor.numel, model.parameters()))


def _has_few_contenders(params: SamplingParams) -> bool:
    return params.temperature == 0 or params.top_k > 0 or params.min_p > 0


def _head_of(model: Any, fingerprint: object) -> OutputHead:
    if (kept := _HEADS.get(model)) and kept[0] == fingerprint:
        return kept[1]
    head = OutputHead.from_model(model)
    _HEADS[model] = fingerprint, head
    return head
