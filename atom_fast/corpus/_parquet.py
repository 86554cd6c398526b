"""Reads the rows of a Parquet file, a few at a time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from atom_fast._base.extras import import_extra
from atom_fast.corpus import _sizes
from atom_fast.corpus._collector import Collector
from atom_fast.corpus._errors import Broken
from atom_fast.corpus._records import Records, no_text, over_limit
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._sources import Source
from atom_fast.corpus._streams import Stream

# Few, as the metadata cannot say how large rows are: a dictionary stores a repeated text once.
_ROWS_AT_ONCE = 8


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
        end = 1
        for group, start in enumerate(_group_starts(metadata, size)):
            row, end = end, end + metadata.row_group(group).num_rows
            if start not in part:
                continue
            documents, held = [], 0
            try:
                for value in _rows(arrow, table, group, records):
                    try:
                        documents.append(_document(value, records))
                        held += len(documents[-1]) + 100
                    except Broken as problem:
                        collector.reject(problem, row)
                    row += 1
                    if held >= _sizes.BLOCK_BYTES:
                        collector.add(documents)
                        advance(
                            0 if stream.compression else size * len(documents) // metadata.num_rows
                        )
                        documents, held = [], 0
            except Broken as problem:
                collector.reject(problem, row, count=max(1, end - row))
            collector.add(documents)


@contextlib.contextmanager
def _readable(arrow: Any) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise Broken("damaged", f"the Parquet file is damaged or truncated: {reason}") from None


def _rows(arrow: Any, table: Any, group: int, records: Records) -> Iterator[Any]:
    """Each as a dict, or still as a batch of one if it is large or cannot be converted."""
    columns = [name for name in records.fields if name in table.schema_arrow.names]
    if not columns and table.metadata.row_group(group).num_rows:
        raise no_text(records.fields, table.schema_arrow.names)
    with _readable(arrow):
        for batch in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
            rows = None
            if batch.get_total_buffer_size() <= _sizes.BLOCK_BYTES:
                with contextlib.suppress(ValueError, OverflowError):
                    rows = batch.to_pylist()
            yield from rows or (batch.slice(row, 1) for row in range(len(batch)))


def _document(row: Any, records: Records) -> bytes:
    try:
        if not isinstance(row, dict):
            if row.nbytes > _sizes.MAX_RECORD_BYTES + 1024:  # With room for Arrow's offsets.
                raise over_limit()
            row = row.to_pylist()[0]
        row = {name: each.decode() if type(each) is bytes else each for name, each in row.items()}
    except UnicodeDecodeError:
        raise Broken("bad_encoding", "the text is not UTF-8") from None
    except (ValueError, OverflowError) as error:
        raise Broken("no_text", f"no text in the row: {error}") from None
    document = records.from_value(row)
    if len(document) > _sizes.MAX_RECORD_BYTES:
        raise over_limit()
    return document
