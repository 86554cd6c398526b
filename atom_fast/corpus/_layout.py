"""Decides which documents go where. Only de-duplication and shuffling hold all of them at once."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from atom_fast.corpus import _sizes
from atom_fast.corpus._collector import DIGEST_BYTES, ENTRY, task_file
from atom_fast.corpus._files import whole_file
from atom_fast.corpus._settings import Settings

Entries = NDArray[np.void]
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
    for start in range(first, end, _sizes.DOCUMENTS_AT_ONCE):
        length = min(_sizes.DOCUMENTS_AT_ONCE, end - start)
        yield np.fromfile(path, ENTRY, length, offset=start * ENTRY.itemsize)


def lay_out(folder: Path, tasks: int, documents: int, settings: Settings) -> list[ShardPlan]:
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
    for start in range(0, documents, _sizes.DOCUMENTS_AT_ONCE):
        yield entries[order[start : start + _sizes.DOCUMENTS_AT_ONCE]]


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
        name = "val.i16" if self._split == "val" else f"train_{len(self.plans):03}.i16"
        first = self.plans[-1].first + self.plans[-1].documents if self.plans else 0
        self.plans.append(ShardPlan(name, self._split, first))
