"""A split of a corpus as batches whose rows go on from one batch to the next."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from atom_fast._base.arguments import integer
from atom_fast._base.pickles import PickledByName
from atom_fast._base.printable import printable
from atom_fast.atoms import BOS
from atom_fast.corpus._problems import CorpusError
from atom_fast.corpus._split import MappedIds, find_split

_VERSION = "lanes-v1"
_MAX_LANES = 1 << 20
_MAX_BATCH_IDS = 1 << 28
# Reading a lane costs a few Python calls, so each is read for many batches at a time.
_AHEAD_IDS_A_LANE, _AHEAD_IDS = 1 << 15, 1 << 23

_Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class CorpusLanes(PickledByName, IterableDataset[_Batch]):
    """An endless iterator of `(x, y, reset)`, each `[lanes, length]`, for recurrent models.

    The split is cut into `lanes * world_size` contiguous stretches, whose sizes differ by at most
    one id. Row i of every batch reads on in stretch `rank * lanes + i`, and starts over at its end.
    `x` and `y` are int64, and `y` is the id that follows `x` in the split. `reset` is True where
    `x` is a BOS or the first id of its stretch: clear the row's state before reading that id.

    The folder holds a built corpus, or bare `.i16` shards.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        lanes: int,
        length: int,
        split: str = "train",
        *,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._lanes = integer("lanes", lanes, 1, _MAX_LANES)
        self._length = integer("length", length, 1)
        integer("lanes * length", self._lanes * self._length, 1, _MAX_BATCH_IDS)
        self._world_size = integer("world_size", world_size, 1)
        self._rank = integer("rank", rank, 0, self._world_size - 1)
        # Shards are opened on first use, perhaps from another working directory.
        self._folder, self._split = Path(folder).absolute(), split
        found = find_split(self._folder, split)
        ids = MappedIds(found.shards)
        self._count, stretches = len(ids), self._lanes * self._world_size
        if self._count < stretches:
            message = f"the {split} split of {self._folder} has {self._count:,} ids"
            raise CorpusError(printable(f"{message}: too few for {stretches:,} lanes in all"))
        self._fingerprint = found.fingerprint()
        self._reader = _Reader(ids, stretches, self._rank * self._lanes, self._lanes, self._length)
        self._step = 0
        self._is_a_workers_own = get_worker_info() is not None

    @property
    def batches_per_pass(self) -> int:
        """How many batches it takes to reach every id. It is the same on every rank."""
        return -(-self._count // (self._lanes * self._world_size * self._length))

    def __iter__(self) -> "CorpusLanes":
        return self

    def __next__(self) -> _Batch:
        if get_worker_info() is not None and not self._is_a_workers_own:
            raise RuntimeError(
                "CorpusLanes cannot be copied into DataLoader workers, where each copy would give "
                "the same batches and state_dict would not follow them: use num_workers=0"
            )
        batch = self._reader.batch(self._step)
        self._step += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, which are the same on all ranks that have taken as many batches."""
        return {
            "version": _VERSION,
            "split": self._split,
            "lanes": self._lanes,
            "length": self._length,
            "world_size": self._world_size,
            "ids": self._count,
            "fingerprint": self._fingerprint,
            "step": self._step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes in constant time. A state of another corpus or shape raises `CorpusError`."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a mapping, not {type(state).__name__}")
        for name, ours in self.state_dict().items():
            if name not in state:
                raise CorpusError(f"the state is not one of CorpusLanes: it has no {name!r}")
            if name != "step" and state[name] != ours:
                raise CorpusError(printable(self._difference(name, state[name], ours)))
        self._step = integer("the state's step", state["step"], 0, error=CorpusError)

    def _difference(self, name: str, saved: Any, ours: Any) -> str:
        saved = reprlib.repr(saved)
        if name == "version":
            return f"the state's version is {saved}, and this release reads {ours!r}"
        if name not in ("ids", "fingerprint"):
            return f"the state was saved with {name}={saved}, but here {name}={ours!r}"
        has = f"{ours} ids, not {saved}" if name == "ids" else "another fingerprint"
        return f"the state is of another corpus: the {self._split} split of {self._folder} has {has}"

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the reader, whose maps would be pickled as copies of the shards."""
        added = {name: value for name, value in vars(self).items() if name not in _OWN}
        place = {"folder": str(self._folder), "rank": self._rank}
        return {**place, "state": self.state_dict(), "attributes": added}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        state = saved["state"]
        shape = {name: state[name] for name in ("lanes", "length", "split", "world_size")}
        CorpusLanes.__init__(self, saved["folder"], rank=saved["rank"], **shape)
        self.load_state_dict(state)
        self._is_a_workers_own = False
        vars(self).update(saved["attributes"])


_OWN = (
    *("_lanes", "_length", "_world_size", "_rank", "_folder", "_split"),
    *("_count", "_fingerprint", "_reader", "_step", "_is_a_workers_own"),
)


class _Reader:
    """The batch of any step, for `lanes` of the stretches from number `first` on."""

    def __init__(self, ids: MappedIds, stretches: int, first: int, lanes: int, length: int) -> None:
        self._ids, self._length = ids, length
        size, longer = divmod(len(ids), stretches)  # The first `longer` have one id more.
        self._edges = [n * size + min(n, longer) for n in range(first, first + lanes + 1)]
        cut = min(max(longer - first, 0), lanes)
        groups = ((slice(0, cut), size + 1), (slice(cut, lanes), size))
        self._rows_by_size = [(rows, each) for rows, each in groups if rows.start < rows.stop]

        batches = max(min(_AHEAD_IDS_A_LANE, _AHEAD_IDS // lanes) // length, 1)
        self._ahead = np.empty((lanes, batches * length + 1), np.int16)
        self._batches_ahead, self._steps_ahead = batches, range(0)

    def batch(self, step: int) -> _Batch:
        if step not in self._steps_ahead:
            self._read_ahead(step)
        length = self._length
        column = (step - self._steps_ahead.start) * length
        ids = self._ahead[:, column : column + length]
        x, y = ids.astype(np.int64), self._ahead[:, column + 1 : column + length + 1].astype(np.int64)
        reset = ids == BOS
        for rows, size in self._rows_by_size:
            if (start := -step * length % size) <= length:
                reset[rows, start::size] = True
                y[rows, (start - 1) % size :: size] = self._after_ends(rows)
        return torch.from_numpy(x), torch.from_numpy(y), torch.from_numpy(reset)

    def _read_ahead(self, step: int) -> None:
        self._steps_ahead = range(0)  # In case a shard cannot be read.
        position = step * self._length
        for row, start, end in zip(self._ahead, self._edges, self._edges[1:], strict=False):
            size = end - start
            offset = position % size
            self._ids.read(start + offset, row[: size - offset])
            if size - offset < len(row):
                self._ids.read(start, row[size - offset : size])
                if size < len(row):
                    row[:] = np.resize(row[:size], len(row))
        self._steps_ahead = range(step, step + self._batches_ahead)

    def _after_ends(self, rows: slice) -> NDArray[np.int16]:
        """`[rows, 1]`: the id after each stretch. The split's first id follows its last."""
        ends = self._edges[1:][rows]
        following = np.empty((len(ends), 1), np.int16)
        for out, end in zip(following, ends, strict=True):
            self._ids.read(end % len(self._ids), out)
        return following
