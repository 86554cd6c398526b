"""Nothing that is held out is trained on: equal documents, and splits that names state."""

import random
import re
from collections import Counter

import pytest

from tests.corpus.support import (
    assert_holds,
    build,
    faults_in,
    json_lines,
    numbered,
    rebuild,
    refusal,
    run,
    sizes,
    texts_in,
    write,
)

pytestmark = pytest.mark.filterwarnings("error")


def split(texts, **options):
    rebuild(write("a.jsonl", json_lines(texts)), **options)
    return texts_in(), texts_in(split="val")


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_thousand_documents_given_twice(shuffle):
    train, val = split(numbered(1000) * 2, val_share=0.01, shuffle=shuffle)
    assert set(train).isdisjoint(val)
    assert sorted(train + val) == sorted(numbered(1000) * 2)
    assert 10 <= len(val) <= 30


@pytest.mark.parametrize("seed", range(30))
def test_equal_documents_land_in_one_split_and_neither_is_empty(seed):
    rng = random.Random(seed)
    texts = rng.choices("abcde"[: rng.randint(1, 5)], k=rng.randint(1, 12))
    with sizes(DOCUMENTS_AT_ONCE=3):
        train, val = split(texts, val_share=rng.choice([0.01, 0.5, 0.99]), seed=seed)
    assert train == [text for text in texts if text not in val]
    assert Counter(train + val) == Counter(texts)
    assert train
    assert bool(val) == (len(set(texts)) > 1)


def test_copies_that_do_not_clash_move_nothing():
    texts = numbered(50)
    val = split(texts, val_share=0.1)[1]
    assert split([each if each in val else "same" for each in texts], val_share=0.1)[1] == val


def test_a_common_document_does_not_take_over_the_held_out_split():
    texts = [each for text in numbered(200) for each in (text, "Page not found")]
    assert "Page not found" not in split(texts, val_share=0.05)[1]


def test_a_copy_in_another_format_is_equal():
    write("in/a.txt", "one\r\n|two")
    write("in/b.jsonl", json_lines(["two", "one"]))
    with sizes(BLOCK_BYTES=2, IN_PLACE_BYTES=0):
        build("in", separator="|", val_share=0.5)
    assert sorted([texts_in(), texts_in(split="val")]) == [["one"] * 2, ["two"] * 2]


def files(*names):
    """Each holds its own name."""
    return [write(f"in/{name}", json_lines([name])) for name in names]


@pytest.mark.parametrize("given", ["folder", "glob", "files"])
@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("Train/0.jsonl", "dev/0.jsonl", "TEST/0.jsonl"),
        ("d/c4-train.001.json", "d/c4-valid.001.json", "d/c4-test.001.json"),
    ],
)
def test_names_state_the_splits(names, given):
    paths = files(*names)
    sources = {"folder": ["in"], "glob": ["in/**/*.json*"], "files": paths}[given]
    result = run("corpus", *sources, "--out", "out")
    assert "left out: 1 test files" in result.output
    assert_holds(names[:1])
    assert texts_in(split="val") == [names[1]]


@pytest.mark.parametrize("options", [{}, {"dedupe": True, "shuffle": True}], ids=str)
def test_a_copy_of_a_validation_document_is_not_trained_on(options):
    write("in/train.jsonl", json_lines(["a", "b"]))
    write("in/val.jsonl", json_lines(["b", "c"]))
    assert build("in", **options).counts["duplicates"] == 1
    assert (texts_in(), sorted(texts_in(split="val"))) == (["a"], ["b", "c"])


def test_with_no_validation_file_the_share_is_drawn():
    write("in/train.jsonl", json_lines(numbered(10)))
    files("test.jsonl")
    assert build("in", val_share=0.2).counts["test_files"] == 1
    assert (len(texts_in()), len(texts_in(split="val")), faults_in()) == (8, 2, [])


def test_a_share_beside_a_validation_file_is_said_to_be_unused():
    with pytest.warns(UserWarning, match="--val-share has no effect"):
        build(files("train.jsonl", "val.jsonl"), val_share=0.5)


@pytest.mark.parametrize(
    "names",
    [
        ["test.jsonl"],
        ["val-0.jsonl", "val-1.jsonl"],
        ["test/a.jsonl", "test/b.jsonl"],
        ["contest.jsonl", "night_train.jsonl", "valley.jsonl"],
    ],
)
def test_names_that_hold_nothing_out(names):
    build(files(*names))
    assert_holds(names)


def test_the_title_of_a_text_states_no_split():
    build([write("in/a.txt", "a"), write("in/the_acid_test.txt", "b")], "titles")
    assert_holds(["a", "b"], "titles")
    write("in/a_test.txt", "c")
    assert "--split-by" in refusal("in")


@pytest.mark.parametrize(
    ("names", "words", "by_names"),
    [
        (["a.jsonl", "acid_test.jsonl"], "a.jsonl is named for no split.*acid_test", 1),
        (["train/a.jsonl", "train/test.jsonl", "val/a.jsonl"], "test and train", 2),
    ],
)
def test_an_unclear_split_is_an_error_that_says_how_to_choose(names, words, by_names):
    files(*names)
    assert re.search(f"{words}.*--split-by names.*--split-by share", refusal("in", skip_bad=True))
    build("in", split_by="names")
    assert_holds(names[:by_names])
    rebuild("in", split_by="share")
    assert_holds(names)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"val": '"a"', "test": '"b"'}, "every input"),
        ({"train": '"a"', "val": '"a"'}, "training files"),
        ({"train": '"a"', "val": ""}, "no documents"),
    ],
)
def test_a_stated_split_that_is_empty(contents, words):
    assert words in refusal([write(f"{name}.jsonl", text) for name, text in contents.items()])
