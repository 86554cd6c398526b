"""The second kind of task: gathers the documents of one shard, and writes their ids."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast.corpus import _sizes
from atom_fast.corpus._collector import id_stream, task_file
from atom_fast.corpus._errors import CorpusError
from atom_fast.corpus._files import read_json, whole_file, write_json
from atom_fast.corpus._folder import Folder
from atom_fast.corpus._layout import Entries, ShardPlan, read_entries, split_file
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._sink import Sink
from atom_fast.corpus._sources import Source

STORES_NAME = "stores.json"
_WIDEST_GAP = 4096  # Reading across one costs less than another call.


class Written(NamedTuple):
    sha256: str
    markers: list[int]


class _Batch(NamedTuple):
    text: memoryview
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    is_whole: bool = True  # If not, the next batch goes on with the last document.


@dataclasses.dataclass(frozen=True)
class WriteTask:
    folder: Folder
    settings: Settings
    plan: ShardPlan

    @property
    def size(self) -> int:
        return self.plan.text_bytes

    @property
    def _report(self) -> Path:
        return self.folder.work / f"{self.plan.file}.json"

    def earlier_result(self) -> Written | None:
        saved = read_json(self._report)
        is_done = saved is not None and self.folder.has_shard(self.plan.file, self.plan.ids)
        return Written(*saved) if is_done else None

    def run(self, advance: Callable[[int], None]) -> Written:
        plan, stream, stores = self.plan, id_stream(self.settings), _Stores(self.folder.work)
        chunks = read_entries(split_file(self.folder.work, plan.split), plan.first, plan.documents)
        with whole_file(self.folder.waiting_shard(plan.file)) as file, Sink(file) as sink:
            for text, starts, ends, is_whole in itertools.chain.from_iterable(
                map(stores.batches, chunks)
            ):
                size = int((ends - starts).sum())
                room = sink.room(stream.room(size, len(starts)))
                sink.commit(stream.write(text, starts, ends, room, is_whole))
                advance(size)
            written = Written(sink.finish(), stream.markers)
            if sink.ids != plan.ids:
                raise CorpusError(f"the text of {plan.file} changed during the build")
        write_json(self._report, written)
        return written


class _Stores:
    """Reads documents from wherever their entries point."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources = [Source(*fields) for fields in read_json(folder / STORES_NAME)]
        self._buffer = bytearray(_sizes.BLOCK_BYTES)

    def batches(self, entries: Entries) -> Iterator[_Batch]:
        """Each is good until the next is asked for."""
        stores, offsets, lengths = entries["store"], entries["offset"], entries["length"]
        gaps = np.concatenate([[-1], offsets[1:] - offsets[:-1] - lengths[:-1]])
        follows = (gaps >= 0) & (gaps <= _WIDEST_GAP) & (stores == np.roll(stores, 1))
        ends = np.cumsum(lengths + gaps * follows)  # If all were read into one buffer.
        starts, first = ends - lengths, 0
        while first < len(entries):
            stop = int(np.searchsorted(ends, starts[first] + len(self._buffer), "right"))
            if stop <= first:
                yield from self._in_parts(*entries[first].tolist()[:3])
                first += 1
                continue
            follows[first] = False
            heads = first + np.flatnonzero(~follows[first:stop])
            tails = np.append(heads[1:], stop) - 1
            origin = starts[first]
            runs = [stores[heads], offsets[heads], starts[heads] - origin, ends[tails] - origin]
            self._read(sorted(np.stack(runs, axis=1).tolist()))
            text = memoryview(self._buffer)
            yield _Batch(text, starts[first:stop] - origin, ends[first:stop] - origin)
            first = stop

    def _in_parts(self, store: int, offset: int, length: int) -> Iterator[_Batch]:
        for done in range(0, length, len(self._buffer)):
            size = min(len(self._buffer), length - done)
            self._read([[store, offset + done, 0, size]])
            edges = np.array([0, size], np.int64)
            yield _Batch(memoryview(self._buffer), edges[:1], edges[1:], done + size == length)

    def _read(self, runs: list[list[int]]) -> None:
        """Each run is a store, an offset in it, and its start and end in the buffer."""
        buffer = memoryview(self._buffer)
        for store, of_store in itertools.groupby(runs, key=lambda run: run[0]):
            source = self._sources[store] if store >= 0 else None
            path = source.path if source else task_file(self._folder, -1 - store, "text")
            with open(path, "rb", buffering=0) as file:
                descriptor = file.fileno()
                missing = sum(
                    end - start - os.preadv(descriptor, [buffer[start:end]], offset)
                    for _, offset, start, end in of_store
                )
                if source:
                    source.check_unchanged(descriptor)
                if missing:
                    raise CorpusError(f"{str(path)!r} is shorter than it was when it was read")
