"""The format `corpus-v1`: its manifest, and the check that a folder's shards agree with it."""

import dataclasses
import hashlib
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from atom_fast._base.pickles import PickledByName
from atom_fast._base.printable import printable
from atom_fast.corpus._problems import CorpusError

VERSION = "corpus-v1"
ID_STREAM = "atom-fractus-v1"
MANIFEST_NAME = "manifest.json"
SHARD_NAME = re.compile(r"(?:train_[0-9]{3,}|val)\.i16\Z")
# Of the markers 259 to 264.
BOUNDARY_LABELS: tuple[str, ...] = (
    "whitespace",
    "punctuation",
    "newline",
    "class_transition",
    "max_span",
    "eos",
)

_PAD, _BOS, _EOS = 256, 257, 258
_MARKERS = range(259, 259 + len(BOUNDARY_LABELS))
# Small enough for the passes over a block to stay in the cache.
_BLOCK_IDS = 1 << 14


@dataclasses.dataclass(frozen=True)
class Shard(PickledByName):
    """One file of a corpus. `file` is its name in the corpus's folder."""

    file: str
    split: Literal["train", "val"]
    documents: int
    ids: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Manifest(PickledByName):
    """The contents of `manifest.json`."""

    version: str
    id_stream: str
    settings: dict[str, Any]
    inputs: dict[str, Any]
    counts: dict[str, int]
    skipped: dict[str, int]
    skipped_examples: list[str]
    boundaries: dict[str, int]
    shards: tuple[Shard, ...]

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Manifest":
        path = Path(folder, MANIFEST_NAME)
        try:
            return _checked(json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            problem = f"{folder} holds no finished corpus: there is no {MANIFEST_NAME} in it"
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            problem = f"{path} is not the manifest of a corpus: {error}"
        raise CorpusError(printable(problem))


def _checked(fields: Any) -> Manifest:
    if isinstance(fields, dict):
        for key, known in (("version", VERSION), ("id_stream", ID_STREAM)):
            if fields.get(key) != known:
                found = f"{fields.get(key)!r:.40}"
                raise ValueError(f"its {key} is {found}, and this release reads {known!r}")
    manifest = msgspec.convert(fields, Manifest)
    for shard in manifest.shards:
        if not (SHARD_NAME.match(shard.file) and shard.file.startswith(shard.split)):
            raise ValueError(f"{shard.file!r:.60} is no name for a {shard.split} shard")
        if min(shard.documents, shard.ids) < 0:
            raise ValueError(f"{shard.file} has a negative count")
    if len({shard.file for shard in manifest.shards}) < len(manifest.shards):
        raise ValueError("it lists a shard twice")
    return manifest


def faults(folder: Path, advance: Callable[[int], object]) -> Iterator[str]:
    """One line for each fault. `advance` is told how many more bytes of shards have been read."""
    try:
        manifest = Manifest.read(folder)
    except CorpusError as error:
        yield str(error)
        return

    contents, all_sound = _Contents(), True
    for shard in manifest.shards:
        scan = yield from _shard_faults(folder / shard.file, shard, advance)
        if scan is None:
            all_sound = False
        else:
            contents.text_bytes += scan.text_bytes
            contents.spans += scan.spans

    # A damaged shard would put these totals out too, through no fault of the manifest.
    for fault in _count_faults(manifest, contents if all_sound else None):
        yield _at(folder / MANIFEST_NAME, fault)

    listed = {shard.file for shard in manifest.shards}
    for path in sorted(folder.iterdir()):
        if SHARD_NAME.fullmatch(path.name) and path.name not in listed:
            yield _at(path, "a shard that the manifest does not list")


class _Contents:
    """Totals that only the ids themselves can confirm."""

    def __init__(self) -> None:
        self.text_bytes = 0
        self.spans: Counter[str] = Counter()


class _Scan(_Contents):
    """Counts a shard's ids block by block, and finds those that break the grammar.

    A document is BOS (byte+ marker)* EOS, so whether an id may stand somewhere depends only on the
    id before it. A shard begins as if after an EOS, and must end with one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ids = self.documents = self.misplaced = 0
        self.first_misplaced = ""
        self.last = _EOS

    def add(self, block: NDArray[np.int16]) -> None:
        ids = np.concatenate((np.array([self.last], np.int16), block))
        byte, bos, eos = (ids >= 0) & (ids < _PAD), ids == _BOS, ids == _EOS
        marker = (ids >= _MARKERS.start) & (ids < _MARKERS.stop)
        wrong = ~(byte | bos | eos | marker)[1:]
        wrong |= bos[1:] != eos[:-1]
        wrong |= marker[1:] & ~byte[:-1]
        wrong |= eos[1:] & byte[:-1]
        if wrong.any() and not self.misplaced:
            at = int(wrong.argmax())
            self.first_misplaced = f"id {self.ids + at:,}: {_why(int(ids[at]), int(ids[at + 1]))}"

        self.misplaced += int(np.count_nonzero(wrong))
        self.documents += int(np.count_nonzero(eos[1:]))
        self.text_bytes += int(np.count_nonzero(byte[1:]))
        for label, value in zip(BOUNDARY_LABELS, _MARKERS, strict=True):
            self.spans[label] += int(np.count_nonzero(block == value))
        self.ids += len(block)
        self.last = int(ids[-1])


def _why(previous: int, value: int) -> str:
    if value == _PAD:
        return "PAD does not belong in a shard"
    if not 0 <= value < _MARKERS.stop:
        return f"{value} is not a byte, a marker, BOS or EOS"
    if previous == _EOS:
        return f"a document starts with {value}, not with BOS"
    if value == _BOS:
        return "BOS inside a document"
    return "EOS after a span with no marker" if value == _EOS else "a marker after no bytes"


def _shard_faults(
    path: Path, shard: Shard, advance: Callable[[int], object]
) -> Generator[str, None, _Scan | None]:
    """Returns the scan if the shard has no fault."""
    scan, digest, size = _Scan(), hashlib.sha256(), 0
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a named pipe would wait for ever.
            yield _at(path, "not a regular file")
            return None
        with path.open("rb") as file:
            while block := file.read(2 * _BLOCK_IDS):
                digest.update(block)
                scan.add(np.frombuffer(block, "<i2", len(block) // 2))
                size += len(block)
                advance(len(block))
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        yield _at(path, "missing" if missing else f"cannot be read: {error.strerror}")
        return None

    found = []
    if size != 2 * shard.ids:
        found.append(f"has {size:,} bytes, but the manifest says {2 * shard.ids:,}")
    if digest.hexdigest() != shard.sha256:
        found.append("its SHA-256 is not the manifest's")
    if scan.misplaced:
        more = f" (and {scan.misplaced - 1:,} more out of place)" if scan.misplaced > 1 else ""
        found.append(scan.first_misplaced + more)
    if scan.last != _EOS:
        found.append(f"id {scan.ids:,}: ends inside a document")
    if scan.documents != shard.documents:
        found.append(f"has {scan.documents:,} documents, but the manifest says {shard.documents:,}")
    yield from (_at(path, fault) for fault in found)
    return None if found else scan


def _count_faults(manifest: Manifest, contents: _Contents | None) -> Iterator[str]:
    counts = {}
    for split in ("train", "val"):
        shards = [shard for shard in manifest.shards if shard.split == split]
        counts[f"{split}_documents"] = sum(shard.documents for shard in shards)
        counts[f"{split}_ids"] = sum(shard.ids for shard in shards)
    if contents is not None:
        counts["text_bytes"] = contents.text_bytes
    for name, actual in counts.items():
        if (stated := manifest.counts.get(name)) != actual:
            yield f"counts.{name} is {stated}, but the shards have {actual}"

    if (stated := manifest.counts.get("skipped")) != (total := sum(manifest.skipped.values())):
        yield f"counts.skipped is {stated}, but its causes add up to {total}"

    if contents is not None:
        for label in dict.fromkeys([*BOUNDARY_LABELS, *manifest.boundaries]):
            if (stated := manifest.boundaries.get(label, 0)) != (actual := contents.spans[label]):
                yield f"boundaries.{label} is {stated}, but the shards have {actual}"


def _at(path: Path, fault: str) -> str:
    return printable(f"{path}: {fault}")
