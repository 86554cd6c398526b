"""Keeps a head's int8 table in step with its weights. csrc/head/table.h explains the table."""

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._adapters.writes import typed, write_mark

_Row = list[float]

_SAMPLED_ROWS = 512
_WIDEST_SCALE = 2.0**10  # of a column, against the median one


class HeadTable:
    def __init__(self, weight: torch.Tensor, states: torch.Tensor | None) -> None:
        self._weight = weight
        self.states = None if states is None else states.detach().float().cpu()
        self._seen: tuple[object, _native.HeadTable | None] = self._stamp(), None

    def current(self) -> _native.HeadTable | None:
        """None if the weights have just changed, or could change unseen.

        Weights that change before every step, as in training, so never pay for a table.
        """
        stamp, (seen, table) = self._stamp(), self._seen
        if stamp is None or stamp != seen:
            table = None
        elif table is None:
            centring = _centring(self._weight.detach(), self.states)
            table = _native.HeadTable(typed(self._weight), *centring, torch.get_num_threads())
        self._seen = stamp, table
        return table

    def _stamp(self) -> object | None:
        weight = self._weight
        if not weight.is_cpu or (mark := write_mark(weight)) is None:
            return None
        return mark, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def _centring(weight: torch.Tensor, states: torch.Tensor | None) -> tuple[_Row, _Row, _Row]:
    """The mean row, the typical state and the column scales. Any finite ones give valid bounds."""
    rows = _finite(weight[:: -(-len(weight) // _SAMPLED_ROWS)])
    typical, scales = np.zeros(rows.shape[1]), 1 / _spreads(rows)
    if states is not None and states.shape[1:] == weight.shape[1:]:
        seen = _finite(states)
        # Both sides are rounded to bytes, so they share a column's spread evenly.
        typical, scales = np.median(seen, axis=0), np.sqrt(scales * _spreads(seen))
    return rows.mean(axis=0).tolist(), typical.tolist(), scales.tolist()


def _finite(matrix: torch.Tensor) -> NDArray[np.float64]:
    return matrix.double().nan_to_num(0, 0, 0).numpy()


def _spreads(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    spreads = matrix.std(axis=0)
    relative: NDArray[np.float64] = spreads / (np.median(spreads) or 1)
    return relative.clip(1 / _WIDEST_SCALE, _WIDEST_SCALE)
