"""The description of a finished corpus, `corpus-v1`."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from atom_fast._base.pickles import PickledByName
from atom_fast._base.printable import printable
from atom_fast.corpus._errors import CorpusError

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


@dataclasses.dataclass(frozen=True)
class Shard(PickledByName, once_in="corpus"):
    """One file of a corpus. `file` is its name in the corpus's folder."""

    file: str
    split: Literal["train", "val"]
    documents: int
    ids: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Manifest(PickledByName, once_in="corpus"):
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
