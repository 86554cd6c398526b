"""Many packets as a few tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, overload

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from atom_fast._base.pickles import PickledByName
from atom_fast._base.workers import SentAsCopy
from atom_fast.atoms._packet import LABELS, AtomPacket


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
        columns = (self.starts, self.ends, self.boundaries, self.levels)
        starts, ends, codes, levels = (column.numpy() for column in columns)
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
