"""Many packets as a few tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from atom_fast import _native
from atom_fast._base.pickles import PickledByName
from atom_fast._base.workers import SentAsCopy
from atom_fast.atoms._packet import LABELS, AtomPacket, from_dlpack

_COLUMNS = ("starts", "ends", "boundaries", "levels")


@dataclass(frozen=True, eq=False)
class Spans(PickledByName, SentAsCopy):
    """Where n packets lie: `starts` and `ends` (int64 [n]) and `boundaries` (uint8 codes [n])."""

    starts: torch.Tensor
    ends: torch.Tensor
    boundaries: torch.Tensor

    def __len__(self) -> int:
        return self.starts.shape[0]


@dataclass(frozen=True, eq=False)
class AtomBatch(Spans):
    """Spans with their `levels` (uint8 [n]) and `features` (float32 [n, 320]).

    Indexing and iterating give `AtomPacket`s, each with a copy of its row.
    """

    levels: torch.Tensor
    features: torch.Tensor
    _text: bytes = field(repr=False)  # From the first packet's start on.
    _phase_period: float = field(repr=False)

    def targets(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each packet's length, int64 [n], and its bytes, int64 [n, longest], on this device.

        Rows are padded with -100, which `cross_entropy` ignores.
        """
        starts = np.ascontiguousarray(self._on_host("starts").numpy(), np.int64)
        ends = np.ascontiguousarray(self._on_host("ends").numpy(), np.int64)
        lengths, payloads = map(from_dlpack, _native.packet_targets(self._text, starts, ends))
        if not len(starts):
            payloads = payloads.view(0, 0)
        if self.features.is_cpu:
            return lengths, payloads
        return lengths.to(self.features.device), payloads.to(self.features.device)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "AtomBatch":
        """The same batch with its five tensors on `device`."""
        device = torch.device(device)  # Tensor.to would take a dtype too.
        host = {name: self._on_host(name) for name in _COLUMNS}
        tensors: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking)
            for name, tensor in {**host, "features": self.features}.items()
        }
        moved = replace(self, **tensors)
        if device.type != "cpu":
            # With these, indexing and `targets` never read from the device.
            vars(moved).update({f"_host_{name}": column for name, column in host.items()})
        return moved

    def _on_host(self, name: str) -> torch.Tensor:
        column: torch.Tensor = getattr(self, name)
        return column if column.is_cpu else vars(self).get(f"_host_{name}", column).cpu()

    @overload
    def __getitem__(self, index: int) -> AtomPacket: ...
    @overload
    def __getitem__(self, index: slice) -> list[AtomPacket]: ...
    def __getitem__(self, index: int | slice) -> AtomPacket | list[AtomPacket]:
        try:
            rows = range(len(self))[index]
        except IndexError:
            raise IndexError(f"no packet {index} in a batch of {len(self)}") from None
        except TypeError:
            kind = type(index).__name__
            raise TypeError(f"a batch takes an int or a slice as index, not {kind}") from None
        return next(self._packets([rows])) if isinstance(rows, int) else list(self._packets(rows))

    def __iter__(self) -> Iterator[AtomPacket]:
        return self._packets(range(len(self)))

    def _packets(self, rows: range | list[int]) -> Iterator[AtomPacket]:
        starts, ends, codes, levels = (self._on_host(name).numpy() for name in _COLUMNS)
        period = self._phase_period
        for row in rows:
            origin, start, end = starts.item(0), starts.item(row), ends.item(row)
            yield AtomPacket(
                payload=self._text[start - origin : end - origin],
                start=start,
                end=end,
                boundary=LABELS[codes[row]],
                level=levels.item(row),
                phase=2 * math.pi * (start % period) / period,
                duration=float(end - start),
                features=self.features[row].clone(),
            )


def _listed(batch: list[Any], **_: Any) -> list[Any]:
    return list(batch)


# The table is how torch's manual says to extend a DataLoader's default collation.
default_collate_fn_map.setdefault(AtomPacket, _listed)
default_collate_fn_map.setdefault(Spans, _listed)
