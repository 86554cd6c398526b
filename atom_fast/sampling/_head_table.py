"""Keeps a head's int8 table in step with its weights. csrc/head/table.h explains the table."""

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._base.tensors import LOGIT_TYPES

Typed = tuple[torch.Tensor, int]
_Row = list[float]

_SAMPLED_ROWS = 512
_WIDEST_SCALE = 2.0**10  # of a column, against the median one


def typed(matrix: torch.Tensor) -> Typed:
    """As the extension takes it."""
    if matrix.shape[1] > 1 and matrix.stride()[1] != 1:
        matrix = matrix.contiguous()
    return matrix.resolve_neg(), LOGIT_TYPES[matrix.dtype]


class HeadTable:
    def __init__(self, weight: torch.Tensor, states: torch.Tensor | None) -> None:
        self._weight = weight
        self.states = None if states is None else states.detach().float().cpu()
        self._built: tuple[object, _native.HeadTable] | None = None

    def current(self) -> _native.HeadTable:
        weight, built = self._weight, self._built
        # Tensors of inference mode count no writes.
        stamp = weight.data_ptr(), weight.stride(), weight.is_inference() or weight._version
        if built is None or built[0] != stamp:
            self._built = built = None  # Its memory goes first.
            centring = _centring(weight.detach(), self.states)
            table = _native.HeadTable(typed(weight), *centring, torch.get_num_threads())
            self._built = built = stamp, table
        return built[1]

    def forget(self) -> None:
        self._built = None

    def compare(self) -> None:
        if not self.current().matches(typed(self._weight), torch.get_num_threads()):
            self.forget()
            self.current()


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
