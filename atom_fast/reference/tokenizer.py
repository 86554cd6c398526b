"""The id stream atom-fractus-v1, a packet at a time.

This is the definition that the compiled `atom_fast.AtomTokenizer` is tested against.
"""

from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt
import torch

from atom_fast.reference.atomizer import Atomizer, as_bytes

__all__ = ["AtomTokenizer"]

SETTINGS = ("max_span_bytes", "pack_mode", "phase_period")


class AtomTokenizer:
    """The twin of `atom_fast.AtomTokenizer`, which documents the methods."""

    VERSION = "atom-fractus-v1"
    vocab_size = 266
    pad_id, bos_id, eos_id = 256, 257, 258

    def __init__(
        self, max_span_bytes: int = 32, pack_mode: str = "linguistic", phase_period: float = 256.0
    ) -> None:
        self.atomizer = Atomizer(max_span_bytes, phase_period, pack_mode)

    # The settings are the atomizer's.

    def __getattr__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise AttributeError(name)
        return getattr(self.atomizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTINGS:
            setattr(self.atomizer, name, value)
        else:
            super().__setattr__(name, value)

    def _encode(
        self, raw: bytes, *, bos: bool, flush: bool, eos: bool
    ) -> tuple[list[int], torch.Tensor]:
        atomizer = self.atomizer._fresh()
        ids = [self.bos_id] if bos else []
        marker_rows = {}
        for packet in atomizer.encode_bytes(raw, flush=flush):
            ids += packet.payload
            marker_rows[len(ids)] = packet.features
            ids.append(258 + Atomizer._BOUNDARY_CODES[packet.boundary])
        ids += atomizer._buffer
        if eos:
            ids.append(self.eos_id)

        features = torch.zeros(len(ids), Atomizer.FEATURE_DIM, dtype=torch.float32)
        for row, values in marker_rows.items():
            features[row] = values
        return ids, features

    def encode_bytes(self, raw: Iterable[int], add_specials: bool = True) -> list[int]:
        return self._encode(bytes(iter(raw)), bos=add_specials, flush=True, eos=add_specials)[0]

    def encode(self, text: str, add_specials: bool = True) -> list[int]:
        return self.encode_bytes(text.encode(), add_specials)

    def encode_array(self, data: str | bytes, add_specials: bool = True) -> npt.NDArray[np.int16]:
        return np.array(self.encode_bytes(as_bytes(data), add_specials), np.int16)

    def encode_with_features(
        self, text: str, add_specials: bool = True
    ) -> tuple[list[int], torch.Tensor]:
        return self._encode(text.encode(), bos=add_specials, flush=True, eos=add_specials)

    def encode_open(self, text: str) -> tuple[list[int], torch.Tensor]:
        return self._encode(text.encode(), bos=True, flush=False, eos=False)

    def payload_bytes(self, ids: Iterable[SupportsIndex]) -> bytes:
        return bytes(value for value in map(int, ids) if 0 <= value <= 255)

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        return self.payload_bytes(ids).decode(errors="replace")
