"""The files of a packet stream: lists them, reads them, and tells whether they have changed."""

import collections
import hashlib
import os
import stat
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from atom_fast._base import sources
from atom_fast._base.printable import printable

# A digest covers every byte of files that come to this much in all, and about this much of larger
# ones, in evenly spaced blocks. Saved states depend on both numbers.
_HASHED_BYTES = 1 << 30
_BLOCK = 1 << 16
# Files this small in all can be rewritten within one tick of the clock that stamps them.
_TOO_SMALL_FOR_STAMPS = 1 << 22
_FILES_NAMED = 5


class _File(NamedTuple):
    path: str
    name: str  # From its source's folder on, so it survives a move.
    size: int
    modified: int

    def read(self, size: int, offsets: range) -> Iterator[bytes]:
        """Up to `size` bytes from each offset. No file stays open, so a stream needs no closing."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            for offset in offsets:
                wanted = min(size, self.size - offset)
                data = os.pread(descriptor, wanted, offset)
                self.check(os.fstat(descriptor))
                if len(data) != wanted:
                    raise ValueError(f"{printable(self.path)} holds fewer bytes than its size says")
                yield data
        finally:
            os.close(descriptor)

    def check(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise ValueError(f"{printable(self.path)} has changed since the stream was made")

    def stamp(self) -> str:
        """While this stays the same, so do the bytes. No tool can set the ctime back."""
        self.check(status := os.stat(self.path))
        return f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"

    def digest(self, stride: int) -> str:
        """Of every `stride`th block, and of the last."""
        digest = hashlib.sha256()
        last = max(0, self.size - 1) // _BLOCK * _BLOCK
        for offsets in (range(0, last, stride * _BLOCK), range(last, last + 1)):
            for block in self.read(_BLOCK, offsets):
                digest.update(block)
        return digest.hexdigest()[:16]


class _Record(NamedTuple):
    """What a state holds of a file, as one line."""

    size: str
    digest: str
    stamp: str
    name: str


class StreamFiles:
    def __init__(self, listing: list[tuple[str, str]]) -> None:
        """Takes each file's path and name."""
        self.listing = listing
        self._files = [_file(path, name) for path, name in listing]
        self.sizes = [file.size for file in self._files]
        self._total = sum(self.sizes)
        self._stride = max(1, -(-self._total // _HASHED_BYTES))
        self._records: list[str] | None = None

    def path(self, index: int) -> str:
        return printable(self._files[index].path)

    def read(self, index: int, offset: int, size: int) -> bytes:
        [data] = self._files[index].read(size, range(offset, offset + 1))
        return data

    def records(self) -> list[str]:
        """A line for each file, by which `check` knows it again. Only the first call reads them."""
        if self._records is None:
            self._records = [self._record(file) for file in self._files]
        return self._records.copy()

    def check(self, records: object) -> None:
        """Raises ValueError unless these are the files of `records`, wherever they now lie."""
        saved = _parsed(records)
        _check_names([each.name for each in saved], [file.name for file in self._files])
        pairs = list(zip(self._files, saved, strict=True))
        # Sizes come first, since the stride follows from them.
        _refuse(changed=[file.path for file, each in pairs if str(file.size) != each.size])
        lines = [self._record(file, each) for file, each in pairs]
        digests = zip(pairs, _parsed(lines), strict=True)
        _refuse(changed=[file.path for (file, old), new in digests if old.digest != new.digest])
        self._records = lines

    def _record(self, file: _File, saved: _Record | None = None) -> str:
        stamp = file.stamp()
        if saved and saved.stamp == stamp and self._total > _TOO_SMALL_FOR_STAMPS:
            return " ".join(saved)
        return " ".join(_Record(str(file.size), file.digest(self._stride), stamp, file.name))


def list_files(names: sources.Paths) -> list[tuple[str, str]]:
    """The path and name of each file, source by source."""
    given = sources.source_names(names)
    if isinstance(names, set | frozenset):  # Its own order differs from run to run.
        given.sort()
    return [each for name in given for each in _files_of(name)]


def _files_of(source: str) -> list[tuple[str, str]]:
    outright = os.path.abspath(source)
    passed_over = False

    def is_left_out(path: str, pattern: str | None) -> bool:
        nonlocal passed_over
        if path == outright:
            return False
        left_out = bool(sources.clutter_of(path, pattern)) or sources.is_paperwork(path)
        passed_over |= left_out
        return left_out

    paths = dict(sources.walk(source, is_left_out, FileNotFoundError))
    if not paths:
        raise FileNotFoundError(sources.no_files_in(source, passed_over=passed_over))
    folder = outright if os.path.lexists(source) else os.path.abspath(os.path.expanduser(source))
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return [
        (path, printable(unicodedata.normalize("NFC", os.path.relpath(path, folder))))
        for path in paths
    ]


def _file(path: str, name: str) -> _File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(
            f"{printable(path)} is not a regular file: for a pipe, use Atomizer.stream()"
        )
    return _File(path, name, status.st_size, status.st_mtime_ns)


def _parsed(records: object) -> list[_Record]:
    if not isinstance(records, list | tuple) or not all(
        isinstance(line, str) and line.count(" ") >= 3 for line in records
    ):
        raise ValueError("the state's list of files is damaged")
    return [_Record(*line.split(" ", 3)) for line in records]


def _check_names(saved: list[str], found: list[str]) -> None:
    if saved != found:
        then, now = collections.Counter(saved), collections.Counter(found)
        _refuse(missing=list(then - now), added=list(now - then))
        _refuse(reordered=[new for old, new in zip(saved, found, strict=True) if old != new])


def _refuse(**faults: list[str]) -> None:
    parts = [f"{kind}: {_listed(names)}" for kind, names in faults.items() if names]
    if parts:
        raise ValueError(f"the files are not those of the saved state ({'; '.join(parts)})")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _FILES_NAMED:,} more" * (len(names) > _FILES_NAMED)
    return printable(", ".join(names[:_FILES_NAMED])) + more
