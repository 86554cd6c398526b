"""Reads the rows of Parquet and Arrow files, holding only a few at once."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from atom_fast._base.extras import import_extra
from atom_fast.corpus import _settings
from atom_fast.corpus._chats import names_text
from atom_fast.corpus._collector import Collector
from atom_fast.corpus._inputs import Source
from atom_fast.corpus._problems import Broken
from atom_fast.corpus._records import NeedsOtherFields, Records, over_limit
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Stream, end_of_next

# Few, as the metadata cannot say how large rows are: a dictionary stores a repeated text once.
_ROWS_AT_ONCE = 8


def import_pyarrow() -> Any:
    for module in ("pyarrow.parquet", "pyarrow.ipc", "pyarrow"):
        imported = import_extra(module, "parquet", "reading Parquet or Arrow")
    return imported


def row_group_cuts(source: Source) -> Iterator[int]:
    arrow = import_pyarrow()
    try:
        metadata = arrow.parquet.read_metadata(source.path)
    except (arrow.ArrowException, OSError, UnicodeError):
        return  # The task that reads it says why.
    cut = 0
    for start in _group_starts(metadata, source.size):
        if start - cut >= _settings.TASK_BYTES:
            yield (cut := start)


def _group_starts(metadata: Any, size: int) -> list[int]:
    """The row groups' places, if they lay evenly in the file. Stored offsets can be wrong."""
    count = metadata.num_row_groups
    return [size * group // count for group in range(count)]


def read_columns(
    file: BinaryIO,
    stream: Stream,
    part: range,
    settings: Settings,
    collector: Collector,
    advance: Callable[[int], None],
) -> None:
    """Reads only the columns that may hold the text, or starts again with more if a chat comes."""
    with _seekable(file, stream, collector) as file:
        for has_whole_records in (False, True):
            records = Records(settings.fields, collector.tally)
            records.has_whole_records = has_whole_records
            report = (lambda _: None) if stream.compression else advance
            with contextlib.suppress(NeedsOtherFields):
                if collector.source.format == "parquet":
                    return _read_parquet(file, part, records, collector, report)
                return _read_arrow(file, records, collector, report)
            collector.forget_piece()


def _read_parquet(
    file: BinaryIO,
    part: range,
    records: Records,
    collector: Collector,
    advance: Callable[[int], None],
) -> None:
    arrow, size = import_pyarrow(), collector.source.size
    with _readable(arrow, "Parquet"):
        table = arrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
    metadata = table.metadata
    if not part.start and metadata.num_row_groups and metadata.num_columns:
        last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
        start = min(last.dictionary_page_offset or size, last.data_page_offset)
        _refuse_joined(file, b"PAR1PAR1\x15", max(0, start + last.total_compressed_size), "Parquet")
    share = size / max(1, metadata.num_rows)
    rows = _Rows(records, collector, lambda count: advance(int(share * count)))
    end = 1
    for group, start in enumerate(_group_starts(metadata, size)):
        rows.number, end = end, end + metadata.row_group(group).num_rows
        if start in part and rows.number < end:
            try:
                rows.take(_group_batches(arrow, table, group, records))
            except Broken as problem:
                collector.reject(problem, rows.number, count=max(1, end - rows.number))


def _refuse_joined(file: BinaryIO, seam: bytes, start: int, format: str) -> None:
    """A reader would take the last file's footer for the first's, and see no more than one."""
    if end_of_next(seam, file, start) is not None:
        raise Broken("damaged", f"several {format} files are joined in it: give them one by one")


def _group_batches(arrow: Any, table: Any, group: int, records: Records) -> Iterator[Any]:
    columns = _columns(table.schema_arrow, records)
    with _readable(arrow, "Parquet"):
        yield from table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)


def _read_arrow(
    file: BinaryIO, records: Records, collector: Collector, advance: Callable[[int], None]
) -> None:
    arrow, position = import_pyarrow(), 0

    def report(_: int) -> None:
        nonlocal position
        before, position = position, file.tell()
        advance(position - before)

    rows = _Rows(records, collector, report)
    size, is_stream = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), 6, 0) != b"ARROW1"
    if not is_stream:
        _refuse_joined(file, b"ARROW1ARROW1\0\0", 0, "Arrow")
    file.seek(0)
    rows.take(_ipc_batches(arrow, file, records, is_stream=is_stream))
    while is_stream and file.tell() < size:  # Streams may follow one another.
        rows.take(_ipc_batches(arrow, file, records, is_stream=True))


def _ipc_batches(arrow: Any, file: BinaryIO, records: Records, *, is_stream: bool) -> Iterator[Any]:
    """`datasets` writes the stream form, and Feather is the file form."""
    open_reader = arrow.ipc.open_stream if is_stream else arrow.ipc.open_file
    with _readable(arrow, "Arrow"):
        reader = open_reader(file, options=arrow.ipc.IpcReadOptions(use_threads=False))
        columns = _columns(reader.schema, records)
        for whole in (
            reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        ):
            batch = whole.select(columns)
            batch.validate(full=True)  # Nothing else checks the offsets that the file gives.
            if batch.get_total_buffer_size() <= _settings.BLOCK_BYTES:
                yield batch
                continue
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield batch.slice(start, _ROWS_AT_ONCE)


def _columns(schema: Any, records: Records) -> list[str]:
    columns = list(filter(records.may_hold_text, schema.names))
    if not columns:
        raise records.no_text(schema.names)
    if records.has_whole_records:
        columns += (
            column.name
            for column in schema
            if column.name in records.preamble
            or (
                not (records.is_named or records.may_hold_text(column.name))
                and (names_text(column.name) or _holds_strings(column.type))
            )
        )
    if len(set(columns)) < len(columns):
        raise Broken("ambiguous_text", f"two columns have one name, among {columns!r:.200}")
    return columns


def _holds_strings(kind: Any) -> bool:
    if kind.num_fields:
        return any(_holds_strings(kind.field(n).type) for n in range(kind.num_fields))
    return _is_json(kind) or "string" in str(kind)


@contextlib.contextmanager
def _seekable(file: BinaryIO, stream: Stream, collector: Collector) -> Iterator[BinaryIO]:
    if not stream.compression:
        yield file
        return
    with tempfile.TemporaryFile(dir=collector.folder) as unpacked:
        unpacked.writelines(stream.raw())
        unpacked.flush()
        yield unpacked


@contextlib.contextmanager
def _readable(arrow: Any, format: str) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise Broken("damaged", f"the {format} file is damaged or truncated: {reason}") from None


class _Rows:
    """Turns batches of rows into documents. `number` is that of the next row."""

    def __init__(self, records: Records, collector: Collector, done: Callable[[int], None]) -> None:
        self.number = 1
        self._records, self._collector, self._done = records, collector, done
        self._with_json: dict[str, Any] | None = None  # Columns, and their types.

    def take(self, batches: Iterable[Any]) -> None:
        documents, held = [], 0
        try:
            for row in self._each(batches):
                try:
                    documents.append(self._document(row))
                    held += len(documents[-1]) + 100
                except Broken as problem:
                    self._collector.reject(problem, self.number)
                self.number += 1
                if held >= _settings.BLOCK_BYTES:
                    self._collector.add(documents)
                    self._done(len(documents))
                    documents, held = [], 0
        except Broken:
            self._collector.add(documents)
            raise
        self._collector.add(documents)

    def _each(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Each as a dict, or still as a batch of one if it is large or cannot be converted."""
        self._with_json = None
        for batch in batches:
            if self._with_json is None:
                self._with_json = {f.name: f.type for f in batch.schema if _holds_json(f.type)}
            rows, most = None, _settings.BLOCK_BYTES
            if batch.get_total_buffer_size() <= most or batch.nbytes <= most:
                with contextlib.suppress(ValueError, OverflowError):
                    rows = batch.to_pylist()
            yield from rows or (batch.slice(row, 1) for row in range(len(batch)))

    def _document(self, row: Any) -> bytes:
        try:
            if not isinstance(row, dict):
                if row.nbytes > _settings.MAX_RECORD_BYTES + 1024:  # With room for Arrow's offsets.
                    raise over_limit()
                row = row.to_pylist()[0]
            for name, value in row.items():
                if type(value) is bytes:
                    if self._is_needed(name, row):
                        row[name] = value.decode()
                elif self._with_json and name in self._with_json:
                    row[name] = _parsed(value, self._with_json[name])
            document = self._records.from_value(row)
        except UnicodeDecodeError:
            raise Broken("bad_encoding", "the text is not UTF-8") from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise Broken("no_text", f"no text in the row: {error}") from None
        if len(document) > _settings.MAX_RECORD_BYTES:
            raise over_limit()
        return document

    def _is_needed(self, name: str, row: dict[str, Any]) -> bool:
        """A column such as `Content` beside a filled `text` may hold any bytes."""
        records = self._records
        if records.joins or name in records.fields or name in records.preamble:
            return True
        return records.may_hold_string(name) and not any(map(row.get, records.fields))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: Any) -> bool:
    """`datasets` stores messages whose keys or types differ as JSON."""
    return _is_json(kind) or any(_holds_json(kind.field(n).type) for n in range(kind.num_fields))


def _parsed(value: Any, kind: Any) -> Any:
    if isinstance(value, list):
        return [_parsed(item, kind.field(0).type) for item in value]
    if isinstance(value, dict):
        return {key: _parsed(item, kind.field(key).type) for key, item in value.items()}
    return json.loads(value) if value is not None and _is_json(kind) else value
