"""One span of a byte stream, with its features."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch.utils import dlpack

from atom_fast import _native
from atom_fast._base.pickles import PickledByName
from atom_fast._base.workers import SentAsCopy

# For a capsule, the public function only calls the private one, at the cost of a Python frame.
from_dlpack: Callable[[Any], torch.Tensor] = getattr(torch._C, "_from_dlpack", dlpack.from_dlpack)

# By boundary code. Code 0 stands for any label that a caller makes up.
LABELS = (
    "",
    "whitespace",
    "punctuation",
    "newline",
    "class_transition",
    "max_span",
    "eos",
    "generated",
)


@dataclass(frozen=True, eq=False)
class AtomPacket(PickledByName, SentAsCopy):
    """A span of bytes, its place in the stream, and `features`, a float32 tensor of 320.

    Making a tensor costs more than all the rest of a packet, so it is made when first read.
    """

    __slots__ = (
        "__weakref__",
        "_features",
        "boundary",
        "duration",
        "end",
        "level",
        "payload",
        "phase",
        "start",
    )

    payload: bytes
    start: int
    end: int
    boundary: str
    level: int
    phase: float
    duration: float
    features: torch.Tensor

    @property
    def length(self) -> int:
        return len(self.payload)

    @property
    def text(self) -> str:
        """The payload as UTF-8, with U+FFFD for bytes that are not."""
        return self.payload.decode(errors="replace")

    def to(self, device: torch.device | str | int) -> "AtomPacket":
        """The same packet with its features on `device`."""
        return replace(self, features=self.features.to(device))

    def _plain_fields(self) -> tuple[object, ...]:
        return tuple(
            getattr(self, field.name) for field in fields(self) if field.name != "features"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AtomPacket):
            return NotImplemented
        return self._plain_fields() == other._plain_fields() and torch.equal(
            self.features, other.features.to(self.features.device)
        )

    def __hash__(self) -> int:
        return hash(self._plain_fields())

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


def _trainable_tensor(capsule: Any) -> torch.Tensor:
    """Where a packet happens to be read first must not decide whether it can be trained on."""
    with torch.inference_mode(False):
        return from_dlpack(capsule)


# The slot holds the extension's recipe for the features, as bytes, until they are first read.
_set_features = vars(AtomPacket)["_features"].__set__
_get_features = _native.features_getter(
    AtomPacket, torch.is_inference_mode_enabled, from_dlpack, _trainable_tensor
)

# Attached afterwards, or the dataclass would take the property for the field's default.
AtomPacket.features = property(_get_features, _set_features)  # type: ignore[assignment]

MAKER = _native.PacketMaker(AtomPacket, LABELS)
