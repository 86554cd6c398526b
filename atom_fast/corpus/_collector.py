"""Notes where each document's text lies and how many ids it makes. The order comes later."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._base.files import whole_file
from atom_fast.corpus import _settings
from atom_fast.corpus._inputs import Source
from atom_fast.corpus._problems import Broken, Problem, Tally
from atom_fast.corpus._settings import Settings

# A store is an input that is read again in place, or, below zero, the copy made by task -1 - store.
ENTRY = np.dtype(
    [
        ("store", "<i4"),
        ("offset", "<i8"),
        ("length", "<i8"),
        ("ids", "<i8"),
        ("digest", "S16"),  # The start of the text's SHA-256.
        ("is_held_out", "?"),  # By its file's name.
    ]
)
_START = np.zeros(1, np.int64)


class Stop(Exception):
    """The tally has a problem, and the build is not one that skips them."""


def lengths_of(documents: list[bytes]) -> NDArray[np.int64]:
    return np.fromiter(map(len, documents), np.int64, len(documents))


def task_file(folder: Path, task: int, kind: str) -> Path:
    return folder / f"read_{task}.{kind}"


def id_stream(settings: Settings) -> _native.IdStream:
    return _native.IdStream(settings.max_span_bytes, settings.pack_mode == "eager")


@contextlib.contextmanager
def collecting(folder: Path, task: int, settings: Settings) -> Iterator["Collector"]:
    with contextlib.ExitStack() as stack:
        paths = (task_file(folder, task, kind) for kind in ("text", "entries"))
        files = [stack.enter_context(whole_file(path)) for path in paths]
        yield Collector(folder, task, settings, files)


class Collector:
    """Takes the documents of one task, piece by piece. `tally` is the current piece's."""

    source: Source
    tally: Tally

    def __init__(self, folder: Path, task: int, settings: Settings, files: list[BinaryIO]) -> None:
        self.folder = folder
        self._settings, self._files = settings, files
        self._copy, self._entries = files
        self._own_store = self._store = -1 - task
        self._whole = id_stream(settings)

    @property
    def in_place(self) -> bool:
        return self._store >= 0

    def start_piece(self, source: Source, store: int | None) -> None:
        self.source, self.tally = source, Tally()
        self._store = self._own_store if store is None else store
        self._marks = [file.tell() for file in self._files]

    def forget_piece(self) -> None:
        for file, mark in zip(self._files, self._marks, strict=True):
            file.seek(mark)
            file.truncate()
        self.tally = Tally()

    def remark(self, message: str) -> None:
        self.tally.remarks.append(f"{self.source.path}: {message}")

    def reject(self, problem: Broken, line: int | None, count: int = 1) -> None:
        unit = "row" if self.source.format in _settings.COLUMN_FORMATS else "line"
        line = None if line is None else line + problem.lines_in
        self.tally.note(
            Problem(problem.cause, self.source.path, line, problem.message, unit), count
        )
        if not self._settings.skip_bad:
            raise Stop

    def add(self, documents: list[bytes], offsets: NDArray[np.int64] | None = None) -> None:
        """Whole documents. `offsets` are their places in the file, if it is read in place."""
        lengths = lengths_of(documents)
        kept = lengths >= max(self._settings.min_bytes, 1)
        empty = int(np.count_nonzero(lengths == 0))
        self.tally.empty += empty
        self.tally.too_short += len(kept) - int(np.count_nonzero(kept)) - empty
        if not kept.any():
            return
        if not kept.all():
            documents, lengths = list(itertools.compress(documents, kept.tolist())), lengths[kept]
        text, ends = b"".join(documents), np.cumsum(lengths)
        entries = np.empty(len(documents), ENTRY)
        entries["store"], entries["length"] = self._store, lengths
        entries["ids"] = self._whole.count(text, ends - lengths, ends, True)
        entries["digest"] = [hashlib.sha256(document).digest() for document in documents]
        entries["is_held_out"] = self.source.is_held_out
        if self.in_place and offsets is not None:
            entries["offset"] = offsets[kept]
        else:
            entries["offset"] = self._copy.tell() + ends - lengths
            self._copy.write(text)
        self._entries.write(entries.tobytes())
        self.tally.documents += len(documents)

    def open(self, offset: int) -> None:
        """Starts a document that comes in parts. One that is never closed is left out."""
        self._offset = offset if self.in_place else self._copy.tell()
        self._length = self._ids = 0
        self._stream, self._hash = id_stream(self._settings), hashlib.sha256()

    def extend(self, text: bytes) -> None:
        self._length += len(text)
        self._ids += int(self._stream.count(text, _START, _START + len(text), False)[0])
        if self._stream.pending > _settings.MAX_PENDING_BYTES:
            limit = f"{_settings.MAX_PENDING_BYTES / 2**20:g} MiB"
            raise Broken("over_limit", f"over the limit of {limit} with no whole character")
        self._hash.update(text)
        if not self.in_place:
            self._copy.write(text)

    def close(self) -> None:
        if self._length < self._settings.min_bytes:
            self.tally.too_short += 1
            return
        ids = self._ids + int(self._stream.count(b"", _START, _START, True)[0])
        place = self._store, self._offset, self._length
        entry = np.array((*place, ids, self._hash.digest(), self.source.is_held_out), ENTRY)
        self._entries.write(entry.tobytes())
        self.tally.documents += 1
