"""A build's second pass: decides which documents go in which shard, and writes their ids."""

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
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.files import whole_file
from atom_fast.corpus import _settings
from atom_fast.corpus._collector import DIGEST_BYTES, ENTRY, id_stream, task_file
from atom_fast.corpus._folder import Folder, read_json, write_json
from atom_fast.corpus._inputs import Source
from atom_fast.corpus._problems import CorpusError
from atom_fast.corpus._settings import Settings

Entries = NDArray[np.void]
Split = Literal["train", "val"]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

STORES_NAME = "stores.json"
_WIDEST_GAP = 4096  # Reading across one costs less than another call.

_PAGE_IDS = 2048
_BUFFERS = 4
_WRITE_IDS = 4 << 20


@dataclasses.dataclass
class ShardPlan:
    """A run of the entries in its split's file."""

    file: str
    split: Split
    first: int
    documents: int = 0
    ids: int = 0
    text_bytes: int = 0


def split_file(folder: Path, split: Split) -> Path:
    return folder / f"{split}.entries"


def read_entries(path: Path, first: int = 0, count: int | None = None) -> Iterator[Entries]:
    end = path.stat().st_size // ENTRY.itemsize if count is None else first + count
    for start in range(first, end, _settings.DOCUMENTS_AT_ONCE):
        length = min(_settings.DOCUMENTS_AT_ONCE, end - start)
        yield np.fromfile(path, ENTRY, length, offset=start * ENTRY.itemsize)


def lay_out(folder: Path, tasks: int, documents: int, settings: Settings) -> list[ShardPlan]:
    """Only de-duplication and shuffling hold the entries of all documents at once."""
    chunks: Iterator[Entries] = (
        chunk for task in range(tasks) for chunk in read_entries(task_file(folder, task, "entries"))
    )
    if settings.dedupe:
        is_first = _first_of_their_kind(folder, tasks, documents)
        chunks, documents = _where(is_first, chunks), int(np.count_nonzero(is_first))
    if settings.shuffle:
        chunks = _shuffled(chunks, documents, settings.seed)
    with contextlib.ExitStack() as stack:
        train, val = (
            _Shards(split, most_ids, stack.enter_context(whole_file(split_file(folder, split))))
            for split, most_ids in _most_ids(settings).items()
        )
        position = 0
        for chunk in chunks:
            is_held_out = _held_out(position, len(chunk), documents, settings)
            train.extend(chunk[~is_held_out])
            val.extend(chunk[is_held_out])
            position += len(chunk)
    digits = max(3, len(str(len(train.plans) - 1)))  # As many in each name, so that they sort.
    for number, plan in enumerate(train.plans):
        plan.file = f"train_{number:0{digits}}.i16"
    return train.plans + val.plans


def _most_ids(settings: Settings) -> dict[Split, int]:
    return {"train": settings.shard_ids, "val": 2**62}


def _random(seed: int, purpose: int, start: int, stop: int) -> NDArray[np.uint64]:
    """SplitMix64, so no two are equal. NumPy's own streams may change between its releases."""
    key = _mix(_mix(np.array([seed], np.uint64)) + np.uint64(purpose))
    return _mix(key + np.arange(start, stop, dtype=np.uint64) * _GOLDEN)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values += _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values


def _first_of_their_kind(folder: Path, tasks: int, documents: int) -> NDArray[np.bool_]:
    digests = np.empty(documents, f"S{DIGEST_BYTES}")
    unfilled = digests.view(np.uint8).data
    for task in range(tasks):
        with task_file(folder, task, "digests").open("rb") as file:
            unfilled = unfilled[file.readinto(unfilled) :]
    order = np.argsort(digests, kind="stable")
    digests = digests[order]
    is_first = np.ones(documents, np.bool_)
    is_first[order[1:]] = digests[1:] != digests[:-1]
    return is_first


def _where(wanted: NDArray[np.bool_], chunks: Iterator[Entries]) -> Iterator[Entries]:
    for chunk in chunks:
        yield chunk[wanted[: len(chunk)]]
        wanted = wanted[len(chunk) :]


def _shuffled(chunks: Iterator[Entries], documents: int, seed: int) -> Iterator[Entries]:
    order = np.argsort(_random(seed, 0, 0, documents))
    entries, filled = np.empty(documents, ENTRY), 0
    for chunk in chunks:
        entries[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    for start in range(0, documents, _settings.DOCUMENTS_AT_ONCE):
        yield entries[order[start : start + _settings.DOCUMENTS_AT_ONCE]]


def _held_out(first: int, count: int, documents: int, settings: Settings) -> NDArray[np.bool_]:
    """One document from each stretch: an exact share, chosen without seeing the others."""
    is_held_out = np.zeros(count, np.bool_)
    stretches = min(max(1, round(settings.val_share * documents)), documents - 1)
    if not (settings.val_share and stretches):
        return is_held_out
    length, longer = divmod(documents, stretches)  # The first `longer` have one more.

    def stretch_of(document: int) -> int:
        return max(document // (length + 1), (document - longer) // length)

    start, stop = stretch_of(first), stretch_of(first + count - 1) + 1
    numbers = np.arange(start, stop)
    lengths = (length + (numbers < longer)).astype(np.uint64)
    choices = (_random(settings.seed, 1, start, stop) % lengths).astype(np.int64)
    picks = numbers * length + np.minimum(numbers, longer) + choices - first
    is_held_out[picks[(picks >= 0) & (picks < count)]] = True
    return is_held_out


class _Shards:
    """Fills one shard after another."""

    def __init__(self, split: Split, most_ids: int, file: BinaryIO) -> None:
        self.plans: list[ShardPlan] = []
        self._split, self._most_ids, self._file = split, most_ids, file

    def extend(self, entries: Entries) -> None:
        self._file.write(entries.tobytes())
        ids, start = np.concatenate([[0], np.cumsum(entries["ids"])]), 0
        while start < len(entries):
            if not self.plans or self.plans[-1].ids + entries["ids"][start] > self._most_ids:
                self._start_shard()
            plan = self.plans[-1]
            fitting = np.searchsorted(ids, ids[start] + self._most_ids - plan.ids, "right") - 1
            stop = max(start + 1, int(fitting))
            plan.documents += stop - start
            plan.ids += int(ids[stop] - ids[start])
            plan.text_bytes += int(entries["length"][start:stop].sum())
            start = stop

    def _start_shard(self) -> None:
        first = self.plans[-1].first + self.plans[-1].documents if self.plans else 0
        self.plans.append(ShardPlan(f"{self._split}.i16", self._split, first))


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
    edition: str  # Of all that was read. A shard made from another is written again.

    @property
    def size(self) -> int:
        return self.plan.text_bytes

    @property
    def _report(self) -> Path:
        return self.folder.work / f"{self.plan.file}.json"

    def earlier_result(self) -> Written | None:
        saved = read_json(self._report)
        if saved is None or saved[0] != self.edition:
            return None
        return Written(*saved[1:]) if self.folder.has_shard(self.plan.file, self.plan.ids) else None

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
        write_json(self._report, [self.edition, *written])
        return written


class _Stores:
    """Reads documents from wherever their entries point."""

    def __init__(self, folder: Path) -> None:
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
                if source:
                    source.check_unchanged(descriptor)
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
