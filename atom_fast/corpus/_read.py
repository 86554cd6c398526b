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
from atom_fast.corpus._arrow import read_columns, row_group_cuts
from atom_fast.corpus._collector import Collector, Stop, collecting, task_file
from atom_fast.corpus._digests import digest_of
from atom_fast.corpus._folder import read_json, write_json
from atom_fast.corpus._inputs import Source
from atom_fast.corpus._json import read_json_document, read_json_lines
from atom_fast.corpus._problems import Broken, Problem, Tally
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Stream, end_of_next, is_plain, refuse_lfs_pointer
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


def stores_among(sources: list[Source]) -> list[Source]:
    """The files that may be read again in place."""
    least = _settings.IN_PLACE_BYTES
    return [source for source in sources if source.format == "text" and source.size >= least]


def divide(sources: list[Source], settings: Settings) -> list[list[Piece]]:
    """The tasks, each one part of a file or several whole ones."""
    tasks: list[list[Piece]] = []
    stores = {source: number for number, source in enumerate(stores_among(sources))}
    room = 0
    for source in sources:
        store = stores.get(source)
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
    return tasks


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
            cut = end_of_next(mark, file, cut + _settings.TASK_BYTES)
            if cut is not None and cut < source.size:
                yield cut


def _sure_separator(settings: Settings) -> bytes:
    """The separator, if each place where a file has its bytes is sure to end a document."""
    separator = settings.separator_bytes
    overlaps = any(separator.endswith(separator[:size]) for size in range(1, len(separator)))
    return b"" if overlaps or b"\n" in separator or b"\r" in separator else separator


class Read(NamedTuple):
    tally: Tally
    digest: str  # Of the entries, and so of the documents.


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
    def _places(self) -> list[list[Any]]:
        return [[piece.source.path, piece.start, piece.end] for piece in self.pieces]

    def earlier_result(self) -> Read | None:
        saved: dict[str, Any] | None = read_json(self._report)
        if saved is None or saved["places"] != self._places:
            return None
        examples = [Problem(*each) for each in saved["tally"]["examples"]]
        return Read(Tally(**{**saved["tally"], "examples": examples}), saved["digest"])

    def run(self, advance: Callable[[int], None]) -> Read:
        self._report.unlink(missing_ok=True)
        tally, is_disturbed = Tally(), False
        with collecting(self.folder, self.number, self.settings) as collector:
            for piece in self.pieces:
                with open(piece.source.path, "rb", buffering=0) as file:
                    with contextlib.suppress(Stop):
                        self._read_piece(file, piece, collector, advance)
                    is_disturbed |= piece.source.is_touched(file.fileno())
                tally.add(collector.tally)
                if tally.skipped and not self.settings.skip_bad:
                    break
        entries = task_file(self.folder, self.number, "entries")
        digest = digest_of(entries, 0, entries.stat().st_size).hex()
        if not is_disturbed:
            report = {"places": self._places, "digest": digest}
            write_json(self._report, {**report, "tally": dataclasses.asdict(tally)})
        return Read(tally, digest)

    def _read_piece(
        self, file: BinaryIO, piece: Piece, collector: Collector, advance: Callable[[int], None]
    ) -> None:
        source = piece.source
        collector.start_piece(source, piece.store)
        stream = Stream(file, source, piece.start, piece.end, advance)
        try:
            refuse_lfs_pointer(file, source)
            if source.format in _settings.COLUMN_FORMATS:
                part = range(piece.start, piece.end)
                read_columns(file, stream, part, self.settings, collector, advance)
            else:
                _READERS[source.format](stream, self.settings, collector)
        except NeedsCopy:
            collector.forget_piece()
            advance(piece.start - file.tell())
            self._read_piece(file, piece._replace(store=None), collector, advance)
        except Broken as problem:
            has_lines = source.format not in _settings.COLUMN_FORMATS
            line = collector.tally.lines + 1 if has_lines else None
            # A checksum vouches for all that came before it, and a table has one reading.
            if problem.cause in ("damaged", "ambiguous_table"):
                collector.forget_piece()
            collector.reject(problem, line)
