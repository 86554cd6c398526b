"""Fractus's tokenizer, on the C++ id stream. Only features and `atomizer` load torch."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Final, Generic, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._base.pickles import PickledByName
from atom_fast.atoms import _inputs
from atom_fast.atoms._inputs import ByteValues, byte_view
from atom_fast.atoms._payload import payload_of

if TYPE_CHECKING:
    import torch

    from atom_fast.atoms._atomizer import Atomizer

_T = TypeVar("_T")

# Under the names that Fractus's code imports.
VOCAB_SIZE: Final = 266
PAD: Final = 256
BOS: Final = 257
EOS: Final = 258
BOUNDARY_BASE: Final = 258  # A marker is this plus a boundary code, and those start at 1.

_FIRST_MARKER = BOUNDARY_BASE + 1
_FLUSH_MARKER = 264


class _Setting(Generic[_T]):
    """A checked attribute. Once the tokenizer has an atomizer, the value is the atomizer's."""

    def __init__(self, check: Callable[[Any], _T]) -> None:
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tokenizer: object, owner: type | None = None) -> _T:
        if tokenizer is None:
            return self  # type: ignore[return-value]
        own = vars(tokenizer)
        value: _T = getattr(own["atomizer"], self._name) if "atomizer" in own else own[self._name]
        return value

    def __set__(self, tokenizer: object, value: _T) -> None:
        own = vars(tokenizer)
        own[self._name] = self._check(value)
        if "atomizer" in own:
            setattr(own["atomizer"], self._name, own[self._name])


class AtomTokenizer(PickledByName):
    """Turns text into the id stream: BOS, each packet's bytes and then its marker, EOS.

    Ids 0-255 are bytes, and a marker is 258 plus the packet's boundary code. Every call starts a
    fresh stream, so threads may share an instance.
    """

    VERSION: ClassVar[str] = "atom-fractus-v1"
    vocab_size: int = VOCAB_SIZE
    pad_id: int = PAD
    bos_id: int = BOS
    eos_id: int = EOS

    max_span_bytes = _Setting(_inputs.max_span)
    pack_mode = _Setting(_inputs.pack_mode)
    phase_period = _Setting(_inputs.phase_period)

    def __init__(
        self, max_span_bytes: int = 32, pack_mode: str = "linguistic", phase_period: float = 256.0
    ) -> None:
        self.max_span_bytes = max_span_bytes
        self.pack_mode = pack_mode
        self.phase_period = phase_period

    @cached_property
    def atomizer(self) -> "Atomizer":
        """Shares this tokenizer's settings, both ways. No call here reads or moves its stream."""
        return self._fresh_atomizer()

    def encode(self, text: str, add_specials: bool = True) -> list[int]:
        """The ids of `text` in UTF-8. The specials are BOS and EOS."""
        return self.encode_bytes(_utf8(text), add_specials)

    def encode_bytes(self, raw: ByteValues, add_specials: bool = True) -> list[int]:
        """The ids of any bytes, valid UTF-8 or not."""
        ids: list[int] = _ids(byte_view(raw, "raw"), self, add_specials).tolist()
        return ids

    def encode_array(self, data: str | ByteValues, add_specials: bool = True) -> NDArray[np.int16]:
        """The ids of a str or of bytes as an int16 array, which is much faster than a list."""
        return _ids(data if isinstance(data, str) else byte_view(data, "data"), self, add_specials)

    def encode_with_features(
        self, text: str, add_specials: bool = True
    ) -> tuple[list[int], "torch.Tensor"]:
        """The ids, and float32 [len(ids), 320]: zeros, but for a packet's row at its marker."""
        raw, atomizer = _utf8(text), self._fresh_atomizer()
        return _with_features(_ids(raw, atomizer, add_specials), atomizer.atomize(raw).features)

    def encode_open(self, text: str) -> tuple[list[int], "torch.Tensor"]:
        """As `encode_with_features`, for a prompt: the last span is left open, with no EOS."""
        raw, atomizer = _utf8(text), self._fresh_atomizer()
        ids = _ids(raw, atomizer, True)
        ids = ids[:-2] if ids[-2] == _FLUSH_MARKER else ids[:-1]
        return _with_features(ids, atomizer.atomize(raw, flush=False).features)

    def payload_bytes(self, ids: Iterable[SupportsIndex]) -> bytes:
        """The ids in 0-255 as bytes. `ids` is an iterable of ints, or a 1-D array or tensor."""
        return payload_of(ids)

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """`payload_bytes` as UTF-8, with U+FFFD for bytes that are not."""
        return self.payload_bytes(ids).decode(errors="replace")

    def _fresh_atomizer(self) -> "Atomizer":
        from atom_fast.atoms._atomizer import Atomizer

        return Atomizer(self.max_span_bytes, self.phase_period, self.pack_mode)

    def __getstate__(self) -> dict[str, Any]:
        # Without the atomizer a pickle needs no torch, and its bytes do not change with use.
        state = {
            **vars(self),
            "max_span_bytes": self.max_span_bytes,
            "pack_mode": self.pack_mode,
            "phase_period": self.phase_period,
        }
        state.pop("atomizer", None)
        return state

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(max_span_bytes={self.max_span_bytes}, "
            f"pack_mode={self.pack_mode!r}, phase_period={self.phase_period})"
        )


def _utf8(text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}: see encode_bytes()")
    return text.encode()


def _ids(
    data: str | bytes | memoryview, settings: "AtomTokenizer | Atomizer", add_specials: bool
) -> NDArray[np.int16]:
    ids = _native.encode_ids(data, settings.max_span_bytes, settings.pack_mode == "eager")
    return ids if add_specials else ids[1:-1]


def _with_features(
    ids: NDArray[np.int16], rows: "torch.Tensor"
) -> tuple[list[int], "torch.Tensor"]:
    import torch

    # NumPy's zeros are pages that stay untouched until they are written.
    features = np.zeros((len(ids), rows.shape[1]), np.float32)
    features[ids >= _FIRST_MARKER] = rows.numpy()
    return ids.tolist(), torch.from_numpy(features)


AtomFractusTokenizer = AtomTokenizer
