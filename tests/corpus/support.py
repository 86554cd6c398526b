"""Writes inputs, builds corpora and reads shards back without the builder's help."""

import bz2
import contextlib
import csv
import functools
import gzip
import io
import json
import lzma
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

from atom_fast import AtomTokenizer, build_corpus, reference
from atom_fast.cli import main
from atom_fast.corpus import CorpusError, _settings
from atom_fast.corpus._manifest import faults
from tests.selection import HAS_TORCH

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "atom_fast.cli"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process would compile the package.
PATIENCE = 300  # Seconds after which a test is taken to hang.

BOS, EOS = 257, 258
SEPARATOR = "<|endoftext|>"
TEXTS = [
    "The ferry left at 6.\nNobody waved.",
    'Un café, "très" serré.\n\n\tC:\\deux',
    "钢琴留下了。🎹 x2",
    "  blanks at both ends  ",
]
WORDS = ["ferry", "piano", "harbour,", "été", "42", "钢琴", "🎹", "left.\n", "a", "x" * 40]

zstd_compress = zstd.compress
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": zstd_compress,
    "xz": functools.partial(lzma.compress, preset=0),
    "bz2": bz2.compress,
}


def numbered(count, words=6):
    """Different documents of uneven lengths, which sort in the order given."""
    rng = random.Random(count)
    bodies = (" ".join(rng.choices(WORDS, k=rng.randint(1, words))) for _ in range(count))
    return [f"{number:06} {body} end" for number, body in enumerate(bodies)]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_shards(shards):
    for number, ids in enumerate(shards):
        write(f"out/train_{number:03}.i16", np.array(ids, "<i2").tobytes())


def json_lines(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def write_arrow(name, table, new=pa.ipc.new_stream, rows=3):
    with new(str(write(name, b"")), table.schema) as writer:
        writer.write_table(table, rows)
    return Path(name)


def write_large(name, megabytes):
    """JSON Lines that keep two workers busy for long enough to be interrupted."""
    bodies = [json.dumps(text)[1:] for text in numbered(100, words=200)]
    count = megabytes * 10**6 * len(bodies) // sum(map(len, bodies))
    return write(
        name, "".join(f'{{"text": "{megabytes}.{n} {bodies[n % 100]}}}\n' for n in range(count))
    )


@contextlib.contextmanager
def sizes(**values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setattr(_settings, name, value)
        yield


def build(sources, out="out", **options):
    """In this process, and with nothing held out, unless the options say otherwise."""
    return build_corpus(sources, out, **{"workers": 1, "val_share": 0, **options})


def rebuild(sources, **options):
    shutil.rmtree("out", ignore_errors=True)
    return build(sources, **options)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@functools.cache
def encoded(document, **settings):
    raw = document.encode() if isinstance(document, str) else document
    # The reference needs torch. tests/atoms holds the compiled encoder to it.
    encoder = reference.AtomTokenizer if HAS_TORCH else AtomTokenizer
    return encoder(**settings).encode_bytes(raw)


def stream(documents, **settings):
    return [each for document in documents for each in encoded(document, **settings)]


def shard_paths(folder="out", split="train"):
    return sorted(Path(folder).glob(f"{split}*.i16"), key=lambda path: (len(path.name), path.name))


def ids_in(folder="out", split="train"):
    return [each for path in shard_paths(folder, split) for each in ids_of(path)]


def ids_of(path):
    return np.fromfile(path, "<i2").tolist()


def texts_of(ids):
    documents, pending = [], bytearray()
    for each in ids:
        if each < 256:
            pending.append(each)
        elif each == EOS:
            documents.append(pending.decode(errors="surrogateescape"))
            pending.clear()
    return documents


def texts_in(folder="out", split="train"):
    return texts_of(ids_in(folder, split))


def faults_in(folder="out"):
    return list(faults(Path(folder), lambda _: None))


def snapshot(folder="out", pattern="*"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern) if path.is_file()}


def assert_same_corpus(folder, other):
    # Names first: a diff of megabytes would take minutes to print.
    assert sorted(os.listdir(folder)) == sorted(os.listdir(other))
    ours, theirs = snapshot(folder), snapshot(other)
    assert [name for name in ours if ours[name] != theirs[name]] == []


def assert_holds(documents, folder="out", **settings):
    raw = [each.encode() if isinstance(each, str) else each for each in documents]
    assert texts_in(folder) == [each.decode(errors="surrogateescape") for each in raw]
    assert ids_in(folder) == stream(raw, **settings)
    assert faults_in(folder) == []


def refusal(sources, **options):
    """The message of a build that must stop and leave nothing."""
    with pytest.raises(CorpusError) as caught:
        build(sources, **options)
    assert list(Path("out").rglob("*")) == []
    return str(caught.value)
