"""Cuts a run of ids into stretches, and reads some of them side by side, round and round."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast.atoms import BOS
from atom_fast.corpus._split import MappedIds

# Reading a stretch costs a few Python calls, so each is read for many batches at a time.
_READ_IDS_A_LANE, _READ_IDS = 1 << 15, 1 << 23
# Small batches are widened together, as many as stay in the cache.
_BLOCK_IDS = 1 << 14

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Stretches:
    """`lanes` of the `count` stretches, from number `first` on."""

    def __init__(self, ids: MappedIds, count: int, first: int, lanes: int, length: int) -> None:
        self._ids, self._lanes, self._length = ids, lanes, length
        self.batches_per_pass = -(-len(ids) // (count * length))
        size, longer = divmod(len(ids), count)  # The first `longer` have one id more.
        self._edges = [n * size + min(n, longer) for n in range(first, first + lanes + 1)]
        cut = min(max(longer - first, 0), lanes)
        groups = ((slice(0, cut), size + 1), (slice(cut, lanes), size))
        self._rows_by_size = [(rows, each) for rows, each in groups if rows.start < rows.stop]

    def batches(self, step: int) -> Iterator[Batch]:
        lanes, length = self._lanes, self._length
        block = max(_BLOCK_IDS // (lanes * length), 1) * length
        width = max(min(_READ_IDS_A_LANE, _READ_IDS // lanes) // block, 1) * block
        ahead = np.empty((lanes, width + 1), np.int16)
        # Both are [blocks, batches in a block, lanes, length].
        inputs, targets = (
            part.reshape(lanes, width // block, -1, length).transpose(1, 2, 0, 3)
            for part in (ahead[:, :-1], ahead[:, 1:])
        )
        tensor = torch.from_numpy
        for first in itertools.count(step * length, width):
            self._read(first, ahead)
            starts_over = any(-first % size <= width for _, size in self._rows_by_size)
            for number in range(width // block):
                ids = inputs[number].copy()  # Contiguous, which the comparison needs to be quick.
                x, y = ids.astype(np.int64), targets[number].astype(np.int64, order="C")
                reset = ids == BOS
                if starts_over:
                    self._mark_starts(first + number * block, y, reset)
                for batch in range(len(x)):
                    yield tensor(x[batch]), tensor(y[batch]), tensor(reset[batch])
                del ids, x, y, reset  # So that the next block can reuse their memory, still cached.

    def _read(self, position: int, out: NDArray[np.int16]) -> None:
        """Fills each row with its stretch, repeated without end, from `position` on."""
        for row, (start, end) in zip(out, itertools.pairwise(self._edges), strict=True):
            size = end - start
            left = size - position % size
            self._ids.read(end - left, row[:left])
            if left < len(row):
                self._ids.read(start, row[left:size])
            if size < len(row):
                row[:] = np.tile(row[:size], -(-len(row) // size))[: len(row)]

    def _mark_starts(self, position: int, y: NDArray[np.int64], reset: NDArray[np.bool_]) -> None:
        """Resets where a stretch starts, and gives its last id the target that follows in the run.

        Both arrays are `[batches, lanes, length]`.
        """
        width = len(y) * self._length
        for rows, size in self._rows_by_size:
            if (start := -position % size) <= width:
                batch, column = np.divmod(np.arange(start, width, size), self._length)
                reset[batch, rows, column] = True
                batch, column = np.divmod(np.arange((start - 1) % size, width, size), self._length)
                if len(batch):
                    y[batch, rows, column] = self._ids_after(rows)

    def _ids_after(self, rows: slice) -> NDArray[np.int16]:
        """The id after each stretch. The run's first id follows its last."""
        ends = self._edges[1:][rows]
        following = np.empty((len(ends), 1), np.int16)
        for out, end in zip(following, ends, strict=True):
            self._ids.read(end % len(self._ids), out)
        return following[:, 0]
