"""Cuts a text file into documents, of any length, a block at a time."""

import codecs
import itertools

import numpy as np

from atom_fast.corpus import _settings
from atom_fast.corpus._collector import Collector, lengths_of
from atom_fast.corpus._problems import Broken
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._streams import Blocks, Stream, bad_encoding, count_lines


class NeedsCopy(Exception):
    """Cleaning changes the file's bytes, so its documents cannot be read again in place."""


def read_text(stream: Stream, settings: Settings, collector: Collector) -> None:
    blocks = stream.raw() if settings.keep_bytes else stream.decoded(settings.encoding)
    if collector.in_place and not stream.is_plain:
        raise NeedsCopy
    if not settings.keep_bytes:
        blocks = _without_crlf(blocks, collector.in_place)
        if settings.separator_bytes.endswith(b"\n"):  # It may be the file's last line.
            blocks = _ending_in_newline(blocks)
    documents = _Documents(stream, settings, collector)
    separator, held = settings.separator_bytes, b""
    for block in blocks:
        if not separator:
            documents.extend(block)
            continue
        *whole, last = (held + block).split(separator)
        if whole:
            documents.extend(whole[0])
            documents.separate()
            documents.add(whole[1:])
        sure = max(0, len(last) - len(separator) + 1)
        documents.extend(last[:sure])
        held = last[sure:]
    documents.extend(held)
    documents.finish()


def _without_crlf(blocks: Blocks, in_place: bool) -> Blocks:
    held = b""
    for block in blocks:
        if held or b"\r" in block:
            if in_place:
                raise NeedsCopy
            block = (held + block).replace(b"\r\n", b"\n")
            block, held = (block[:-1], b"\r") if block.endswith(b"\r") else (block, b"")
        yield block
    yield held


def _ending_in_newline(blocks: Blocks) -> Blocks:
    last = b""
    for last in filter(None, blocks):
        yield last
    if not last.endswith(b"\n"):
        yield b"\n"


def _first_fault(text: bytes, *, final: bool) -> tuple[int | None, int]:
    """Where `text` stops being UTF-8 with no NUL, and else how much of it is whole characters."""
    fault, whole = None, len(text)
    try:
        doubtful = _without_ascii_stretches(text)
        whole -= len(doubtful) - codecs.utf_8_decode(doubtful, "strict", final)[1]
    except UnicodeDecodeError:
        try:
            text.decode()
        except UnicodeDecodeError as error:
            fault = error.start
    nul = text.find(b"\0", 0, fault)
    return (nul if nul >= 0 else fault), whole


def _without_ascii_stretches(text: bytes) -> bytes:
    """Is UTF-8 exactly if `text` is. Decoding all of it would be most of the work of reading."""
    if text.isascii():
        return b""
    words = np.frombuffer(text, np.uint64, len(text) // 8)
    is_kept = (words & np.uint64(0x8080808080808080)).astype(np.bool_)
    is_kept[1:] |= is_kept[:-1].copy()  # So bytes that were apart stay apart.
    if 2 * np.count_nonzero(is_kept) > len(words):
        return text
    return words[is_kept].tobytes() + text[words.nbytes :]


class _Documents:
    """Checks and trims documents on their way to the collector. One of them is always open."""

    def __init__(self, stream: Stream, settings: Settings, collector: Collector) -> None:
        self._collector = collector
        self._separator = settings.separator_bytes
        self._encoding = stream.encoding
        self._cleans = not settings.keep_bytes
        self._offset = stream.offset
        self._follows_separator = False
        self._start_document()

    def _start_document(self) -> None:
        self._has_text = self._is_broken = False
        self._unchecked = b""  # The start of a character.
        self._line_ends = 0  # Held back: they count only if more text follows.

    def extend(self, text: bytes) -> None:
        if not self._is_broken:
            try:
                self._check(text, final=False)
                self._pass_on(text)
            except Broken as problem:
                self._reject(problem)
        self._move_past(text)

    def separate(self) -> None:
        self._end_document(counts_if_empty=True)
        self._move_past(self._separator)
        self._follows_separator = True

    def finish(self) -> None:
        self._end_document(counts_if_empty=not self._follows_separator)

    def add(self, documents: list[bytes]) -> None:
        """As `extend` and `separate` for each, with no Python step for each if all is well."""
        text = self._separator.join([*documents, b""])
        if self._cleans and _first_fault(text, final=True)[0] is not None:
            for document in documents:
                self.extend(document)
                self.separate()
            return
        ends = self._offset + np.cumsum(lengths_of(documents) + len(self._separator))
        if self._cleans:
            documents = list(map(bytes.lstrip, documents, itertools.repeat(b"\n")))
        starts = ends - len(self._separator) - lengths_of(documents)
        if self._cleans:
            documents = list(map(bytes.rstrip, documents, itertools.repeat(b"\n")))
        self._collector.add(documents, starts)
        self._move_past(text)

    def _move_past(self, text: bytes) -> None:
        self._offset += len(text)
        self._collector.tally.lines += count_lines(text)

    def _check(self, text: bytes, *, final: bool) -> None:
        if self._cleans:
            text = self._unchecked + text
            fault, whole = _first_fault(text, final=final)
            if fault is not None:
                raise bad_encoding(self._encoding, text, fault)
            self._unchecked = text[whole:]

    def _pass_on(self, text: bytes) -> None:
        end = self._offset + len(text)
        if self._cleans and not self._has_text:
            text = text.lstrip(b"\n")
        body = text.rstrip(b"\n") if self._cleans else text
        if body and not self._has_text:
            self._collector.open(end - len(text))
            self._has_text = True
        while body and self._line_ends:
            count = min(self._line_ends, _settings.BLOCK_BYTES)
            self._collector.extend(b"\n" * count)
            self._line_ends -= count
        if body:
            self._collector.extend(body)
        self._line_ends += len(text) - len(body)

    def _reject(self, problem: Broken) -> None:
        self._is_broken = True
        self._collector.reject(problem, self._collector.tally.lines + 1)

    def _end_document(self, *, counts_if_empty: bool) -> None:
        if not self._is_broken:
            try:
                self._check(b"", final=True)
            except Broken as problem:
                self._reject(problem)
            else:
                if self._has_text:
                    self._collector.close()
                elif counts_if_empty:
                    self._collector.tally.empty += 1
        self._start_document()
