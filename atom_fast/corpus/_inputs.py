"""The input files: finds them, and gives each as blocks of UTF-8, however it is stored.

Bytes that cannot be decoded come out as bytes that are not UTF-8. So one check finds both, in the
reader that knows which document and line they belong to.
"""

import codecs
import dataclasses
import glob
import gzip
import hashlib
import io
import itertools
import os
import stat
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from atom_fast._base.printable import printable
from atom_fast.corpus import _settings
from atom_fast.corpus._problems import Broken, CorpusError, Problem, Tally
from atom_fast.corpus._settings import Settings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_COMPRESSION_OF_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Blocks = Iterator[bytes]

_MAGIC = {"gzip": b"\x1f\x8b\x08", "zstd": b"\x28\xb5\x2f\xfd"}
_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first.
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}
_UNDECODABLE = "atom_fast.undecodable"
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


class Source(NamedTuple):
    path: str
    format: str
    size: int
    modified: int
    changed: int  # Unlike `modified`, no tool can set it back.

    def check_unchanged(self, descriptor: int) -> None:
        now = os.fstat(descriptor)
        if (now.st_size, now.st_mtime_ns, now.st_ctime_ns) != self[2:]:
            raise CorpusError(f"{printable(self.path)} changed during the build")


@dataclasses.dataclass
class Inputs:
    sources: list[Source] = dataclasses.field(default_factory=list)
    tally: Tally = dataclasses.field(default_factory=Tally)
    repeated_files: int = 0

    def summary(self) -> dict[str, Any]:
        # Manifests hold this, so the names and fields of `Tally` and `Problem` must not change.
        fingerprint = hashlib.sha256(ascii((self.tally, self.repeated_files)).encode())
        for source in self.sources:
            fingerprint.update(ascii(tuple(source)).encode())
        return {
            "files": len(self.sources),
            "bytes": sum(source.size for source in self.sources),
            "fingerprint": fingerprint.hexdigest(),
        }


def find_inputs(names: Paths, format: str | None, is_output: Callable[[str], bool]) -> Inputs:
    """The files that `names` stand for, in an order that is the same on every machine."""
    inputs = Inputs()
    folders: set[int] = set()
    files: set[int] = set()
    for name in _listed(names):
        before = len(files) + inputs.repeated_files
        for path, status in _walk(_matches(name), folders, is_output):
            if _identity(status) in files:
                inputs.repeated_files += 1
                continue
            files.add(_identity(status))
            kind = format or _format_of(path)
            if not stat.S_ISREG(status.st_mode):
                inputs.tally.note(Problem("unknown_type", path, None, "it is not a regular file"))
            elif kind is None:
                message = "its suffix names no known format (--format gives one)"
                inputs.tally.note(Problem("unknown_type", path, None, message))
            else:
                times = status.st_mtime_ns, status.st_ctime_ns
                inputs.sources.append(Source(path, kind, status.st_size, *times))
        if len(files) + inputs.repeated_files == before:
            raise CorpusError(f"{printable(name)} holds no files")
        folders.clear()
    return inputs


def _listed(names: Paths) -> list[str]:
    try:
        listed = [names] if isinstance(names, str | bytes | os.PathLike) else list(names)
        paths = [os.fsdecode(name) for name in listed]
    except TypeError:
        raise CorpusError(f"sources must be a path or several, not {names!r:.60}") from None
    if not paths:
        raise CorpusError("there are no sources")
    return paths


def _matches(name: str) -> list[str]:
    if os.path.lexists(name):
        return [os.path.abspath(name)]
    found = glob.glob(os.path.expanduser(name), recursive=True)
    if not found:
        raise CorpusError(f"no file or folder matches {name!r}")
    paths = set(map(os.path.abspath, found))
    # A folder's files come with it.
    return sorted((path for path in paths if os.path.dirname(path) not in paths), key=_order)


def _order(path: str) -> tuple[list[str], str]:
    # File systems disagree on whether an accent is a character of its own.
    return unicodedata.normalize("NFC", path).split(os.sep), path


def _walk(
    paths: list[str], folders: set[int], is_output: Callable[[str], bool]
) -> Iterator[tuple[str, os.stat_result]]:
    """Depth first, through links, and into each folder once."""
    waiting = paths[::-1]
    while waiting:
        path = waiting.pop()
        if is_output(path):
            continue
        status = os.stat(path) if os.path.exists(path) else os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield path, status
        elif _identity(status) not in folders:
            folders.add(_identity(status))
            names = sorted(os.listdir(path), key=_order, reverse=True)
            waiting += (os.path.join(path, name) for name in names)


def _identity(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino


def _format_of(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    if suffix in _COMPRESSION_OF_SUFFIX:
        suffix = os.path.splitext(stem)[1]
    return _FORMAT_OF_SUFFIX.get(suffix)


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


def is_plain(file: BinaryIO, source: Source, settings: Settings) -> bool:
    """Whether the file's bytes need neither unpacking nor transcoding."""
    if _compression(file, source):
        return False
    is_kept = settings.keep_bytes and source.format == "text"
    return is_kept or _encoding(os.pread(file.fileno(), 4, 0), settings.encoding)[0] == "utf-8"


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
    head = os.pread(file.fileno(), 4, 0)
    if source.format == "parquet" and head == b"PAR1":  # Its suffix may name the pages' codec.
        return None
    by_content = next((kind for kind, magic in _MAGIC.items() if head.startswith(magic)), None)
    return by_content or _COMPRESSION_OF_SUFFIX.get(os.path.splitext(source.path)[1].lower())


def _encoding(head: bytes, otherwise: str) -> tuple[str, int]:
    marked = ((name, len(mark)) for name, mark in _MARKS.items() if head.startswith(mark))
    return next(marked, (otherwise, 0))


def _transcoded(blocks: Blocks, encoding: str) -> Blocks:
    decoder = codecs.getincrementaldecoder(encoding)(_UNDECODABLE)
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
