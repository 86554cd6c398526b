"""The files of a packet stream: lists them, reads them, and tells whether they have changed."""

import collections
import os
import re
import stat
import unicodedata
from typing import NamedTuple

from atom_fast._base import sources
from atom_fast._base.digests import KnownFile
from atom_fast._base.printable import printable
from atom_fast._base.splits import held_out_among

# Files that come to this much or less are hashed at once. Larger ones wait for the first use, as a
# state that is loaded before it can spare them the reading.
_QUICKLY_HASHED = 1 << 22
_FILES_NAMED = 5
_RECORD = re.compile(r"(\d+) ([0-9a-f]+) ([-0-9a-f]*) (.*)", re.DOTALL)


class Listed(NamedTuple):
    path: str
    name: str  # From its source's folder on, so it survives a move.
    source: str = ""  # The folder or glob in which it was found. Empty if it was named itself.


class Record(NamedTuple):
    """What a state holds of a file, as one line."""

    size: str
    digest: str
    stamp: str
    name: str


class StreamFiles:
    def __init__(self, listing: list[Listed]) -> None:
        self.listing = listing
        self.known = [_known(each.path) for each in listing]
        self.sizes = [file.size for file in self.known]
        self._records: list[str] | None = None
        self._is_small = sum(self.sizes) <= _QUICKLY_HASHED

    def hash_if_small(self) -> None:
        if self._is_small:
            self._check_unchanged(*self.known)

    def path(self, index: int) -> str:
        return printable(self.known[index].path)

    def read(self, index: int, offset: int, size: int) -> bytes:
        self._begin()
        file = self.known[index]
        data = file.read(offset, size)
        self._check_unchanged(file)
        if len(data) != min(size, file.size - offset):
            raise ValueError(f"{self.path(index)} holds fewer bytes than its size says")
        return data

    def records(self) -> list[str]:
        """A line for each file, by which `check` knows it again."""
        return self._begin().copy()

    def check(self, saved: list[Record]) -> None:
        """Raises ValueError unless these are the files of `saved`, wherever they now lie."""
        self.check_names_and_sizes(saved)
        known = [
            KnownFile(file.path, file.size, each.digest, None if self._is_small else _stamp(each))
            for file, each in zip(self.known, saved, strict=True)
        ]
        refuse(changed=[file.path for file in known if not file.is_unchanged()])
        self.known, self._records = known, self.lines(known)

    def check_names_and_sizes(self, saved: list[Record]) -> None:
        before, found = [each.name for each in saved], [each.name for each in self.listing]
        then, now = collections.Counter(before), collections.Counter(found)
        refuse(missing=list(then - now), added=list(now - then))
        refuse(reordered=[new for old, new in zip(before, found, strict=True) if old != new])
        pairs = zip(self.known, saved, strict=True)
        refuse(changed=[file.path for file, each in pairs if str(file.size) != each.size])

    def lines(self, known: list[KnownFile]) -> list[str]:
        """Hashes the files that have no digest yet."""
        self._check_unchanged(*(file for file in known if not file.digest))
        return [_line(file, each.name) for file, each in zip(known, self.listing, strict=True)]

    def _begin(self) -> list[str]:
        """The first use, unless a state came first: a saved stream keeps the files that it had."""
        if self._records is None:
            _check_one_split(self.listing)
            self._records = self.lines(self.known)
        return self._records

    def _check_unchanged(self, *files: KnownFile) -> None:
        for file in files:
            if not file.is_unchanged():
                raise ValueError(f"{printable(file.path)} has changed since the stream was made")


def list_files(names: sources.Paths) -> list[Listed]:
    """The files, source by source."""
    given = sources.source_names(names)
    if isinstance(names, set | frozenset):  # Its own order differs from run to run.
        given.sort()
    return [each for name in given for each in _files_of(name)]


def _files_of(source: str) -> list[Listed]:
    outright = os.path.abspath(source)
    passed_over = False

    def is_left_out(path: str, pattern: str | None) -> bool:
        nonlocal passed_over
        left_out = path != outright and bool(sources.clutter_of(path, pattern))
        passed_over |= left_out
        return left_out

    paths = dict(sources.walk(source, is_left_out, FileNotFoundError))
    if not paths:
        raise FileNotFoundError(sources.no_files_in(source, passed_over=passed_over))
    folder = outright if os.path.lexists(source) else os.path.abspath(os.path.expanduser(source))
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return [
        Listed(
            path,
            printable(unicodedata.normalize("NFC", os.path.relpath(path, folder))),
            "" if path == outright else source,
        )
        for path in paths
    ]


def _check_one_split(listing: list[Listed]) -> None:
    """Refuses a folder or glob that holds both training data and held-out data."""
    found = collections.defaultdict(list)
    for each in listing:
        if each.source:
            found[each.source].append(each.name)
    for source, names in found.items():
        held_out = held_out_among(names)
        if held_out and (others := sorted(set(names).difference(held_out))):
            raise ValueError(
                f"{printable(source)} has held-out data ({_listed(held_out)}) beside other data "
                f"({_listed(others)}): pass a glob for one split, or a list of the files to read"
            )


def _known(path: str) -> KnownFile:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(
            f"{printable(path)} is not a regular file: for a pipe, use Atomizer.stream()"
        )
    return KnownFile(path, status.st_size)


def parsed(lines: object) -> list[Record]:
    if isinstance(lines, list | tuple):
        found = [_RECORD.fullmatch(line) for line in lines if isinstance(line, str)]
        if len(records := [Record(*each.groups()) for each in found if each]) == len(lines):
            return records
    raise ValueError("the state's list of files is damaged")


def _line(file: KnownFile, name: str) -> str:
    stamp = "-".join(f"{part:x}" for part in file.stamp or ())
    return f"{file.size} {file.digest} {stamp} {name}"


def _stamp(record: Record) -> tuple[int, ...]:
    return tuple(int(part, 16) for part in record.stamp.split("-") if part)


def refuse(**faults: list[str]) -> None:
    parts = [f"{kind}: {_listed(names)}" for kind, names in faults.items() if names]
    if parts:
        raise ValueError(f"the files are not those of the saved state ({'; '.join(parts)})")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _FILES_NAMED:,} more" * (len(names) > _FILES_NAMED)
    return printable(", ".join(names[:_FILES_NAMED])) + more
