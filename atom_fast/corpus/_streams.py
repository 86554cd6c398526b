"""Gives an input file as blocks of UTF-8, however it is stored.

Bytes that cannot be decoded come out as bytes that are not UTF-8. So one check finds both, in the
reader that knows which document and line they belong to.
"""

import codecs
import gzip
import io
import itertools
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from atom_fast.corpus import _settings
from atom_fast.corpus._inputs import COMPRESSION_OF_SUFFIX, Source
from atom_fast.corpus._problems import Broken
from atom_fast.corpus._settings import Settings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Blocks = Iterator[bytes]

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9]1AY&SY)"
)
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+(ext-.*\s+)*oid \S+\s+size \d+\s*")
_LFS_POINTER_BYTES = range(100, 1024)
_XZ_MEMORY = 129 << 20  # A dictionary of 128 MiB, and the decoder.
_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first.
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}
_UNDECODABLE = "atom_fast.undecodable"
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


class Stream:
    """Bytes [start, end) of an open file. Only a plain file may be read in part."""

    def __init__(
        self, file: BinaryIO, source: Source, start: int, end: int, advance: Callable[[int], None]
    ) -> None:
        self.compression = _compression(file, source)
        self.encoding = "utf-8"
        self.offset = start  # Of the first block's first byte, if the file is plain.
        self._file, self._end, self._advance = file, end, advance

    @property
    def is_plain(self) -> bool:
        return self.compression is None and self.encoding == "utf-8"

    def raw(self) -> Blocks:
        self._file.seek(self.offset)
        position = self.offset
        for block in self._unpacked() if self.compression else self._stored():
            self._advance(self._file.tell() - position)
            position = self._file.tell()
            yield block

    def decoded(self, encoding: str) -> Blocks:
        """Settles `encoding` and `offset` at once, by the byte-order mark if there is one."""
        blocks = self.raw()
        if self.offset:
            return blocks
        head = b""
        while len(head) < 4 and (block := next(blocks, b"")):
            head += block
        self.encoding, self.offset = _encoding(head, encoding)
        blocks = itertools.chain([head[self.offset :]], blocks)
        return blocks if self.encoding == "utf-8" else _transcoded(blocks, self.encoding)

    def _stored(self) -> Blocks:
        while block := self._file.read(min(_settings.BLOCK_BYTES, self._end - self._file.tell())):
            yield block

    def _unpacked(self) -> Blocks:
        kind, file = self.compression, self._file
        archive: gzip.GzipFile | zstd.ZstdFile | _JoinedArchives
        if kind in ("xz", "bzip2"):
            archive = _JoinedArchives(file, kind)
        else:
            archive = gzip.GzipFile(fileobj=file) if kind == "gzip" else zstd.ZstdFile(file)
        block = io.BytesIO()
        try:
            if self._end == 0:
                raise EOFError
            # Unlike read, read1 does not lose what comes just before the end of a cut archive.
            while block.write(archive.read1(_settings.BLOCK_BYTES)):
                if block.tell() >= _settings.BLOCK_BYTES:
                    yield block.getvalue()
                    block = io.BytesIO()
        except EOFError:
            if block.tell():
                yield block.getvalue()
            raise Broken("truncated", f"the {kind} archive is truncated") from None
        except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            message = f"the {kind} archive cannot be read: {error}"
            if "too much memory" in message:
                message += " (its window is over 128 MiB: compress it again without --long)"
            raise Broken("damaged", message) from None
        if block.tell():
            yield block.getvalue()


class _JoinedArchives:
    """`LZMAFile` and `BZ2File` would end in silence at a later stream whose start is damaged."""

    def __init__(self, file: BinaryIO, kind: str) -> None:
        self._file, self._kind = file, kind
        self._start: Callable[[], Any]
        self._error: type[Exception]
        # Imported late, as a Python may have been built without them.
        if kind == "xz":
            import lzma

            self._start = lambda: lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
            self._error = lzma.LZMAError
        else:
            import bz2

            self._start, self._error = bz2.BZ2Decompressor, OSError
        self._stream = self._start()

    def read1(self, size: int) -> bytes:
        while True:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # Zeros may pad a stream.
                    if not (packed := self._file.read(_settings.BLOCK_BYTES)):
                        return b""
                self._stream = self._start()
            elif self._stream.needs_input and not (packed := self._file.read(size)):
                raise EOFError
            try:
                block: bytes = self._stream.decompress(packed, size)
            except self._error as error:
                message = f"the {self._kind} archive cannot be read: {error}"
                raise Broken("damaged", message) from None
            if block:
                return block


def refuse_lfs_pointer(file: BinaryIO, source: Source) -> None:
    if source.size in _LFS_POINTER_BYTES and _LFS_POINTER.fullmatch(
        os.pread(file.fileno(), source.size, 0)
    ):
        message = "it is a Git LFS pointer, not the data: run `git lfs pull` in its repository"
        raise Broken("lfs_pointer", message)


def is_plain(file: BinaryIO, source: Source, settings: Settings) -> bool:
    """Whether the file's bytes need neither unpacking nor transcoding."""
    if _compression(file, source):
        return False
    is_kept = settings.keep_bytes and source.format == "text"
    return is_kept or _encoding(os.pread(file.fileno(), 4, 0), settings.encoding)[0] == "utf-8"


def end_of_next(mark: bytes, file: BinaryIO, start: int) -> int | None:
    while True:
        file.seek(start)
        window = file.read(_settings.BLOCK_BYTES + len(mark))
        if (found := window.find(mark)) >= 0:
            return start + found + len(mark)
        if len(window) <= len(mark):
            return None
        start += _settings.BLOCK_BYTES


def count_lines(text: bytes) -> int:
    if len(text) < 4096:
        return text.count(b"\n")
    # Several times faster.
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def bad_encoding(encoding: str, text: bytes | bytearray, position: int) -> Broken:
    lines = text.count(b"\n", 0, position)
    if text[position] == 0:
        message = "a NUL byte: if this is UTF-16, give --encoding utf-16-le or utf-16-be"
    else:
        found = f" (byte 0x{text[position]:02X})" if encoding == "utf-8" else ""
        message = f"not {encoding.upper()}{found}: name the file's encoding with --encoding"
    return Broken("bad_encoding", message, lines)


def _compression(file: BinaryIO, source: Source) -> str | None:
    head = os.pread(file.fileno(), 10, 0)
    if source.format == "parquet" and head.startswith(b"PAR1"):
        return None  # Its suffix may name the pages' codec.
    if magic := _MAGIC.match(head):
        return magic.lastgroup
    return COMPRESSION_OF_SUFFIX.get(os.path.splitext(source.path)[1].lower())


def _encoding(head: bytes, otherwise: str) -> tuple[str, int]:
    marked = ((name, len(mark)) for name, mark in _MARKS.items() if head.startswith(mark))
    return next(marked, (otherwise, 0))


def _transcoded(blocks: Blocks, encoding: str) -> Blocks:
    decoder = codecs.getincrementaldecoder(encoding)(_UNDECODABLE)
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
