"""The split that a name states."""

import pytest

from atom_fast._base.splits import split_of

NAMES = {
    "train": ["train.jsonl", "data/train-00000-of-00002.parquet", "TRAINING/a.txt", "trainset2"],
    "val": [
        "validation/0.txt",
        "wiki.valid.raw",
        "myDevSet.csv",
        "train_heldout",
        "train/hold-out",
    ],
    "test": ["test.jsonl.gz", "c4_test01.json", "heldout_test.txt"],
    None: ["interval.txt", "latest/contest.txt", "trainée.txt", "household outings.txt", ""],
}


@pytest.mark.parametrize("split", NAMES)
def test_whole_words_state_the_split(split):
    assert {name: split_of(name) for name in NAMES[split]} == dict.fromkeys(NAMES[split], split)


@pytest.mark.parametrize("name", ["train_val.txt", "trainval.txt", "train/dev.txt"])
def test_two_splits_are_refused(name):
    with pytest.raises(KeyError, match=f"{name} is named for train and val"):
        split_of(name, KeyError)
