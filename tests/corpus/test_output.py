"""Shards, the held-out split, the manifest, and the options that choose and order documents."""

import hashlib
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from atom_fast import build_corpus
from atom_fast.corpus import Manifest
from atom_fast.corpus._collector import ENTRY, task_file
from atom_fast.corpus._layout import lay_out
from atom_fast.corpus._manifest import SHARD_NAME
from atom_fast.corpus._settings import Settings
from tests.corpus.support import (
    BOS,
    EOS,
    SEPARATOR,
    assert_holds,
    assert_same_corpus,
    build,
    encoded,
    faults_in,
    ids_in,
    ids_of,
    json_lines,
    numbered,
    rebuild,
    shard_paths,
    sizes,
    snapshot,
    stream,
    texts_in,
    texts_of,
    write,
)

LABELS = ["whitespace", "punctuation", "newline", "class_transition", "max_span", "eos"]


def source(texts):
    return write("a.jsonl", json_lines(texts))


@pytest.mark.parametrize("limit", [1, 150, 400])
def test_shards_are_cut_between_documents_and_as_late_as_possible(limit):
    texts = numbered(20)
    texts[7] = "long " * 100
    build(source(texts), shard_ids=limit)
    assert_holds(texts)
    paths = shard_paths()
    assert [path.name for path in paths] == [f"train_{n:03}.i16" for n in range(len(paths))]
    shards = [ids_of(path) for path in paths]
    for ids in shards:
        assert (ids[0], ids[-1]) == (BOS, EOS)
        assert len(ids) <= limit or ids.count(EOS) == 1
    for ids, following in itertools.pairwise(shards):
        assert len(ids) + following.index(EOS) + 1 > limit


@pytest.mark.parametrize(("spare", "documents"), [(0, [2, 2]), (-1, [1, 1, 1, 1])])
def test_a_shard_may_be_exactly_full(spare, documents):
    manifest = build(source(["abc"] * 4), shard_ids=2 * len(encoded("abc")) + spare)
    assert [shard.documents for shard in manifest.shards] == documents


def test_the_manifest_describes_the_shards():
    texts = [*numbered(30), "a1b2"]
    write("a.jsonl", json_lines([*texts, "", "", "abc", *texts[:3]]) + "{\n" * 4)
    options = {"dedupe": True, "min_bytes": 4, "skip_bad": True, "val_share": 0.2, "shard_ids": 500}
    returned = build("a.jsonl", **options)
    saved = json.loads(Path("out/manifest.json").read_text())
    assert returned == Manifest.read("out")
    assert (saved["version"], saved["id_stream"]) == ("corpus-v1", "atom-fractus-v1")
    assert saved["settings"].items() >= options.items()
    assert (saved["inputs"]["files"], saved["inputs"]["bytes"]) == (1, os.path.getsize("a.jsonl"))
    assert saved["counts"] == {
        "train_documents": 25,
        "train_ids": len(ids_in()),
        "val_documents": 6,
        "val_ids": len(ids_in(split="val")),
        "text_bytes": len("".join(texts).encode()),
        "empty": 2,
        "too_short": 1,
        "duplicates": 3,
        "skipped": 4,
        "repeated_files": 0,
    }
    ids = stream(texts)
    assert saved["boundaries"] == {label: ids.count(259 + n) for n, label in enumerate(LABELS)}
    paths = {split: shard_paths(split=split) for split in ("train", "val")}
    assert saved["shards"] == [
        {
            "file": path.name,
            "split": split,
            "documents": ids_of(path).count(EOS),
            "ids": len(ids_of(path)),
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        }
        for split in paths
        for path in paths[split]
    ]
    assert set(os.listdir("out")) == {"manifest.json", *(s["file"] for s in saved["shards"])}


def test_the_defaults():
    assert build_corpus(source(["a", "b"]), "out").settings == {
        "format": None,
        "separator": None,
        "field": None,
        "encoding": "utf-8",
        "keep_bytes": False,
        "skip_bad": False,
        "min_bytes": 1,
        "dedupe": False,
        "shuffle": False,
        "seed": 0,
        "val_share": 0.01,
        "shard_ids": 100_000_000,
        "max_span_bytes": 32,
        "pack_mode": "linguistic",
    }


def test_min_bytes_counts_utf8_after_trimming():
    write("a.txt", "abc|abcd|éé|\nabc\r\n|🎹")
    assert build("a.txt", separator="|", min_bytes=4).counts["too_short"] == 2
    assert_holds(["abcd", "éé", "🎹"])


@pytest.mark.parametrize(
    ("count", "share", "held_out"),
    [
        (50, 0, 0),
        (50, 0.1, 5),
        (50, 0.114, 6),
        (50, 0.104, 5),
        (50, 1e-9, 1),
        (3, 0.99, 2),
        (1, 0.5, 0),
    ],
)
def test_the_held_out_share(count, share, held_out):
    texts = numbered(count)
    build(source(texts), val_share=share, shard_ids=200)
    val = texts_in(split="val")
    assert len(val) == held_out
    assert Path("out/val.i16").exists() == bool(held_out)
    assert ids_in(split="val") == stream(val)
    assert_holds([text for text in texts if text not in val])


def test_the_seed_picks_one_document_from_each_stretch():
    texts, picks = numbered(50), set()
    for seed in range(3):
        rebuild(source(texts), val_share=0.1, seed=seed)
        places = tuple(texts.index(text) for text in texts_in(split="val"))
        assert [place // 10 for place in places] == [0, 1, 2, 3, 4]
        picks.add(places)
    assert len(picks) == 3


def test_dedupe_keeps_the_first_across_files_and_formats():
    write("in/a.txt", "two\r\nlines\r\n|b|B|b")
    write("in/b.jsonl", json_lines(["c", "two\nlines", "b ", "c"]))
    with sizes(BLOCK_BYTES=3, IN_PLACE_BYTES=0):
        assert build("in", separator="|", dedupe=True).counts["duplicates"] == 3
    assert_holds(["two\nlines", "b", "B", "c", "b "])


def test_dedupe_leaves_no_document_in_both_splits():
    texts = numbered(20)
    build(source(texts * 5), dedupe=True, shuffle=True, val_share=0.5)
    assert sorted(texts_in() + texts_in(split="val")) == texts


@pytest.mark.parametrize(("count", "first"), [(1000, "train_000.i16"), (1001, "train_0000.i16")])
def test_the_names_of_many_shards_sort_in_order(count, first, tmp_path):
    """Of the plan alone, as a thousand shards take seconds to write."""
    entries = np.zeros(count, ENTRY)
    entries["ids"] = 5
    entries.tofile(task_file(tmp_path, 0, "entries"))
    settings = Settings(**build(write("a.txt", "a"), shard_ids=5).settings)
    names = [plan.file for plan in lay_out(tmp_path, 1, count, settings, is_stated=False)]
    assert (names[0], len(names)) == (first, count)
    assert names == sorted(set(names))
    assert all(map(SHARD_NAME.match, names))


def test_a_shuffle_is_fixed_by_its_seed_and_mixes_files_and_shards():
    texts = numbered(60)
    write("in/a.jsonl", json_lines(texts[:30]))
    write("in/b.txt", "|".join(texts[30:]))
    orders = []
    for seed in (1, 1, 2):
        rebuild("in", separator="|", shuffle=True, seed=seed, shard_ids=1000)
        orders.append(texts_in())
        assert sorted(orders[-1]) == texts
        assert_holds(orders[-1])
        assert {text < texts[30] for text in texts_of(ids_of(shard_paths()[0]))} == {False, True}
    assert texts != orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("mixed", [False, True], ids=["in order", "deduped and shuffled"])
def test_the_bytes_depend_on_neither_workers_nor_task_sizes(mixed):
    texts = numbered(300)
    write("in/a.jsonl", json_lines(texts[:150]) + "{\n")
    write("in/b.txt", f"{SEPARATOR}\n".join(texts[100:]) + SEPARATOR)
    write("in/c.txt", " ".join(texts))
    options = {"separator": SEPARATOR, "skip_bad": True, "shard_ids": 5000, "val_share": 0.1}
    options.update(dedupe=mixed, shuffle=mixed)
    build("in", "expected", **options)
    for workers, task in [(1, 700), (3 if mixed else 2, 1500)]:
        with sizes(TASK_BYTES=task, IN_PLACE_BYTES=0):
            rebuild("in", workers=workers, **options)
        assert_same_corpus("out", "expected")
    assert faults_in() == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("format", "xlsx"), ("separator", ""), ("encoding", "klingon"), ("encoding", "hex")],
        *[("min_bytes", -1), ("shard_ids", 0), ("workers", 0), ("pack_mode", "tight")],
        *[("val_share", share) for share in (-0.1, 1.5, float("nan"))],
        *[("max_span_bytes", size) for size in (0, (1 << 20) + 1)],
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=name.replace("_", "[-_ ]")):
        build(write("a.txt", "a"), **{name: value})
    assert snapshot() == {}
