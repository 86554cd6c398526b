"""A build's second pass: gathers the documents of each shard, and writes their ids."""

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import itertools
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.files import whole_file
from atom_fast.corpus import _settings
from atom_fast.corpus._collector import id_stream, task_file
from atom_fast.corpus._folder import Folder, read_json, write_json
from atom_fast.corpus._inputs import Source
from atom_fast.corpus._layout import Entries, ShardPlan, read_entries, split_file
from atom_fast.corpus._problems import CorpusError
from atom_fast.corpus._settings import Settings

STORES_NAME = "stores.json"
_WIDEST_GAP = 4096  # Reading across one costs less than another call.

_PAGE_IDS = 2048
_BUFFERS = 4
_WRITE_IDS = 4 << 20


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
    """Gathers the documents of one shard, and writes their ids."""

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
        if saved is None:
            return None
        return Written(*saved) if self.folder.has_shard(self.plan.file, self.plan.ids) else None

    def run(self, advance: Callable[[int], None]) -> Written:
        self._report.unlink(missing_ok=True)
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
        if not stores.is_disturbed:
            write_json(self._report, written)
        return written


class _Stores:
    """Reads documents from wherever their entries point."""

    def __init__(self, folder: Path) -> None:
        self.is_disturbed = False  # Whether an input had another stamp when it was read.
        self._folder = folder
        self._sources = [Source(*fields) for fields in read_json(folder / STORES_NAME)]
        self._buffer = bytearray(_settings.BLOCK_BYTES)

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
                if source and source.is_touched(descriptor):
                    self.is_disturbed = True
                if missing:
                    raise CorpusError(f"{str(path)!r} is shorter than it was when it was read")


class Sink(contextlib.ExitStack):
    """Hashes and writes a shard's ids while the next ones are being made.

    Ask for `room`, fill its start, say how much with `commit`, and at last `finish`.

    Writes bypass the page cache where the system allows. That saves a copy and the faults of
    gigabytes of fresh pages, and leaves the inputs cached. It takes whole, aligned pages.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self.ids = 0
        self._descriptor = file.fileno()
        self._hash = hashlib.sha256()
        self._hasher = self.enter_context(ThreadPoolExecutor(1))
        self._writer = self.enter_context(ThreadPoolExecutor(1))
        self._busy: deque[tuple[NDArray[np.int16], list[Future[None]]]] = deque()
        self._buffer, self._filled = np.empty(0, np.int16), 0
        self._bypass_cache(True)

    def room(self, ids: int) -> NDArray[np.int16]:
        if self._filled >= _WRITE_IDS or self._filled + ids > len(self._buffer):
            whole = self._filled - self._filled % _PAGE_IDS
            rest = self._buffer[whole : self._filled].copy()
            if whole:
                self._hand_over(self._buffer[:whole])
            self._buffer, self._filled = self._free_buffer(len(rest) + ids), len(rest)
            self._buffer[: len(rest)] = rest
        return self._buffer[self._filled :]

    def commit(self, ids: int) -> None:
        self._filled += ids
        self.ids += ids

    def finish(self) -> str:
        """The SHA-256 of all that was written."""
        self._hand_over(self._buffer[: self._filled])
        while self._busy:
            self._wait_for_oldest()
        return self._hash.hexdigest()

    def _hand_over(self, ids: NDArray[np.int16]) -> None:
        data = ids.view(np.uint8).data
        jobs = [
            self._hasher.submit(self._hash.update, data),
            self._writer.submit(self._write, data),
        ]
        self._busy.append((self._buffer, jobs))

    def _free_buffer(self, ids: int) -> NDArray[np.int16]:
        if len(self._busy) >= _BUFFERS and len(buffer := self._wait_for_oldest()) >= ids:
            return buffer
        memory = mmap.mmap(-1, 2 * (ids + _WRITE_IDS), mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.int16)

    def _wait_for_oldest(self) -> NDArray[np.int16]:
        buffer, jobs = self._busy.popleft()
        for job in wait(jobs).done:
            job.result()
        return buffer

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:  # As for a last page that is not whole.
                if error.errno != errno.EINVAL or not self._bypasses_cache:
                    raise
                self._bypass_cache(False)

    def _bypass_cache(self, wanted: bool) -> None:
        self._bypasses_cache = wanted
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
