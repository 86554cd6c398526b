"""Folders of `.i16` files with no manifest, as `CorpusDataset` and `CorpusLanes` open them."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from atom_fast import CorpusDataset, CorpusError, CorpusLanes
from tests.corpus.support import build, ids_in, json_lines, numbered, write, write_shards


def through_a_dataset(split="train"):
    return [item.item() for item in pickle.loads(pickle.dumps(CorpusDataset("out", 1, split)))]


def through_lanes(split="train"):
    lanes = CorpusLanes("out", 1, 1, split)
    return [next(lanes)[0].item() for _ in range(lanes.batches_per_pass)]


@pytest.fixture(params=[through_a_dataset, through_lanes])
def read(request):
    return request.param


def write_named(*names):
    """Each file holds one id: its place among the names."""
    for place, name in enumerate(names):
        write(f"out/{name}", np.array([place], "<i2").tobytes())


@pytest.mark.parametrize("manifest", [None, '{"version": 1, "shards": 3}', "[]"])
def test_a_corpus_reads_the_same_with_no_manifest_or_another_tools(read, manifest):
    build(write("a.jsonl", json_lines(numbered(12))), shard_ids=100, val_share=0.25)
    os.remove("out/manifest.json")
    if manifest:
        write("out/manifest.json", manifest)
    assert (read(), read("val")) == (ids_in(), ids_in(split="val"))


@pytest.mark.parametrize(
    ("train", "val", "neither"),
    [
        (["train_2.i16", "train_10.i16"], ["val.i16"], ["._train_2.i16", "train_3.i16.part"]),
        (["train.i16", "TRAIN_1.I16"], ["val_9.i16", "val_10.i16"], ["test.i16", "notes.txt"]),
        (["interval9.i16", "Interval_10.i16"], ["wiki.valid.i16"], ["wiki-test.i16"]),
        (["train_0.i16"], ["train_heldout.i16"], ["train_heldout_test.i16"]),
        (["books_train.i16", "wikiTrain.i16"], ["trainHoldOut.i16"], ["testset.i16"]),
        (["shard_0.i16", "shard_1.i16"], ["held-out.i16"], []),
    ],
)
def test_names_give_the_split_and_the_order(read, train, val, neither):
    write_named(*train, *val, *neither)
    assert read() + read("val") == list(range(len(train + val)))
    assert len(read()) == len(train)


@pytest.mark.parametrize("other", ["train_0.i16", "shard_0.i16"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_an_unclear_split_is_refused(read, other, split):
    write_named("extra.i16", other, "val.i16")
    with pytest.raises(CorpusError, match=r"split of .*extra\.i16.* is unclear: put 'train'"):
        read(split)


def test_shards_of_a_build_that_was_cut_short_stay_refused(read, monkeypatch):
    source, replace = write("a.jsonl", json_lines(numbered(12))), Path.replace

    def interrupted(path, target):
        if Path(target).name == "train_001.i16":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            build(source, shard_ids=100)
    with pytest.raises(CorpusError, match="JSON"):
        build(write("b.jsonl", '{"text": oops'), overwrite=True)
    with pytest.raises(CorpusError, match="cut short"):
        read()
    build(source, shard_ids=100, overwrite=True)
    assert read() == ids_in()
    assert not list(Path("out").glob(".*"))


def test_empty_shards_add_nothing(read):
    write_shards([[], [1], [], [], [2], []])
    assert read() == [1, 2]


def test_ids_of_another_kind_are_refused(read):
    write("out/train.i16", np.array([257, 104], ">i2").tobytes())
    with pytest.raises(CorpusError, match=r"train\.i16 holds the id 26624.*little-endian"):
        read()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: write("out/train_1.i16", b"abc"), "train_1.i16: has 3 bytes, but each id takes 2"),
        (lambda: os.mkdir("out/train_1.i16"), "train_1.i16: not a regular file"),
        (lambda: os.symlink("gone", "out/train_1.i16"), "train_1.i16: .* a link to nothing"),
        (lambda: write("out/.unfinished/job.json", "{}"), "holds no finished corpus"),
        (lambda: write("out/manifest.json", '{"version": "corp'), "is not the manifest"),
        (lambda: write("out/manifest.json", '{"version": "corpus-v2"}'), "this release reads"),
        (lambda: Path("out/train_0.i16").rename("out/val.i16"), "no train split"),
        (lambda: write("out/training_val.i16", b""), "training_val.i16 is named for train and val"),
        (lambda: Path("out/train_0.i16").rename("out/a.bin"), r"no \.i16 file directly in it"),
        (lambda: Path("out").rename("moved"), "there is no such folder"),
    ],
)
def test_what_is_refused(read, spoil, words):
    write_named("train_0.i16")
    spoil()
    with pytest.raises(CorpusError, match=words):
        read()
