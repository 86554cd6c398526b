"""The first kind of task: reads some pieces of the inputs, and lists their documents."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from atom_fast.corpus._collector import Collector, Stop, collecting, task_file
from atom_fast.corpus._errors import Broken
from atom_fast.corpus._files import read_json, write_json
from atom_fast.corpus._json import read_json_document, read_json_lines
from atom_fast.corpus._parquet import read_parquet
from atom_fast.corpus._pieces import Piece
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Stream
from atom_fast.corpus._tally import Problem, Tally
from atom_fast.corpus._text import NeedsCopy, read_text

_READERS = {"text": read_text, "jsonl": read_json_lines, "json": read_json_document}


@dataclasses.dataclass(frozen=True)
class ReadTask:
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
