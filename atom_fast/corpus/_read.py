"""A build's first pass: divides the inputs into tasks, each of which lists its documents.

The number of workers plays no part in the division, so a build can resume with any number.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from atom_fast.corpus import _settings
from atom_fast.corpus._collector import Collector, Stop, collecting, task_file
from atom_fast.corpus._folder import read_json, write_json
from atom_fast.corpus._inputs import Source, Stream, is_plain
from atom_fast.corpus._problems import Broken, Problem, Tally
from atom_fast.corpus._records import (
    read_json_document,
    read_json_lines,
    read_parquet,
    row_group_cuts,
)
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._text import NeedsCopy, read_text

_READERS = {"text": read_text, "jsonl": read_json_lines, "json": read_json_document}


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

    def earlier_result(self) -> Tally | None:
        saved: dict[str, Any] | None = read_json(task_file(self.folder, self.number, "json"))
        if saved is None:
            return None
        return Tally(**{**saved, "examples": [Problem(*each) for each in saved["examples"]]})

    def run(self, advance: Callable[[int], None]) -> Tally:
        tally = Tally()
        with collecting(self.folder, self.number, self.settings) as collector:
            for piece in self.pieces:
                with contextlib.suppress(Stop):
                    self._read_piece(piece, collector, advance)
                tally.add(collector.tally)
                if tally.skipped and not self.settings.skip_bad:
                    break
        write_json(task_file(self.folder, self.number, "json"), dataclasses.asdict(tally))
        return tally

    def _read_piece(
        self, piece: Piece, collector: Collector, advance: Callable[[int], None]
    ) -> None:
        source = piece.source
        collector.start_piece(source, piece.store)
        with open(source.path, "rb", buffering=0) as file:
            stream = Stream(file, source, piece.start, piece.end, advance)
            try:
                if source.format == "parquet":
                    part = range(piece.start, piece.end)
                    read_parquet(file, stream, part, self.settings, collector, advance)
                else:
                    _READERS[source.format](stream, self.settings, collector)
            except NeedsCopy:
                collector.forget_piece()
                advance(piece.start - file.tell())
                self._read_piece(piece._replace(store=None), collector, advance)
            except Broken as problem:
                line = None if source.format == "parquet" else collector.tally.lines + 1
                if problem.cause == "damaged":  # A checksum vouches for all that came before it.
                    collector.forget_piece()
                collector.reject(problem, line)
            finally:
                source.check_unchanged(file.fileno())
