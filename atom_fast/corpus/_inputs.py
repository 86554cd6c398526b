"""The input files: finds them, and tells data from what tools leave beside it."""

import dataclasses
import hashlib
import os
import re
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from atom_fast._base.printable import printable
from atom_fast._base.sources import clutter_of, identity, is_paperwork, no_files_in, walk
from atom_fast.corpus._problems import CorpusError, Problem, Tally

COMPRESSION_OF_SUFFIX = {
    **dict.fromkeys((".gz", ".gzip"), "gzip"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".xz": "xz",
    ".bz2": "bzip2",
}
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
}
_NOT_IN_FIRST_RELEASE = {".xz", ".bz2", ".csv", ".tsv", ".arrow", ".arrows", ".feather"}
# For these, --format would lead to a misread.
_ADVICE_OF_SUFFIX = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".br"), "unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save it as CSV"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"), "save it as plain text"),
}

_ABOUT_A_DATASET = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|contributing|data(set)?_?(card|sheet))\b",
    re.IGNORECASE,
)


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
    passed_over: int = 0
    descriptions: list[str] = dataclasses.field(default_factory=list)  # READMEs that were found.

    def summary(self) -> dict[str, Any]:
        return {
            "files": len(self.sources),
            "bytes": sum(source.size for source in self.sources),
            "fingerprint": self.fingerprint(),
        }

    def fingerprint(self, *, with_status: bool = True) -> str:
        """Without the time of a file's last change of status, it is blind to a chmod."""
        # Manifests hold this, so the reprs of `Tally` and `Problem` must not change.
        fingerprint = hashlib.sha256(ascii((self.tally, self.repeated_files)).encode())
        for source in self.sources:
            fingerprint.update(ascii(tuple(source) if with_status else source[:-1]).encode())
        return fingerprint.hexdigest()


def find_inputs(
    names: list[str],
    format: str | None,
    is_output: Callable[[str], bool],
    *,
    as_first_release: bool = False,
) -> Inputs:
    """The files that `names` stand for, in an order that is the same on every machine.

    The first release passed nothing over and knew fewer suffixes, which its fingerprints show.
    """
    inputs = Inputs()
    files: set[int] = set()
    passed_over: set[str] = set()
    outright = set(map(os.path.abspath, names))

    def is_left_out(path: str, pattern: str | None) -> bool:
        if is_output(path):
            return True
        if as_first_release or path in outright:
            return False
        clutter = clutter_of(path, pattern)
        if not clutter and format is None and is_paperwork(path):
            clutter = path
        if clutter:
            passed_over.add(clutter)
        return bool(clutter)

    for name in names:
        before = len(files) + inputs.repeated_files
        for path, status in walk(name, is_left_out, CorpusError):
            if identity(status) in files:
                inputs.repeated_files += 1
                continue
            files.add(identity(status))
            kind = format or _format_of(path, as_first_release)
            if not stat.S_ISREG(status.st_mode):
                inputs.tally.note(Problem("unknown_type", path, None, "it is not a regular file"))
            elif kind is None:
                advice = None if as_first_release else _ADVICE_OF_SUFFIX.get(_suffixes(path)[0])
                message = f"its suffix names no known format ({advice or '--format gives one'})"
                inputs.tally.note(Problem("unknown_type", path, None, message))
            else:
                times = status.st_mtime_ns, status.st_ctime_ns
                inputs.sources.append(Source(path, kind, status.st_size, *times))
        if len(files) + inputs.repeated_files == before:
            raise CorpusError(no_files_in(name, passed_over=bool(passed_over)))
    inputs.passed_over = len(passed_over)
    if any(source.format != "text" for source in inputs.sources):
        texts = (each.path for each in inputs.sources if each.format == "text")
        about = (path for path in texts if _ABOUT_A_DATASET.match(os.path.basename(path)))
        inputs.descriptions = [path for path in about if path not in outright]
    return inputs


def _suffixes(path: str) -> tuple[str, str]:
    """That of the format, and that of the compression or none."""
    stem, suffix = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1], suffix) if suffix in COMPRESSION_OF_SUFFIX else (suffix, "")


def _format_of(path: str, as_first_release: bool) -> str | None:
    suffixes = _suffixes(path)
    if as_first_release and _NOT_IN_FIRST_RELEASE.intersection(suffixes):
        return None
    return _FORMAT_OF_SUFFIX.get(suffixes[0])
