"""Reads the rows of a Parquet file, a few at a time."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from atom_fast._extras import import_extra
from atom_fast.corpus import _sizes
from atom_fast.corpus._collector import Collector
from atom_fast.corpus._errors import Broken
from atom_fast.corpus._records import Records, no_text, over_limit
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._sources import Source
from atom_fast.corpus._streams import Stream

_MOST_ROWS_AT_ONCE = 256


def import_pyarrow() -> Any:
    import_extra("pyarrow.parquet", "parquet", "reading Parquet")
    return import_extra("pyarrow", "parquet", "reading Parquet")


def row_group_cuts(source: Source) -> Iterator[int]:
    arrow = import_pyarrow()
    try:
        metadata = arrow.parquet.read_metadata(source.path)
    except (arrow.ArrowException, OSError, UnicodeError):
        return  # The task that reads it says why.
    cut = 0
    for start in _group_starts(metadata, source.size):
        if start - cut >= _sizes.TASK_BYTES:
            yield (cut := start)


def _group_starts(metadata: Any, size: int) -> list[int]:
    """The row groups' places, if they lay evenly in the file. Stored offsets can be wrong."""
    count = metadata.num_row_groups
    return [size * group // count for group in range(count)]


def read_parquet(
    file: BinaryIO,
    stream: Stream,
    part: range,
    settings: Settings,
    collector: Collector,
    advance: Callable[[int], None],
) -> None:
    arrow = import_pyarrow()
    with contextlib.ExitStack() as stack:
        size = collector.source.size
        if stream.compression:  # Parquet is read from its end.
            file = stack.enter_context(tempfile.TemporaryFile(dir=collector.folder))
            file.writelines(stream.raw())
        with _readable(arrow):
            table = arrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        metadata, records = table.metadata, Records(settings.field)
        columns = [name for name in records.fields if name in table.schema_arrow.names]
        groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        rows = itertools.accumulate((group.num_rows for group in groups), initial=1)
        for number, (start, row) in enumerate(
            zip(_group_starts(metadata, size), rows, strict=False)
        ):
            if start not in part:
                continue
            if not columns:
                problem = no_text(records.fields, table.schema_arrow.names)
                for skipped in range(groups[number].num_rows):
                    collector.reject(problem, row + skipped)
                continue
            for batch in _batches(arrow, table, number, columns):
                collector.add(list(_documents(batch, row, records, collector)))
                row += len(batch)
                advance(0 if stream.compression else size * len(batch) // metadata.num_rows)


@contextlib.contextmanager
def _readable(arrow: Any) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise Broken("damaged", f"the Parquet file is damaged or truncated: {reason}") from None


def _batches(arrow: Any, table: Any, group: int, columns: list[str]) -> Iterator[Any]:
    """Starts with one row, and takes more at once while they are small.

    The metadata cannot say how large rows are: a dictionary stores a repeated text once.
    """
    with _readable(arrow):
        rows = 1
        for batch in table.iter_batches(rows, [group], columns, use_threads=False):
            yield batch
            fitting = _sizes.BLOCK_BYTES * len(batch) // max(batch.nbytes, 1)
            rows = max(1, min(2 * rows, fitting, _MOST_ROWS_AT_ONCE))
            table.reader.set_batch_size(rows)


def _documents(
    batch: Any, first_row: int, records: Records, collector: Collector
) -> Iterator[bytes]:
    try:
        rows = batch.to_pylist()
    except UnicodeDecodeError:
        rows = None
    for number in range(len(batch)):
        try:
            yield _document(rows[number] if rows else None, batch, number, records)
        except Broken as problem:
            collector.reject(problem, first_row + number)


def _document(row: dict[str, Any] | None, batch: Any, number: int, records: Records) -> bytes:
    try:
        row = row or batch.slice(number, 1).to_pylist()[0]
        row = {
            name: value.decode() if type(value) is bytes else value for name, value in row.items()
        }
    except UnicodeDecodeError as error:
        raise Broken("bad_encoding", "the text is not UTF-8") from error
    document = records.from_value(row)
    if len(document) > _sizes.MAX_RECORD_BYTES:
        raise over_limit()
    return document
