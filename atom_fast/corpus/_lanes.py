"""A split of a corpus as batches whose rows go on from one batch to the next."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from atom_fast import _migrations
from atom_fast._base.arguments import integer
from atom_fast._base.pickles import PickledByName
from atom_fast._base.printable import printable
from atom_fast._base.workers import in_a_worker, refuse_in_a_worker
from atom_fast.corpus._problems import CorpusError
from atom_fast.corpus._split import MappedIds, find_split
from atom_fast.corpus._stretches import Batch, Stretches

_VERSION = "lanes-v2"
_MAX_LANES = 1 << 20
_MAX_BATCH_IDS = 1 << 28
_ATTRIBUTES = frozenset(
    (
        "_rank",
        "_folder",
        "_ids",
        "_layout",
        "_stretches",
        "_step",
        "_batches",
        "_was_made_in_a_worker",
    )
)


class CorpusLanes(PickledByName, IterableDataset[Batch]):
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
        lanes, length = integer("lanes", lanes, 1, _MAX_LANES), integer("length", length, 1)
        integer("lanes * length", lanes * length, 1, _MAX_BATCH_IDS)
        world_size = integer("world_size", world_size, 1)
        self._rank = integer("rank", rank, 0, world_size - 1)
        # Shards are opened on first use, perhaps from another working directory.
        self._folder = Path(folder).absolute()
        self._ids = ids = MappedIds(find_split(self._folder, split, trust_manifest=False))
        if len(ids) < (count := lanes * world_size):
            message = f"the {split} split of {self._folder} has {len(ids):,} ids"
            raise CorpusError(printable(f"{message}: too few for {count:,} lanes in all"))
        # What a state must agree on. It leaves out the rank, so that one rank can save for all.
        self._layout: dict[str, Any] = {
            "version": _VERSION,
            "split": split,
            "lanes": lanes,
            "length": length,
            "world_size": world_size,
            "ids": len(ids),
            "fingerprint": ids.fingerprint(),
        }
        self._stretches = Stretches(ids, count, self._rank * lanes, lanes, length)
        self._step = 0
        self._batches: Iterator[Batch] | None = None
        self._was_made_in_a_worker = in_a_worker()

    @property
    def batches_per_pass(self) -> int:
        """How many batches it takes to reach every id. It is the same on every rank."""
        return self._stretches.batches_per_pass

    def __iter__(self) -> "CorpusLanes":
        return self

    def __next__(self) -> Batch:
        if not self._was_made_in_a_worker:
            refuse_in_a_worker("CorpusLanes")
        # A generator that has raised is spent, so after an error the next call starts another.
        batches, self._batches = self._batches or self._stretches.batches(self._step), None
        batch = next(batches)
        self._batches, self._step = batches, self._step + 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, which are the same on all ranks that have taken as many batches."""
        return {**self._layout, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes in constant time. A state of another corpus or shape raises `CorpusError`."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a mapping, not {type(state).__name__}")
        state = _migrations.lanes_state(state, self._ids)
        for name, ours in self.state_dict().items():
            if name not in state:
                raise CorpusError(f"the state is not one of CorpusLanes: it has no {name!r}")
            if name != "step" and state[name] != ours:
                raise CorpusError(printable(self._difference(name, state[name], ours)))
        self._step = integer("the state's step", state["step"], 0, error=CorpusError)
        self._batches = None

    def _difference(self, name: str, saved: Any, ours: Any) -> str:
        saved = reprlib.repr(saved)
        if name == "version":
            return f"the state's version is {saved}, and this release reads {ours!r}"
        if name not in ("ids", "fingerprint"):
            return f"the state was saved with {name}={saved}, but here {name}={ours!r}"
        has = f"{ours} ids, not {saved}" if name == "ids" else "other ids, shards or hashes"
        split = f"the {self._layout['split']} split of {self._folder}"
        return f"the state is of another corpus: {split} has {has}"

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the maps, which would be pickled as copies of the shards."""
        added = {name: value for name, value in vars(self).items() if name not in _ATTRIBUTES}
        place = {"folder": str(self._folder), "rank": self._rank}
        return {**place, "state": self.state_dict(), "attributes": added}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        state = saved["state"]
        shape = {name: state[name] for name in ("lanes", "length", "split", "world_size")}
        CorpusLanes.__init__(self, saved["folder"], rank=saved["rank"], **shape)
        self.load_state_dict(state)
        vars(self).update(saved["attributes"], _was_made_in_a_worker=False)
