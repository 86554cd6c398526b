"""A corpus saved in the format `corpus-v1`. Users have such folders, so never record it again."""

import json
from pathlib import Path

from atom_fast import CorpusDataset
from atom_fast.corpus import Manifest
from tests.corpus.support import ROOT, build, ids_in, run, snapshot, stream, texts_in

RECORDED = ROOT / "tests/data/corpus-v1"
SOURCE = RECORDED / "source.jsonl"


def test_it_opens_and_verifies():
    assert run("verify", RECORDED).exit_code == 0
    texts = texts_in(RECORDED) + texts_in(RECORDED, "val")
    assert sorted(texts) == sorted(set(map(json.loads, SOURCE.read_bytes().splitlines())))
    for split in ("train", "val"):
        ids = [item.item() for item in CorpusDataset(RECORDED, 1, split)]
        assert ids == ids_in(RECORDED, split) == stream(texts_in(RECORDED, split))


def test_the_same_seed_gives_the_same_bytes():
    build(SOURCE, **Manifest.read(RECORDED).settings)
    assert snapshot("out", "*.i16") == snapshot(RECORDED, "*.i16")
    manifests = [json.loads(Path(each, "manifest.json").read_text()) for each in ("out", RECORDED)]
    for manifest in manifests:
        del manifest["inputs"]["fingerprint"]  # Each checkout has its own paths and times.
    assert manifests[0] == manifests[1]
