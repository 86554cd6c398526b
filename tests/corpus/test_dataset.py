"""`CorpusDataset`"""

import os
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from atom_fast import CorpusDataset
from atom_fast.corpus import CorpusError
from tests.corpus.support import build, ids_in, json_lines, numbered, stream, write


@pytest.fixture
def ids():
    build(write("a.jsonl", json_lines(numbered(12))), shard_ids=100, val_share=0.25)
    return ids_in()


def windows_of(ids, window, stride):
    return [ids[start : start + window] for start in range(0, len(ids) - window + 1, stride)]


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(("window", "stride"), [(1, None), (16, None), (16, 1), (7, 30), (250, 9)])
@pytest.mark.usefixtures("ids")
def test_windows_cross_documents_and_shards(window, stride, split):
    dataset = CorpusDataset("out", window, split, stride=stride)
    expected = windows_of(ids_in(split=split), window, stride or window)
    assert len(dataset) == len(expected)
    assert [item.tolist() for item in dataset] == expected


def test_a_window_as_long_as_the_split_or_longer(ids):
    assert [item.tolist() for item in CorpusDataset("out", len(ids))] == [ids]
    assert len(CorpusDataset("out", len(ids) + 1)) == 0
    assert len(CorpusDataset("out", len(ids) + 9, stride=1)) == 0


def test_indices(ids):
    dataset, expected = CorpusDataset("out", 16), windows_of(ids, 16, 16)
    for index in (-1, -len(expected), np.int8(15), torch.tensor(3)):
        assert dataset[index].tolist() == expected[index]
    for index in (len(expected), -len(expected) - 1):
        with pytest.raises(IndexError, match=str(index)):
            dataset[index]
    with pytest.raises(TypeError):
        dataset[1.0]


def test_an_item_is_an_int64_tensor_of_its_own(ids):
    dataset = CorpusDataset("out", 16)
    assert dataset[0].dtype == torch.int64
    dataset[0].zero_()
    assert dataset[0].tolist() == ids[:16]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("window", 0, ValueError),
        ("window", 2.0, TypeError),
        ("stride", 0, ValueError),
        ("stride", True, TypeError),
        ("split", "test", ValueError),
    ],
)
@pytest.mark.usefixtures("ids")
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"{name} must be"):
        CorpusDataset("out", **{"window": 4, name: value})


def test_an_absent_corpus_or_split():
    with pytest.raises(CorpusError, match="no finished corpus: there is no such folder"):
        CorpusDataset("out", 4)
    os.mkdir("out")
    with pytest.raises(CorpusError, match="no finished corpus: there is no manifest"):
        CorpusDataset("out", 4)
    build(write("a.txt", "a"))
    with pytest.raises(CorpusError, match=r"no val split.*val_share"):
        CorpusDataset("out", 4, "val")


@pytest.mark.parametrize(
    ("damage", "words"),
    [(os.remove, "missing"), (lambda path: os.truncate(path, 6), "has 6 bytes")],
)
@pytest.mark.usefixtures("ids")
def test_a_damaged_shard_is_named_on_opening_or_on_first_use(damage, words):
    opened = CorpusDataset("out", 4)
    damage("out/train_001.i16")
    for use in (lambda: CorpusDataset("out", 4), lambda: list(opened)):
        with pytest.raises(CorpusError, match=f"train_001.i16: {words}"):
            use()


def test_a_pickle_holds_no_ids_and_works_from_another_folder(monkeypatch):
    build(write("a.txt", "ferry " * 5000))
    dataset = CorpusDataset("out", 8)
    last = dataset[-1]
    saved = pickle.dumps(dataset)
    assert len(saved) < 2000
    assert b"_dataset" not in saved.replace(os.fsencode(Path.cwd().name), b"")
    monkeypatch.chdir("out")
    assert torch.equal(pickle.loads(saved)[-1], last)


def test_data_loader_workers(ids):
    loader = DataLoader(CorpusDataset("out", 16), batch_size=4, num_workers=2)
    assert torch.cat(list(loader)).tolist() == windows_of(ids, 16, 16)


def test_a_thousand_shards_keep_their_order_and_few_descriptors():
    texts = [str(number) for number in range(1010)]
    build(write("a.txt", "|".join(texts)), separator="|", shard_ids=1)
    before = psutil.Process().num_fds()
    dataset = CorpusDataset("out", 50)
    assert [item.tolist() for item in dataset] == windows_of(stream(texts), 50, 50)
    assert psutil.Process().num_fds() - before < 100
