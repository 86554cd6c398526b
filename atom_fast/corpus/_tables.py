"""Reads the rows of CSV and TSV files, as spreadsheets and programs save them."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from atom_fast.corpus import _settings
from atom_fast.corpus._collector import Collector
from atom_fast.corpus._headers import HeadRow, find_header, rows_of
from atom_fast.corpus._problems import Broken
from atom_fast.corpus._records import Records
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Blocks, Stream, bad_encoding

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
_HEAD_CHARACTERS = 1 << 16  # Where the header is looked for.
# Decoding never gives it. Like the stand-ins of bytes that are not UTF-8, it cannot be encoded.
_NUL = "\ud801"


def read_table(stream: Stream, settings: Settings, collector: Collector) -> None:
    limit = csv.field_size_limit(2**31 - 1)  # `_Lines` sets the limit.
    try:
        _read(stream, settings, collector)
    finally:
        csv.field_size_limit(limit)


def _read(stream: Stream, settings: Settings, collector: Collector) -> None:
    lines = _Lines(stream.decoded(settings.encoding))
    records, tally = Records(settings.fields, collector.tally), collector.tally
    head = lines.head()
    rows = rows_of(head, _DELIMITERS[collector.source.format], settings.header_line or 1)
    if not (header := find_header(head, rows, records.may_hold_text, settings.header_line)):
        if settings.header_line and head and not rows:
            raise Broken("no_text", f"no header on line {settings.header_line}")
        if rows:
            raise _no_header(rows[0].cells, records, stream.encoding)
        if len(head) == _settings.HEAD_LINES:
            raise Broken("no_text", f"no header in the first {_settings.HEAD_LINES} lines")
        return
    if header.above:
        collector.remark(f"what stands above the header on line {header.end} is left out")
    columns = _Columns(header.cells, records, stream.encoding)
    is_padded = len(header.cells) > 1 and all(name[:1] == " " for name in header.cells[1:])
    # Many programs write TSV with no quoting at all.
    may_be_unquoted = settings.quotes is None and collector.source.format == "tsv"
    reader = csv.reader(
        itertools.chain(head[header.end :], lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if settings.quotes == "text" else csv.QUOTE_MINIMAL,
        skipinitialspace=is_padded,
        strict=True,
    )
    documents: list[bytes] = []
    held = 0
    while True:
        tally.lines, lines.in_row = header.end + reader.line_num, 0
        try:
            row = next(reader, None)
        except csv.Error as error:
            if may_be_unquoted:
                raise _quotes_in_doubt("a spreadsheet's, in a broken cell") from None
            collector.reject(_bad_quote(error, header.end + reader.line_num), tally.lines + 1)
            continue
        except Broken:
            collector.add(documents)
            raise
        if row is None:
            break
        has_lines = header.end + reader.line_num > tally.lines + 1
        if may_be_unquoted and has_lines and _is_several_rows(row, header):
            raise _quotes_in_doubt("a spreadsheet's, around a cell whose lines look like rows")
        try:
            if (document := columns.text(row)) is not None:
                documents.append(document)
                held += len(document) + 100
        except Broken as problem:
            collector.reject(problem, tally.lines + 1)
        if held >= _settings.BLOCK_BYTES:
            collector.add(documents)
            documents, held = [], 0
    collector.add(documents)


def _is_several_rows(row: list[str], header: HeadRow) -> bool:
    """Whether each line of a row would be a whole row if its quotes were text."""
    delimiter, least = header.delimiter, len(header.cells) - 1
    lines = filter(None, delimiter.join(row).split("\n"))
    is_divided = delimiter == "\t" and delimiter in "".join(row)
    return is_divided and all(line.count(delimiter) >= least for line in lines)


def _quotes_in_doubt(reading: str) -> Broken:
    message = f"its quotes are either part of the text, or {reading}"
    return Broken("ambiguous_table", f"{message}: give --quotes text, or --quotes spreadsheet")


def _bad_quote(error: csv.Error, last_line: int) -> Broken:
    if "end of data" in str(error):
        return Broken("truncated", "a quote is never closed, or the file is truncated")
    message = f"bad CSV: a cell goes on after its closing quote on line {last_line}"
    return Broken("bad_csv", f'{message} (a quote inside a cell is written "")')


def _no_header(first: list[str], records: Records, encoding: str) -> Broken:
    with _encodable(encoding):
        "".join(first).encode()
    problem = records.no_text(first)
    return Broken("no_text", f"{problem.message} (the first row must name the columns)")


class _Columns:
    """Checks a row against the header, and gives its text."""

    def __init__(self, names: list[str], records: Records, encoding: str) -> None:
        self._records, self._encoding = records, encoding
        self._names = [name.strip() for name in names]
        self._places = {name: n for n, name in enumerate(self._names) if name}
        for name in filter(records.may_hold_text, self._names):
            if self._names.count(name) > 1:
                raise Broken("ambiguous_text", f"two columns have the name {name!r}")
        self._named = max(n for n, name in enumerate(self._names, 1) if name)
        self._widths: set[int] = set()

    def text(self, row: list[str]) -> bytes | None:
        """None for an empty row, and for the header of a file that was joined on."""
        if not any(map(str.strip, row)):
            return None
        starts_alike = len(row) > 1 and row[0].lstrip("\ufeff").strip() == self._names[0]
        if starts_alike and [cell.strip() for cell in row[1:]] == self._names[1:]:
            return None
        # Some programs end every row with a delimiter. In one row alone, it is a sign of a slip.
        self._widths = self._widths or {self._named, len(self._names), max(self._named, len(row))}
        if len(row) not in self._widths or any(map(str.strip, row[self._named :])):
            cells = f"{len(row)} {'cell' if len(row) == 1 else 'cells'}"
            message = f"the row has {cells}, and the header names {self._named}"
            raise Broken("bad_csv", f"{message}: quote a cell that holds a delimiter or a line end")
        record = {name: row[place] for name, place in self._places.items()}
        try:
            return self._records.from_value(record)
        except Broken:
            with _encodable(self._encoding):
                for name in filter(self._records.may_hold_text, record):
                    record[name].encode()
            raise


@contextlib.contextmanager
def _encodable(encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        is_nul = _NUL in error.object
        byte = b"\0" if is_nul else error.object[error.start].encode(errors="surrogateescape")
        raise bad_encoding(encoding, byte, 0) from None


class _Lines:
    """A file's lines, each ending in LF. `in_row` counts the characters of the open row."""

    def __init__(self, blocks: Blocks) -> None:
        self.in_row = 0
        buffered = io.BufferedReader(_Joined(blocks))
        self._text = io.TextIOWrapper(buffered, "utf-8", "surrogateescape")
        self._problem: Broken | None = None

    def head(self) -> list[str]:
        lines: list[str] = []
        try:
            for line in itertools.islice(self, _settings.HEAD_LINES):
                lines.append(line)
                if self.in_row > _HEAD_CHARACTERS:
                    break
        except Broken as problem:
            if not lines or problem.cause == "damaged":
                raise
            self._problem = problem  # It waits until the rows before it are read.
        return lines

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self._problem:
            raise self._problem
        most = _settings.MAX_RECORD_BYTES // 2  # csv holds three copies, of four bytes a character.
        line = self._text.readline(most + 1)
        if not line:
            raise StopIteration
        self.in_row += len(line)
        if self.in_row > most:
            message = (
                f"the row is over the limit of {most:,} characters, or a quote is never closed"
            )
            raise Broken("over_limit", f"{message}, so the rest of the file cannot be read")
        return line.replace("\0", _NUL)


class _Joined(io.RawIOBase):
    """Blocks as a file."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
