"""Cuts JSON Lines and JSON into records, holding only a few at once."""

import contextlib
import io
import itertools
import re

import numpy as np
from numpy.typing import NDArray

from atom_fast.corpus import _settings
from atom_fast.corpus._collector import Collector
from atom_fast.corpus._problems import Broken
from atom_fast.corpus._records import Records, over_limit
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Blocks, Stream, count_lines

_SPREAD_OBJECT = re.compile(rb"\{([^\n]*[,:\[{])?[ \t\r]*\n")  # Its first line goes on.
_IS_STRUCTURE = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def read_json_lines(stream: Stream, settings: Settings, collector: Collector) -> None:
    blocks = stream.decoded(settings.encoding)
    _read_lines(
        blocks, _Items(Records(settings.fields, collector.tally, stream.encoding), collector)
    )


def read_json_document(stream: Stream, settings: Settings, collector: Collector) -> None:
    blocks = stream.decoded(settings.encoding)
    items = _Items(Records(settings.fields, collector.tally, stream.encoding), collector)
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
