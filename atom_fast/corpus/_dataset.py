"""A split of a corpus as a torch dataset of fixed-length windows."""

import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from atom_fast._base.arguments import integer
from atom_fast._base.digests import KnownFile
from atom_fast._base.pickles import PickledByName
from atom_fast.corpus._split import MappedIds, find_split


class CorpusDataset(PickledByName, Dataset[torch.Tensor]):
    """One split, mapped into memory as one run of ids.

    Item `i` is an int64 tensor of the `window` ids from `i * stride`, which is `window` by default.
    Windows cross documents and shards. Ids after the last whole window are not used. The folder
    holds a built corpus, or bare `.i16` shards.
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
        self.split = split
        # Shards are opened on first use, perhaps from another working directory.
        self.folder = Path(folder).absolute()
        self._ids = MappedIds(find_split(self.folder, split, trust_manifest=True))

    def __len__(self) -> int:
        return max(0, (len(self._ids) - self.window) // self.stride + 1)

    def __getitem__(self, index: int) -> torch.Tensor:
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"window {index} is out of range: there are {count}")
        window = np.empty(self.window, np.int64)
        self._ids.read(index % count * self.stride, window)
        return torch.from_numpy(window)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the maps, which would be pickled as copies of the shards."""
        state = {name: value for name, value in vars(self).items() if name != "_ids"}
        shards = [(each.path, each.size // 2, each.digest, each.stamp) for each in self._ids.shards]
        return {**state, "_shards": shards}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A pickle may hold only paths and counts. Each shard's hash is then learnt on first use.
        shards = vars(self).pop("_shards")
        self._ids = MappedIds([KnownFile(str(path), 2 * ids, *rest) for path, ids, *rest in shards])
