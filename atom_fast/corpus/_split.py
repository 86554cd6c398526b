"""Finds the shards of a split, with or without a manifest, and reads them as one run of ids."""

import bisect
import functools
import hashlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.digests import KnownFile, stamp_of
from atom_fast._base.printable import printable
from atom_fast._base.splits import split_of, words_of
from atom_fast.atoms import VOCAB_SIZE
from atom_fast.corpus._folder import is_unfinished
from atom_fast.corpus._manifest import MANIFEST_NAME, Manifest
from atom_fast.corpus._problems import CorpusError

# Each map holds a file descriptor, and macOS allows a process 256 of them.
_OPEN_SHARDS = 64
_CHECKED_IDS = 4096
_BARE_NAME = re.compile(r"[^.].*\.i16", re.IGNORECASE | re.DOTALL)


class MappedIds:
    """Shards end to end. Each is mapped into memory on first use, and must keep its bytes."""

    def __init__(self, shards: list[KnownFile]) -> None:
        self.shards = shards
        self._filled = [shard for shard in shards if shard.size]  # An empty file has no map.
        self._starts = [0, *itertools.accumulate(shard.size // 2 for shard in self._filled)]
        self._mapped = functools.lru_cache(_OPEN_SHARDS)(_map)

    def fingerprint(self) -> str:
        """Of every byte, and of their division into shards."""
        return hashlib.sha256(" ".join(shard.digest for shard in self.shards).encode()).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, out: NDArray[np.integer[Any]]) -> None:
        """Fills `out` with the ids from `start` on."""
        shard = bisect.bisect_right(self._starts, start) - 1
        offset, filled = start - self._starts[shard], 0
        while filled < len(out):
            _check(file := self._filled[shard])
            piece = self._mapped(file.path, file.stamp)[offset : offset + len(out) - filled]
            out[filled : filled + len(piece)] = piece
            filled += len(piece)
            shard, offset = shard + 1, 0


def find_split(folder: Path, split: str, *, trust_manifest: bool) -> list[KnownFile]:
    """Reads the shards to hash them, unless a manifest gives their hashes and is trusted."""
    if split not in ("train", "val"):
        raise ValueError(f"split must be 'train' or 'val', not {split!r}")
    if not _has_our_manifest(folder):
        return _bare_shards(folder, _bare_names(folder), split)

    listed = [shard for shard in Manifest.read(folder).shards if shard.split == split]
    if not listed:
        advice = ": build it with a val_share above 0" if split == "val" else ""
        raise CorpusError(printable(f"{folder} has no {split} split{advice}"))
    shards = [KnownFile(str(folder / each.file), 2 * each.ids, each.sha256) for each in listed]
    for shard in shards:
        status = _status(shard, "the manifest says")
        if trust_manifest:
            shard.stamp = stamp_of(status)
        else:
            _check(shard, "its hash is not the one in the manifest")
    return shards


def _has_our_manifest(folder: Path) -> bool:
    """Other tools use the same name. One that cannot be parsed may be ours, damaged."""
    try:
        fields = json.loads((folder / MANIFEST_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (ValueError, RecursionError):
        return True
    return isinstance(fields, dict) and (
        "id_stream" in fields or str(fields.get("version")).startswith("corpus-v")
    )


def _bare_names(folder: Path) -> list[str]:
    if not folder.is_dir():
        cause = "it is not a folder" if folder.exists() else "there is no such folder"
    elif is_unfinished(folder):
        cause = "its build was cut short, and must be run again"
    elif names := [name for name in os.listdir(folder) if _BARE_NAME.fullmatch(name)]:
        return sorted(names, key=_by_number)
    else:
        cause = f"there is no {MANIFEST_NAME} of ours and no .i16 file directly in it"
    raise CorpusError(printable(f"{folder} holds no finished corpus: {cause}"))


def _by_number(name: str) -> tuple[list[str | int], str]:
    parts = re.split("([0-9]+)", Path(name).stem.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _bare_splits(folder: Path, names: list[str]) -> list[str]:
    """Names that state no split are the training data if they can only be one numbered series."""
    splits = [split_of(name, CorpusError) for name in names]
    unnamed = [name for name, split in zip(names, splits, strict=True) if not split]
    if unnamed and ("train" in splits or len(set(map(words_of, unnamed))) > 1):
        more = f" and {len(unnamed) - 1:,} more" if unnamed[1:] else ""
        message = f"the split of {folder / unnamed[0]}{more} is unclear"
        raise CorpusError(printable(f"{message}: put 'train', 'val' or 'test' in each name"))
    return [split or "train" for split in splits]


def _bare_shards(folder: Path, names: list[str], split: str) -> list[KnownFile]:
    splits = _bare_splits(folder, names)
    chosen = [name for name, stated in zip(names, splits, strict=True) if stated == split]
    if not chosen:
        message = f"{folder} has no {split} split: no .i16 file has {split!r} in its name"
        raise CorpusError(printable(message))

    return [_bare_shard(folder / name) for name in chosen]


def _bare_shard(path: Path) -> KnownFile:
    if not path.is_file():
        raise CorpusError(printable(f"{path}: not a regular file, or a link to nothing"))
    if (size := path.stat().st_size) % 2:
        raise CorpusError(printable(f"{path}: has {size:,} bytes, but each id takes 2"))
    head = np.fromfile(path, "<i2", _CHECKED_IDS)
    if len(strange := head[(head < 0) | (head >= VOCAB_SIZE)]):
        expected = f"the id stream is little-endian int16 from 0 to {VOCAB_SIZE - 1}"
        raise CorpusError(printable(f"{path} holds the id {strange[0]}, but {expected}"))
    _check(shard := KnownFile(str(path), size))
    return shard


def _status(shard: KnownFile, source: str) -> os.stat_result:
    try:
        status = os.stat(shard.path)
    except FileNotFoundError:
        found = "missing"
    else:
        if status.st_size == shard.size:
            return status
        found = f"has {status.st_size:,} bytes"
    raise CorpusError(printable(f"{shard.path}: {found}, but {source} {shard.size:,} bytes"))


def _check(shard: KnownFile, fault: str = "has changed since the corpus was opened") -> None:
    try:
        if shard.is_unchanged():
            return
    except FileNotFoundError:
        pass
    _status(shard, "when the corpus was opened it had")
    raise CorpusError(printable(f"{shard.path}: {fault}"))


def _map(path: str, _stamp: object) -> NDArray[np.int16]:
    """The stamp is in the cache's key, so a file that was replaced is mapped again."""
    # A plain array is sliced several times faster than a memmap.
    return np.asarray(np.memmap(path, "<i2", "r"))
