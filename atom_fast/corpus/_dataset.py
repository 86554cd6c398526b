"""A split of a corpus as a torch dataset of fixed-length windows."""

import bisect
import functools
import itertools
import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from atom_fast._base.arguments import integer
from atom_fast._base.pickles import PickledByName
from atom_fast._base.printable import printable
from atom_fast.corpus._manifest import Manifest
from atom_fast.corpus._problems import CorpusError

# Each map holds a file descriptor, and macOS allows a process 256 of them.
_OPEN_SHARDS = 64


class CorpusDataset(PickledByName, Dataset[torch.Tensor]):
    """One split, mapped into memory as one run of ids.

    Item `i` is an int64 tensor of the `window` ids from `i * stride`, which is `window` by default.
    Windows cross documents and shards. Ids after the last whole window are not used.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        window: int,
        split: str = "train",
        *,
        stride: int | None = None,
    ) -> None:
        self.window = integer("window", window, 1)
        self.stride = self.window if stride is None else integer("stride", stride, 1)
        if split not in ("train", "val"):
            raise ValueError(f"split must be 'train' or 'val', not {split!r}")
        self.split = split
        # Shards are opened on first use, perhaps from another working directory.
        self.folder = Path(folder).absolute()

        shards = [shard for shard in Manifest.read(self.folder).shards if shard.split == split]
        if not shards:
            advice = ": build it with a val_share above 0" if split == "val" else ""
            raise CorpusError(f"{printable(str(self.folder))} has no {split} split{advice}")
        self._shards = [(self.folder / shard.file, shard.ids) for shard in shards]
        for path, ids in self._shards:
            _check_size(path, ids)
        self._starts = [0, *itertools.accumulate(shard.ids for shard in shards)]
        self._mapped = functools.lru_cache(_OPEN_SHARDS)(_map)

    def __len__(self) -> int:
        return max(0, (self._starts[-1] - self.window) // self.stride + 1)

    def __getitem__(self, index: int) -> torch.Tensor:
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"window {index} is out of range: there are {count}")
        start = index % count * self.stride
        shard = bisect.bisect_right(self._starts, start) - 1
        offset = start - self._starts[shard]

        window = np.empty(self.window, np.int64)
        filled = 0
        while filled < self.window:
            piece = self._mapped(*self._shards[shard])[offset : offset + self.window - filled]
            window[filled : filled + len(piece)] = piece
            filled += len(piece)
            shard, offset = shard + 1, 0
        return torch.from_numpy(window)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the maps, which would be pickled as copies of the shards."""
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._mapped = functools.lru_cache(_OPEN_SHARDS)(_map)


def _check_size(path: Path, ids: int) -> None:
    name = printable(str(path))
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise CorpusError(f"{name}: missing, but the manifest lists it") from None
    if size != 2 * ids:
        raise CorpusError(f"{name}: has {size:,} bytes, but the manifest says {2 * ids:,}")


def _map(path: Path, ids: int) -> NDArray[np.int16]:
    _check_size(path, ids)  # The corpus may have been replaced since the dataset was made.
    # A plain array is sliced several times faster than a memmap.
    return np.asarray(np.memmap(path, "<i2", "r"))
