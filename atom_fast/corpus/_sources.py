"""Finds the files that the sources name, in an order that is the same on every machine."""

import dataclasses
import glob
import hashlib
import os
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from atom_fast._base.printable import printable
from atom_fast.corpus._errors import CorpusError
from atom_fast.corpus._tally import Problem, Tally

COMPRESSION_OF_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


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
        fingerprint = hashlib.sha256(ascii((self.tally, self.repeated_files)).encode())
        for source in self.sources:
            fingerprint.update(ascii(tuple(source)).encode())
        return {
            "files": len(self.sources),
            "bytes": sum(source.size for source in self.sources),
            "fingerprint": fingerprint.hexdigest(),
        }


def find_inputs(names: Paths, format: str | None, is_output: Callable[[str], bool]) -> Inputs:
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
    if suffix in COMPRESSION_OF_SUFFIX:
        suffix = os.path.splitext(stem)[1]
    return _FORMAT_OF_SUFFIX.get(suffix)
