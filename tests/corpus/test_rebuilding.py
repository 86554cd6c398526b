"""A second build in a folder that already holds something."""

import os
from pathlib import Path

import pytest

from atom_fast.corpus import CorpusError
from tests.corpus.support import assert_holds, build, json_lines, numbered, snapshot, write

TEXTS = numbered(10)


@pytest.fixture
def first():
    write("in/a.jsonl", json_lines(TEXTS))
    return build("in", shard_ids=150)


def identities():
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("out").iterdir()}


def assert_refused(words, **options):
    before = snapshot()
    with pytest.raises(CorpusError, match=f"(?s){words}.*--overwrite"):
        build("in", **{"shard_ids": 150, **options})
    assert snapshot() == before


def test_the_same_command_does_nothing(first):
    before = identities()
    assert build("in", shard_ids=150, workers=2) == first
    assert identities() == before


@pytest.mark.usefixtures("first")
@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"shard_ids": 151}, {"dedupe": True}, {"pack_mode": "eager"}, {"field": "text"}],
    ids=str,
)
def test_changed_settings_are_noticed(change):
    assert_refused("(setting|" + next(iter(change)).replace("_", ".") + ")", **change)


def test_a_touch_is_no_change(first):
    before = identities()
    os.utime("in/a.jsonl", (1, 1))
    assert build("in", shard_ids=150) == first
    assert identities() == before


def edit_and_restore_the_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock is coarse.
        path.write_bytes(path.read_bytes().replace(b"end", b"END"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.usefixtures("first")
@pytest.mark.parametrize(
    "change",
    [
        lambda path: write(path, json_lines(TEXTS[1:])),
        lambda path: path.rename("in/b.jsonl"),
        lambda path: write("in/new.txt", "new"),
        edit_and_restore_the_time,
    ],
    ids=["size", "path", "new file", "same size and modification time"],
)
def test_changed_inputs_are_noticed(change):
    change(Path("in/a.jsonl"))
    assert_refused("input")


def test_overwrite_removes_the_old_shards_and_nothing_else():
    build(write("a.jsonl", json_lines(TEXTS)), shard_ids=150, val_share=0.2)
    write("out/notes.md", "mine")
    build(write("b.txt", "new"), overwrite=True)
    assert sorted(os.listdir("out")) == ["manifest.json", "notes.md", "train_000.i16"]
    assert_holds(["new"])


@pytest.mark.usefixtures("first")
def test_a_failed_overwrite_keeps_the_old_corpus():
    before = identities()
    with pytest.raises(CorpusError, match=r"b\.jsonl"):
        build(write("b.jsonl", '"fine"\n{'), overwrite=True)
    assert identities() == before
    assert_holds(TEXTS)


@pytest.mark.parametrize("name", ["train_000.i16", "train_007.i16", "val.i16", "manifest.json"])
def test_the_files_of_another_tool_are_not_overwritten_unasked(name):
    write("in/a.txt", "new")
    write(f"out/{name}", "{}")
    assert_refused("")
    build("in", overwrite=True)
    assert_holds(["new"])


@pytest.mark.usefixtures("first")
def test_a_corpus_that_lost_a_shard_does_not_pass_for_finished():
    Path("out/train_001.i16").unlink()
    assert_refused("")
    build("in", shard_ids=150, overwrite=True)
    assert_holds(TEXTS)


def test_mended_input_needs_no_overwrite():
    with pytest.raises(CorpusError):
        build(write("a.jsonl", '"one"\n"two'))
    build(write("a.jsonl", '"one"\n"two"'))
    assert_holds(["one", "two"])
