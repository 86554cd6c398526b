"""The input files: finds them, and tells data from what tools leave beside it."""

import dataclasses
import glob
import hashlib
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from atom_fast._base.printable import printable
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

# Not every name with a leading underscore: _index.md and _posts/ hold text.
_LEFT_BY_TOOLS = re.compile(
    r"_SUCCESS|_temporary|_(common_|spark_)?metadata|_(started|committed)_\w*\d+|.*_\$folder\$"
    r"|__MACOSX|Icon\r|Thumbs\.db|[Dd]esktop\.ini|~\$.*|__pycache__"
    r"|dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}(_\w+)?\.arrow|.*_(builder|info)\.lock"
)
_ABOUT_A_DATASET = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|contributing|data(set)?_?(card|sheet))\b",
    re.IGNORECASE,
)
# Whole names only: notice.pdf or licenses.zip may be data.
_PAPERWORK = re.compile(
    r"(?i:readme|(un)?licen[cs]e|copying|copyright|notice|citation|changelog|changes|contributing"
    r"|authors|contributors|patents)|(LICEN[CS]E|COPYING)[-_][A-Za-z]+[-\d.]*|[A-Z]+-LICEN[CS]E"
    r"|(LICEN[CS]E|COPYING)\.(LESSER|LIB|MIT|BSD|APACHE|L?GPL)[-\d.]*|CITATION\.(cff|bib)"
)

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
        clutter = _clutter(path, pattern)
        if not clutter and format is None and _is_paperwork(path):
            clutter = path
        if clutter:
            passed_over.add(clutter)
        return bool(clutter)

    for name in names:
        before = len(files) + inputs.repeated_files
        for path, status in _walk(name, is_left_out):
            if _identity(status) in files:
                inputs.repeated_files += 1
                continue
            files.add(_identity(status))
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
            but = " but hidden ones, licences and those of tools, which are read only if named"
            raise CorpusError(f"{printable(name)} holds no files{but * bool(passed_over)}")
    inputs.passed_over = len(passed_over)
    if any(source.format != "text" for source in inputs.sources):
        texts = (each.path for each in inputs.sources if each.format == "text")
        about = (path for path in texts if _ABOUT_A_DATASET.match(os.path.basename(path)))
        inputs.descriptions = [path for path in about if path not in outright]
    return inputs


def source_names(names: Paths) -> list[str]:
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
    name: str, is_left_out: Callable[[str, str | None], bool]
) -> Iterator[tuple[str, os.stat_result]]:
    """Depth first, through links, and into each folder once."""
    folders: set[int] = set()
    waiting = [path for path in reversed(_matches(name)) if not is_left_out(path, name)]
    while waiting:
        path = waiting.pop()
        status = os.stat(path) if os.path.exists(path) else os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield path, status
        elif _identity(status) not in folders:
            folders.add(_identity(status))
            names = sorted(os.listdir(path), key=_order, reverse=True)
            inside = (os.path.join(path, each) for each in names)
            waiting += (each for each in inside if not is_left_out(each, None))


def _clutter(path: str, pattern: str | None) -> str | None:
    """The file or folder, if any, for which a path in a folder or a glob's match is passed over."""
    if pattern is None:
        is_hidden = os.path.basename(path).startswith(".")
        return path if is_hidden or _is_left_by_a_tool(path) else None
    # A glob finds a hidden name only by asking for it.
    spelled = os.path.abspath(os.path.expanduser(pattern)).split(os.sep)
    parts = path.split(os.sep)
    found = (os.sep.join(parts[:end]) for end, part in enumerate(parts, 1) if part not in spelled)
    return next(filter(_is_left_by_a_tool, found), None)


def _is_left_by_a_tool(path: str) -> bool:
    folder, _, name = path.rpartition(os.sep)
    if name == "state.json":
        return os.path.exists(os.path.join(folder, "dataset_info.json"))
    return bool(_LEFT_BY_TOOLS.fullmatch(name))


def _is_paperwork(path: str) -> bool:
    return bool(_PAPERWORK.fullmatch(os.path.basename(path))) and os.path.isfile(path)


def _identity(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino


def _suffixes(path: str) -> tuple[str, str]:
    """That of the format, and that of the compression or none."""
    stem, suffix = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1], suffix) if suffix in COMPRESSION_OF_SUFFIX else (suffix, "")


def _format_of(path: str, as_first_release: bool) -> str | None:
    suffixes = _suffixes(path)
    if as_first_release and _NOT_IN_FIRST_RELEASE.intersection(suffixes):
        return None
    return _FORMAT_OF_SUFFIX.get(suffixes[0])
