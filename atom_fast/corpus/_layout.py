"""Decides which documents go in which split and shard, and in which order."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.files import whole_file
from atom_fast.corpus import _settings
from atom_fast.corpus._collector import ENTRY, task_file
from atom_fast.corpus._settings import Settings

Entries = NDArray[np.void]
Digests = NDArray[np.bytes_]
Chunks = Callable[[], Iterator[Entries]]  # Each call goes through all documents again.
Split = Literal["train", "val"]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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


def lay_out(
    folder: Path, tasks: int, documents: int, settings: Settings, *, is_stated: bool
) -> list[ShardPlan]:
    """Only de-duplication and shuffling hold something of every document at once.

    If the held-out split `is_stated` by the files' names, its documents come first.
    """

    def as_read() -> Iterator[Entries]:
        for task in range(tasks):
            yield from read_entries(task_file(folder, task, "entries"))

    chunks: Chunks = as_read
    if settings.dedupe:
        is_first = _first_of_their_kind(chunks, documents)
        chunks = functools.partial(_where, is_first, chunks)
        documents = int(np.count_nonzero(is_first))
    if settings.shuffle:
        chunks = _shuffled(chunks, documents, settings.seed)
    if is_stated:
        held = _sorted([chunk["digest"][chunk["is_held_out"]] for chunk in as_read()])
    else:
        held = _drawn(chunks, documents, settings)
    with contextlib.ExitStack() as stack:
        train, val = (
            _Shards(split, most_ids, stack.enter_context(whole_file(split_file(folder, split))))
            for split, most_ids in _most_ids(settings).items()
        )
        for chunk in chunks():
            is_held = _places(held, chunk["digest"]) >= 0
            train.extend(chunk[~is_held])
            # A stated split gains no copies from the training files.
            val.extend(chunk[chunk["is_held_out"] if is_stated else is_held])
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


def _gathered(chunks: Iterator[NDArray[Any]], whole: NDArray[Any]) -> NDArray[Any]:
    """Unlike `np.concatenate`, it never holds everything twice."""
    filled = 0
    for chunk in chunks:
        whole[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return whole


def _first_of_their_kind(chunks: Chunks, documents: int) -> NDArray[np.bool_]:
    digests = _gathered((each["digest"] for each in chunks()), np.empty(documents, ENTRY["digest"]))
    order = np.argsort(digests, kind="stable")
    digests = digests[order]
    is_first = np.ones(documents, np.bool_)
    is_first[order[1:]] = digests[1:] != digests[:-1]
    return is_first


def _where(wanted: NDArray[np.bool_], chunks: Chunks) -> Iterator[Entries]:
    for chunk in chunks():
        yield chunk[wanted[: len(chunk)]]
        wanted = wanted[len(chunk) :]


def _shuffled(chunks: Chunks, documents: int, seed: int) -> Chunks:
    order = np.argsort(_random(seed, 0, 0, documents))
    entries, step = _gathered(chunks(), np.empty(documents, ENTRY)), _settings.DOCUMENTS_AT_ONCE
    return lambda: (entries[order[start : start + step]] for start in range(0, documents, step))


def _sorted(digests: list[Digests]) -> Digests:
    return np.unique(np.concatenate(digests))


def _places(ordered: Digests, digests: Digests) -> NDArray[np.intp]:
    """Where each of `digests` stands in `ordered`, or -1."""
    if not len(ordered):
        return np.full(len(digests), -1)
    places = np.searchsorted(ordered, digests) % len(ordered)
    return np.where(ordered[places] == digests, places, -1)


def _drawn(chunks: Chunks, documents: int, settings: Settings) -> Digests:
    """The texts to hold out: those whose first copy the seed picks.

    If a pick of any copy counted, a text would be the likelier to be held out the more copies it
    has, and the held-out split would outgrow its share.
    """

    def with_picks() -> Iterator[tuple[Digests, NDArray[np.bool_]]]:
        position = 0
        for chunk in chunks():
            yield chunk["digest"], _picks(position, len(chunk), documents, settings)
            position += len(chunk)

    picked = _sorted([digests[is_pick] for digests, is_pick in with_picks()])
    copies, is_held = np.zeros(len(picked), np.int64), np.zeros(len(picked), np.bool_)
    for digests, is_pick in with_picks():
        places = _places(picked, digests)
        is_pick, places = is_pick[places >= 0], places[places >= 0]
        texts, firsts, counts = np.unique(places, return_index=True, return_counts=True)
        is_held[texts] |= is_pick[firsts] & (copies[texts] == 0)
        copies[texts] += counts
    # At least one text is held out, but never all.
    if len(picked) and not is_held.any():
        is_held[copies.argmin()] = True
    if copies[is_held].sum() == documents:
        is_held[np.where(is_held, copies, 0).argmax()] = False
    return picked[is_held]


def _picks(first: int, count: int, documents: int, settings: Settings) -> NDArray[np.bool_]:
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
