"""`atom-fast verify`"""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast.corpus import _manifest
from tests.corpus.support import BOS, EOS, build, faults_in, json_lines, numbered, run, write

SHARD = Path("out/train_001.i16")


@pytest.fixture(autouse=True)
def manifest(_in_an_empty_folder):
    return build(write("a.jsonl", json_lines(numbered(12))), shard_ids=200, val_share=0.25)


@contextlib.contextmanager
def edited_manifest():
    saved = json.loads(Path("out/manifest.json").read_text())
    yield saved
    write("out/manifest.json", json.dumps(saved))


def forge(ids):
    """A shard whose size and hash are right, so that only its structure can give it away."""
    raw = np.array(ids, "<i2").tobytes()
    write(SHARD, raw)
    with edited_manifest() as saved:
        saved["shards"][1].update(ids=len(ids), sha256=hashlib.sha256(raw).hexdigest())


def assert_found(*patterns):
    result = run("verify", "out")
    assert result.exit_code == 1
    for pattern in patterns:
        assert re.search(pattern, result.output), result.output


def test_a_sound_corpus(manifest):
    write("out/notes.md", "other files are no fault")
    result = run("verify", "out")
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"{len(manifest.shards)} shards: 12 documents" in result.stdout
    steps = []
    assert list(_manifest.faults(Path("out"), steps.append)) == []
    assert sum(steps) == sum(path.stat().st_size for path in Path("out").glob("*.i16"))


def test_one_changed_letter_is_one_fault():
    write(SHARD, SHARD.read_bytes().replace(b"e\0n\0d", b"a\0n\0d", 1))
    assert faults_in() == [f"{SHARD}: its SHA-256 is not the manifest's"]


def test_every_fault_is_printed():
    os.remove("out/train_000.i16")
    os.truncate(SHARD, 7)
    os.remove("out/val.i16")
    os.mkfifo("out/val.i16")
    write("out/train_099.i16", "")
    assert_found(
        "train_000.i16: missing",
        "train_001.i16: has 7 bytes",
        "train_001.i16: id 3: ends inside a document",
        "val.i16: not a regular file",
        "train_099.i16: .* not list",
    )


@pytest.mark.parametrize(
    ("ids", "fault"),
    [
        ([97, 264, EOS], "id 0: a document starts with 97"),
        ([BOS, 97, 256, 264, EOS], "id 2: PAD"),
        ([BOS, 97, 265, EOS], "id 2: 265 is not"),
        ([BOS, -1, 264, EOS], "id 1: -1 is not"),
        ([BOS, 97, 259, 264, EOS], "id 3: a marker after no bytes"),
        ([BOS, 97, EOS], "id 2: EOS after a span with no marker"),
        ([BOS, 97, 259, BOS, 97, 264, EOS], "id 3: BOS inside a document"),
        ([BOS, 97, 264], "id 3: ends inside a document"),
    ],
)
def test_a_fault_of_structure_has_its_offset(ids, fault):
    forge(ids)
    assert_found(f"train_001.i16: {fault}")


@settings(max_examples=100)
@given(
    st.lists(
        st.sampled_from([[BOS, 0, 259, 255, 97, 264, EOS], [BOS, 97, 260], [BOS, EOS]])
        | st.sampled_from([-32768, 97, 256, BOS, EOS, 259, 264, 265, 353]).map(lambda each: [each]),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 5),
)
def test_structure_agrees_with_a_regular_expression(pieces, block):
    ids = [each for piece in pieces for each in piece]
    forge(ids)
    letters = {0: "b", 97: "b", 255: "b", BOS: "<", EOS: ">", 259: "m", 260: "m", 264: "m"}
    spelt = "".join(letters.get(each, "?") for each in ids)
    sound = re.match(r"(<(b+m)*>)*(<(b+m)*b*)?", spelt).end()
    expected = [] if sound == len(ids) and ids[-1] == EOS else [str(sound)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_manifest, "_BLOCK_IDS", block)
        assert re.findall(r"train_001.i16: id (\d+)", "\n".join(faults_in()))[:1] == expected


@pytest.mark.parametrize(
    "name",
    [
        *(f"counts.{split}_{what}" for split in ("train", "val") for what in ("documents", "ids")),
        *("counts.text_bytes", "counts.skipped", "boundaries.whitespace", "boundaries.eos"),
    ],
)
def test_a_wrong_count(name):
    table, key = name.split(".")
    with edited_manifest() as saved:
        saved[table][key] += 1
    assert_found(f"manifest.json: {name} is", "found 1 fault\n")


def test_a_wrong_number_of_documents_in_a_shard():
    with edited_manifest() as saved:
        saved["shards"][1]["documents"] += 1
        saved["counts"]["train_documents"] += 1
    assert_found(r"train_001.i16: has \d+ documents")


@pytest.mark.parametrize(
    "edit",
    [
        lambda saved: saved.update(version="corpus-v2"),
        lambda saved: saved.update(id_stream="atom-fractus-v2"),
        lambda saved: saved.pop("shards"),
        lambda saved: saved.update(counts=[]),
        lambda saved: saved.update(skipped={"bad_json": "1"}),
        lambda saved: saved["shards"][0].update(ids="many"),
        lambda saved: saved["shards"][0].update(file="../a.jsonl"),
    ],
    ids=["version", "id stream", "no shards", "counts", "skipped", "ids", "outside the folder"],
)
def test_a_malformed_manifest(edit):
    with edited_manifest() as saved:
        edit(saved)
    assert_found("Error: .*manifest")


@pytest.mark.parametrize("content", [None, b"", b"[]", b"\xff"])
def test_a_missing_or_unreadable_manifest(content):
    os.remove("out/manifest.json")
    if content is not None:
        write("out/manifest.json", content)
    assert_found("manifest")
    assert len(faults_in()) == 1
