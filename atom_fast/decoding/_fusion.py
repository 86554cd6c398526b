"""`fuse_head`: a driver that gives hidden states, and the head that turns them into logits."""

import weakref
from typing import Any, NamedTuple

from atom_fast._adapters.causal_driver import CausalDriver
from atom_fast._adapters.drivers import Driver
from atom_fast._adapters.heads import Headless
from atom_fast.sampling import OutputHead

# A head holds its model's weight, but not the model.
_HEADS: "weakref.WeakKeyDictionary[Any, tuple[object, OutputHead]]" = weakref.WeakKeyDictionary()


class Fused(NamedTuple):
    driver: Driver
    head: OutputHead


def fused(model: Any) -> Fused:
    """Raises `ValueError`, with the model's class and the cause, if its head cannot be fused."""
    headless = Headless(model)
    return Fused(CausalDriver(model, headless), _head_of(model, headless.fingerprint()))


def _head_of(model: Any, fingerprint: object) -> OutputHead:
    if (kept := _HEADS.get(model)) and kept[0] == fingerprint:
        return kept[1]
    head = OutputHead.from_model(model)
    _HEADS[model] = fingerprint, head
    return head
