"""The input files: finds them, tells data from what lies beside it, and sees to stated splits."""

import dataclasses
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from atom_fast._base.printable import printable
from atom_fast._base.sources import clutter_of, identity, is_paperwork, no_files_in, walk
from atom_fast._base.splits import held_out_among, splits_in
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
# For these, --format would lead to a misread.
_ADVICE_OF_SUFFIX = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".br"), "unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save it as CSV"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub"), "save it as plain text"),
}

_ABOUT_A_DATASET = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|contributing|data(set)?_?(card|sheet))"
    r"([-_.][a-z]{2})?\.\w+",
    re.IGNORECASE,
)
_NO_SPLIT: frozenset[str] = frozenset()


def stamp_of(status: os.stat_result) -> str:
    """A file that keeps its stamp keeps its bytes: no tool can set the last time back.

    It has no inode, which the machines of a cluster may number differently.
    """
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Source(NamedTuple):
    path: str
    format: str
    size: int
    stamp: str
    is_held_out: bool = False  # By its name.

    def is_touched(self, descriptor: int) -> bool:
        return stamp_of(os.fstat(descriptor)) != self.stamp


@dataclasses.dataclass
class Inputs:
    sources: list[Source] = dataclasses.field(default_factory=list)  # Held-out ones come first.
    tally: Tally = dataclasses.field(default_factory=Tally)
    repeated_files: int = 0
    passed_over: int = 0
    test_files: int = 0

    def fingerprint(self, marks: Iterable[str]) -> str:
        """Of the paths, with a mark for each file: its stamp, or the digest of its bytes."""
        left_out = self.tally.skipped, self.tally.examples, self.repeated_files, self.test_files
        fingerprint = hashlib.sha256(ascii(left_out).encode())
        for source, mark in zip(self.sources, marks, strict=True):
            fingerprint.update(ascii((source.path, source.is_held_out, mark)).encode())
        return fingerprint.hexdigest()[:32]


def find_inputs(
    names: list[str], format: str | None, split_by: str | None, is_output: Callable[[str], bool]
) -> Inputs:
    """The files that `names` stand for, in an order that is the same on every machine."""
    inputs = Inputs()
    files: dict[int, tuple[str, os.stat_result]] = {}
    passed_over: set[str] = set()
    outright = set(map(os.path.abspath, names))

    def is_left_out(path: str, pattern: str | None) -> bool:
        if is_output(path):
            return True
        if path in outright:
            return False
        clutter = clutter_of(path, pattern)
        if not clutter and format is None and is_paperwork(path):
            clutter = path
        if clutter:
            passed_over.add(clutter)
        return bool(clutter)

    for name in names:
        found = list(walk(name, is_left_out, CorpusError))
        if not found:
            raise CorpusError(no_files_in(name, passed_over=bool(passed_over)))
        has_records = any((format or _format_of(path)) not in (None, "text") for path, _ in found)
        for path, status in found:
            if has_records and path not in outright and _describes_records(path):
                passed_over.add(path)
            elif identity(status) in files:
                inputs.repeated_files += 1
            else:
                files[identity(status)] = path, status
    inputs.passed_over = len(passed_over)

    for path, status in files.values():
        if not stat.S_ISREG(status.st_mode):
            inputs.tally.note(Problem("unknown_type", path, None, "it is not a regular file"))
        elif kind := format or _format_of(path):
            inputs.sources.append(Source(path, kind, status.st_size, stamp_of(status)))
        else:
            advice = _ADVICE_OF_SUFFIX.get(_suffixes(path)[0], "--format gives one")
            message = f"its suffix names no known format ({advice})"
            inputs.tally.note(Problem("unknown_type", path, None, message))

    if inputs.sources and split_by != "share":
        splits = _stated_splits(inputs.sources, is_sure=bool(split_by))
        inputs.test_files = splits.count("test")
        inputs.sources = [
            source._replace(is_held_out=split == "val")
            for wanted in ("val", "train")
            for source, split in zip(inputs.sources, splits, strict=True)
            if split == wanted
        ]
    return inputs


def _describes_records(path: str) -> bool:
    return _format_of(path) == "text" and bool(_ABOUT_A_DATASET.fullmatch(os.path.basename(path)))


def _stated_splits(sources: list[Source], *, is_sure: bool) -> list[str]:
    """A folder or a word that all files share tells none of them from another."""
    paths = [source.path for source in sources]
    root = os.path.join(os.path.commonpath(list(map(os.path.dirname, paths))), "")
    names = [path.removeprefix(root) for path in paths]
    stated = [frozenset(found) if (found := splits_in(name)) else _NO_SPLIT for name in names]
    shared = frozenset.intersection(*stated)
    named = (path for path, own in zip(paths, stated, strict=True) if own - shared - {"train"})
    # Only a text file is likely to bear a title, such as the_turing_test.txt.
    are_titles = all(each.format == "text" for each in sources) and not held_out_among(names)
    if (held_out := next(named, None)) is None or (are_titles and not is_sure):
        return ["train"] * len(paths)

    advice = "--split-by share ignores the names"
    splits = []
    for name, own in zip(names, stated, strict=True):
        if len(own := own - shared) != 1 and not is_sure:
            doubt = (
                f"is named for {' and '.join(sorted(own))}. --split-by names goes by the outermost"
                if own
                else f"is named for no split, though {held_out} is. --split-by names trains on it"
            )
            raise CorpusError(printable(f"{root}{name} {doubt}, and {advice}"))
        if len(own) > 1:
            own = next(filter(None, (own & splits_in(part) for part in name.split(os.sep))), own)
        splits.append(next((split for split in ("test", "val") if split in own), "train"))
    if "train" not in splits:
        raise CorpusError(f"every input is named for validation or test. {advice}")
    return splits


def _suffixes(path: str) -> tuple[str, str]:
    """That of the format, and that of the compression or none."""
    stem, suffix = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1], suffix) if suffix in COMPRESSION_OF_SUFFIX else (suffix, "")


def _format_of(path: str) -> str | None:
    return _FORMAT_OF_SUFFIX.get(_suffixes(path)[0])
