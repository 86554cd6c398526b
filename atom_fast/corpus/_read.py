"""A build's first pass: divides the inputs into tasks, each of which lists its documents.

The number of workers plays no part in the division, so a build can resume with any number.
"""

import contextlib
import dataclasses
import hashlib
import uuid
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from atom_fast.corpus import _settings
from atom_fast.corpus._arrow import read_arrow, read_parquet, row_group_cuts
from atom_fast.corpus._collector import KINDS, Collector, Stop, collecting, task_file
from atom_fast.corpus._folder import read_json, write_json
from atom_fast.corpus._inputs import Source
from atom_fast.corpus._json import read_json_document, read_json_lines
from atom_fast.corpus._problems import Broken, Problem, Tally
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Stream, is_plain, refuse_lfs_pointer
from atom_fast.corpus._tables import read_table
from atom_fast.corpus._text import NeedsCopy, read_text

_READERS = {
    "text": read_text,
    "jsonl": read_json_lines,
    "json": read_json_document,
    "csv": read_table,
    "tsv": read_table,
}


class Piece(NamedTuple):
    """Bytes [start, end) of a file. In Parquet they stand for the row groups that begin there."""

    source: Source
    start: int
    end: int
    store: int | None  # The file's number among those that may be read again in place.


def divide(sources: list[Source], settings: Settings) -> tuple[list[list[Piece]], list[Source]]:
    """The tasks, each one part of a file or several whole ones, and the possible stores."""
    tasks: list[list[Piece]] = []
    stores: list[Source] = []
    room = 0
    for source in sources:
        store = None
        if source.format == "text" and source.size >= _settings.IN_PLACE_BYTES:
            store = len(stores)
            stores.append(source)
        if source.size > _settings.TASK_BYTES:
            edges = [0, *_cuts(source, settings), source.size]
            tasks += ([Piece(source, start, end, store)] for start, end in pairwise(edges))
            room = 0
            continue
        if source.size >= room or len(tasks[-1]) == _settings.TASK_FILES:
            tasks.append([])
            room = _settings.TASK_BYTES
        tasks[-1].append(Piece(source, 0, source.size, store))
        room -= source.size
    return tasks, stores


def _cuts(source: Source, settings: Settings) -> Iterator[int]:
    if source.format == "parquet":
        yield from row_group_cuts(source)
        return
    mark = {"jsonl": b"\n", "text": _sure_separator(settings)}.get(source.format)
    with open(source.path, "rb") as file:
        if not mark or not is_plain(file, source, settings):
            return
        cut: int | None = 0
        while cut is not None:
            cut = _end_of_next(mark, file, cut + _settings.TASK_BYTES)
            if cut is not None and cut < source.size:
                yield cut


def _sure_separator(settings: Settings) -> bytes:
    """The separator, if each place where a file has its bytes is sure to end a document."""
    separator = settings.separator_bytes
    overlaps = any(separator.endswith(separator[:size]) for size in range(1, len(separator)))
    return b"" if overlaps or b"\n" in separator or b"\r" in separator else separator


def _end_of_next(mark: bytes, file: BinaryIO, start: int) -> int | None:
    while True:
        file.seek(start)
        window = file.read(_settings.BLOCK_BYTES + len(mark))
        if (found := window.find(mark)) >= 0:
            return start + found + len(mark)
        if len(window) <= len(mark):
            return None
        start += _settings.BLOCK_BYTES


@dataclasses.dataclass(frozen=True)
class ReadTask:
    """Reads some pieces of the inputs, and lists their documents."""

    folder: Path
    settings: Settings
    number: int
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces)

    @property
    def _report(self) -> Path:
        return task_file(self.folder, self.number, "json")

    @property
    def _status_times(self) -> list[int]:
        return [piece.source.changed for piece in self.pieces]

    def edition(self) -> str:
        """Of a task that has run. It changes whenever the task's documents may have changed."""
        return str(read_json(self._report)["edition"])

    def earlier_result(self) -> Tally | None:
        """None after a chmod too: only reading tells that from an edit whose time was set back."""
        saved: dict[str, Any] | None = read_json(self._report)
        if saved is None or saved["status_times"] != self._status_times:
            return None
        examples = [Problem(*each) for each in saved["tally"]["examples"]]
        return Tally(**{**saved["tally"], "examples": examples})

    def run(self, advance: Callable[[int], None]) -> Tally:
        earlier = read_json(self._report)
        is_copied = all(piece.store is None for piece in self.pieces)
        before = self._digest() if earlier and is_copied else None
        self._report.unlink(missing_ok=True)
        tally = self._read(advance)
        edition = earlier["edition"] if before and before == self._digest() else uuid.uuid4().hex
        report = {"edition": edition, "status_times": self._status_times}
        write_json(self._report, {**report, "tally": dataclasses.asdict(tally)})
        return tally

    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for kind in KINDS:
            with task_file(self.folder, self.number, kind).open("rb") as file:
                while block := file.read(_settings.BLOCK_BYTES):
                    digest.update(block)
        return digest.digest()

    def _read(self, advance: Callable[[int], None]) -> Tally:
        tally = Tally()
        with collecting(self.folder, self.number, self.settings) as collector:
            for piece in self.pieces:
                with contextlib.suppress(Stop):
                    self._read_piece(piece, collector, advance)
                tally.add(collector.tally)
                if tally.skipped and not self.settings.skip_bad:
                    break
        return tally

    def _read_piece(
        self, piece: Piece, collector: Collector, advance: Callable[[int], None]
    ) -> None:
        source = piece.source
        collector.start_piece(source, piece.store)
        with open(source.path, "rb", buffering=0) as file:
            stream = Stream(file, source, piece.start, piece.end, advance)
            try:
                refuse_lfs_pointer(file, source)
                if source.format == "arrow":
                    read_arrow(file, stream, self.settings, collector, advance)
                elif source.format == "parquet":
                    part = range(piece.start, piece.end)
                    read_parquet(file, stream, part, self.settings, collector, advance)
                else:
                    _READERS[source.format](stream, self.settings, collector)
            except NeedsCopy:
                collector.forget_piece()
                advance(piece.start - file.tell())
                self._read_piece(piece._replace(store=None), collector, advance)
            except Broken as problem:
                has_lines = source.format not in _settings.COLUMN_FORMATS
                line = collector.tally.lines + 1 if has_lines else None
                if problem.cause == "damaged":  # A checksum vouches for all that came before it.
                    collector.forget_piece()
                collector.reject(problem, line)
            finally:
                source.check_unchanged(file.fileno())
