"""Turns the records of JSON Lines, JSON and Parquet into documents, holding only a few at once."""

import codecs
import contextlib
import io
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from atom_fast._base.extras import import_extra
from atom_fast.corpus import _settings
from atom_fast.corpus._collector import Collector
from atom_fast.corpus._inputs import Blocks, Source, Stream, bad_encoding, count_lines
from atom_fast.corpus._problems import Broken
from atom_fast.corpus._settings import Settings

TEXT_FIELDS = ("text", "content", "messages")
# Python's parser builds everything, so it gets only records that fit in memory that way.
_MOST_VALUES_TO_BUILD, _MOST_BYTES_TO_BUILD = 1_000_000, 16 << 20
_NOTHING = (msgspec.Raw(), msgspec.Raw(b"null"))
_ARRAY_HINT = " (if the file is one array, use --format json)"

_SPREAD_OBJECT = re.compile(rb"\{([^\n]*[,:\[{])?[ \t\r]*\n")  # Its first line goes on.
_IS_STRUCTURE = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

# Few, as the metadata cannot say how large rows are: a dictionary stores a repeated text once.
_ROWS_AT_ONCE = 8


class _Part(msgspec.Struct):
    text: str


class _Message(msgspec.Struct):
    content: str | list[_Part]
    role: str | None = None


_Text = str | list[_Message]
_decode_text = msgspec.json.Decoder(_Text).decode


def over_limit() -> Broken:
    limit = f"{_settings.MAX_RECORD_BYTES / 2**20:g} MiB"
    return Broken("over_limit", f"the record is over the limit of {limit} for one document")


def no_text(wanted: Iterable[str], present: Iterable[str]) -> Broken:
    message = f"no text field {' or '.join(map(repr, wanted))} among {list(present)!r:.200}"
    return Broken("no_text", f"{message}: name the field with --field")


class Records:
    """Finds the text in one record of JSON or Parquet."""

    def __init__(self, field: str | None, encoding: str = "utf-8") -> None:
        self.fields = TEXT_FIELDS if field is None else (field,)
        self._encoding = encoding
        # Other fields are passed over, not built: they can take thirty times their size.
        names = {f"field_{number}": name for number, name in enumerate(self.fields)}
        members = [(name, msgspec.Raw, msgspec.Raw()) for name in names]
        shape: Any = msgspec.defstruct("Record", members, rename=names)
        self._decode = msgspec.json.Decoder(shape | str).decode

    def from_json(self, record: bytes | bytearray) -> bytes:
        if not record.isascii():
            try:
                record.decode()
            except UnicodeDecodeError as error:
                raise bad_encoding(self._encoding, record, error.start) from None
        try:
            found = self._decode(record)
            if isinstance(found, str):
                return found.encode()
            values = [value for value in msgspec.structs.astuple(found) if value not in _NOTHING]
            if len(values) == 1:
                return _render(_decode_text(values[0]))
            cause = Broken("no_text", "the record needs exactly one text field: use --field")
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError as error:
            cause = Broken("bad_json", f"bad JSON: {error}")
        values_at_most = sum(map(record.count, b",[{"))
        if values_at_most > _MOST_VALUES_TO_BUILD or len(record) > _MOST_BYTES_TO_BUILD:
            raise cause
        return self.from_value(self._parse_slowly(record))

    def from_value(self, record: Any) -> bytes:
        if not isinstance(record, str | dict):
            message = f"no text: a record must be an object or a string, not {record!r:.40}"
            raise Broken("no_text", message + _ARRAY_HINT * isinstance(record, list))
        try:
            return record.encode() if isinstance(record, str) else self._text_of(record)
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            raise Broken("lone_surrogate", f"the text has a lone surrogate, {half}") from None

    def _text_of(self, record: dict[str, Any]) -> bytes:
        texts: dict[str, bytes] = {}
        for name in self.fields:
            if record.get(name) is None:
                continue
            try:
                texts[name] = _render(msgspec.convert(record[name], _Text))
            except msgspec.ValidationError as error:
                message = f"no text in the field {name!r}: {error} (--field chooses another)"
                raise Broken("no_text", message) from None
        if not texts:
            raise no_text(self.fields, (name for name in record if record[name] is not None))
        if len(set(texts.values()) - {b""}) > 1:
            names = " and ".join(map(repr, texts))
            raise Broken("ambiguous_text", f"{names} each hold a text: choose one with --field")
        return max(texts.values())

    def _parse_slowly(self, record: bytes | bytearray) -> Any:
        """Python's parser says where JSON is broken, and takes the NaN that Python writes."""
        try:
            # Files that were joined keep their marks.
            return json.loads(record.removeprefix(codecs.BOM_UTF8).decode())
        except RecursionError:
            raise _too_deep() from None
        except json.JSONDecodeError as error:
            if error.doc.startswith("\0", error.pos):
                raise bad_encoding(self._encoding, record, record.index(0)) from None
            place = error.doc[error.pos : error.pos + 30]
            message = f"bad JSON: {error.msg.removesuffix(' at')}"
            message += f" at {place!r}" if place else " at the end of the record"
            message += _ARRAY_HINT * record.startswith(b"[")
            raise Broken("bad_json", message, error.lineno - 1) from None
        except ValueError as error:
            raise Broken("bad_json", f"bad JSON: {error}") from None


def _too_deep() -> Broken:
    return Broken("over_limit", "the record is nested too deeply")


def _render(text: _Text) -> bytes:
    """Joins bytes, not strings: one emoji would make every copy of a string four times as large."""
    return text.encode() if isinstance(text, str) else b"\n".join(map(_line, text))


def _line(message: _Message) -> bytes:
    content = message.content
    parts = [content] if isinstance(content, str) else [part.text for part in content]
    text = b"\n".join(map(str.encode, parts))
    return text if message.role is None else b"%s: %s" % (message.role.encode(), text)


def read_json_lines(stream: Stream, settings: Settings, collector: Collector) -> None:
    blocks = stream.decoded(settings.encoding)
    _read_lines(blocks, _Items(Records(settings.field, stream.encoding), collector))


def read_json_document(stream: Stream, settings: Settings, collector: Collector) -> None:
    blocks = stream.decoded(settings.encoding)
    items = _Items(Records(settings.field, stream.encoding), collector)
    head = b""
    for block in blocks:
        text = head + block
        head = text.lstrip()
        collector.tally.lines += count_lines(text[: len(text) - len(head)])
        if head.startswith(b"[") or b"\n" in head or len(head) > _settings.BLOCK_BYTES + 4096:
            break
    if head.startswith(b"["):
        _read_array(itertools.chain([head[1:]], blocks), items)
    elif _SPREAD_OBJECT.match(head):
        _read_objects(itertools.chain([head], blocks), items)
    else:
        _read_lines(itertools.chain([head], blocks), items)


class _Items:
    """Turns records into documents. One record is always open."""

    def __init__(self, records: Records, collector: Collector) -> None:
        self._records, self._collector = records, collector
        self._open: bytearray | None = bytearray()  # None once it is over the limit.
        self._line = 0  # Where the open record starts.

    def take(self, parts: list[bytes], *, after_commas: bool = False) -> None:
        """A record ends between each part and the next."""
        *ended, last = parts
        documents: list[bytes] = []
        for part in ended:
            self._extend(part)
            record, self._open = self._open, bytearray()
            if record:
                self._parse(record, self._line, documents)
            elif record is not None and after_commas:
                self._collector.reject(Broken("bad_json", "bad JSON: a stray comma"), self._line)
        self._extend(last)
        self._collector.add(documents)

    def take_lines(self, lines: list[bytes]) -> None:
        """Whole records, while none is open."""
        documents: list[bytes] = []
        for number, line in enumerate(lines, self._collector.tally.lines + 1):
            if len(line.lstrip()) - 1 > _settings.MAX_RECORD_BYTES:
                self._collector.reject(over_limit(), number)
            elif not line.isspace():
                self._parse(line, number, documents)
        self._collector.tally.lines += len(lines)
        self._collector.add(documents)

    def _parse(self, record: bytes | bytearray, line: int, documents: list[bytes]) -> None:
        try:
            documents.append(self._records.from_json(record))
        except Broken as problem:
            if more := record.rstrip().count(b"\n"):
                problem.message += f" (lines {line} to {line + more})"
            problem.lines_in = min(problem.lines_in, more)
            self._collector.reject(problem, line)

    def take_last_if_whole(self) -> None:
        if self._open:
            with contextlib.suppress(Broken):
                self._collector.add([self._records.from_json(self._open)])

    def _extend(self, part: bytes) -> None:
        tally = self._collector.tally
        line_ends = count_lines(part) if b"\n" in part else 0
        if self._open is not None and not self._open:
            text = part.lstrip()
            self._line = tally.lines + 1 + part.count(b"\n", 0, len(part) - len(text))
            part = text
        tally.lines += line_ends
        if self._open is not None:
            self._open += part
            if len(self._open) - self._open.endswith(b"\n") > _settings.MAX_RECORD_BYTES:
                self._open = None
                self._collector.reject(over_limit(), self._line)


def _read_lines(blocks: Blocks, items: _Items) -> None:
    for block in blocks:
        start = block.find(b"\n") + 1
        end = block.rfind(b"\n") + 1
        if start:
            items.take([block[:start], b""])
            items.take_lines(io.BytesIO(block[start:end]).readlines())  # Faster than split.
        items.take([block[end:]])
    items.take([b"", b""])


def _read_objects(blocks: Blocks, items: _Items) -> None:
    """Objects that are spread over lines, one after another."""
    structure = _Structure(depth=0)
    for block in blocks:
        positions, _, depths = structure.scan(block)
        edges = [0, *(positions[depths == 0] + 1).tolist(), len(block)]
        items.take([block[start:end] for start, end in itertools.pairwise(edges)])
    items.take([b"", b""])


def _read_array(blocks: Blocks, items: _Items) -> None:
    """From just after the opening bracket."""
    structure = _Structure(depth=1)
    for block in blocks:
        positions, marks, depths = structure.scan(block)
        end = positions[depths == 0][:1].tolist()
        commas = positions[(marks == ord(",")) & (depths == 1) & (positions < min([*end, 2**62]))]
        edges = itertools.pairwise([-1, *commas.tolist(), *(end or [len(block)])])
        items.take([block[start + 1 : stop] for start, stop in edges], after_commas=True)
        if end:
            items.take([b"", b""])
            for rest in itertools.chain([block[end[0] :].removeprefix(b"]")], blocks):
                if stray := rest.lstrip():
                    lines = count_lines(rest[: -len(stray)])
                    raise Broken("bad_json", "bad JSON: the file goes on after its array", lines)
                items.take([rest])
            return
    items.take_last_if_whole()
    raise Broken("truncated", "bad JSON: the array is truncated, or a quote or bracket is unpaired")


class _Structure:
    """Follows strings and nesting from block to block.

    The streaming parsers do not serve for arrays: they give no line numbers, cannot go on after a
    broken item, and replace lone surrogates silently. So only the commas are found here, and each
    item is then parsed as a line would be.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._in_string = False
        self._escaping = False

    def scan(self, block: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint8], NDArray[np.int64]]:
        """Each bracket and comma outside strings: its position, its byte, the depth after it."""
        if block:
            block = b"_" + block[1:] if self._escaping else block
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._escaping = block.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(block.translate(_IS_STRUCTURE), np.bool_))
        marks = np.frombuffer(block, np.uint8)[positions]
        is_quote = marks == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ self._in_string
        self._in_string ^= bool(np.count_nonzero(is_quote) % 2)
        outside = ~(in_string | is_quote)
        positions, marks = positions[outside], marks[outside]
        depths = self._depth + np.cumsum(_DEPTH_STEP[marks], dtype=np.int64)
        depths -= np.minimum.accumulate(np.minimum(depths, 0))  # Past a stray closing bracket.
        self._depth = int(depths[-1]) if len(depths) else self._depth
        return positions, marks, depths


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
        if start - cut >= _settings.TASK_BYTES:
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
                    if held >= _settings.BLOCK_BYTES:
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
            if batch.get_total_buffer_size() <= _settings.BLOCK_BYTES:
                with contextlib.suppress(ValueError, OverflowError):
                    rows = batch.to_pylist()
            yield from rows or (batch.slice(row, 1) for row in range(len(batch)))


def _document(row: Any, records: Records) -> bytes:
    try:
        if not isinstance(row, dict):
            if row.nbytes > _settings.MAX_RECORD_BYTES + 1024:  # With room for Arrow's offsets.
                raise over_limit()
            row = row.to_pylist()[0]
        row = {name: each.decode() if type(each) is bytes else each for name, each in row.items()}
    except UnicodeDecodeError:
        raise Broken("bad_encoding", "the text is not UTF-8") from None
    except (ValueError, OverflowError) as error:
        raise Broken("no_text", f"no text in the row: {error}") from None
    document = records.from_value(row)
    if len(document) > _settings.MAX_RECORD_BYTES:
        raise over_limit()
    return document
