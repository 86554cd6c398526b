"""`CorpusLanes`"""

import copy
import itertools
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from atom_fast import CorpusDataset, CorpusError, CorpusLanes
from atom_fast.corpus import _stretches
from atom_fast.reference.lanes import lane_batch
from tests.atoms.support import flip_a_byte
from tests.corpus.support import BOS, ROOT, build, ids_in, json_lines, numbered, write, write_shards

DATA = ROOT / "tests" / "data"


@pytest.fixture
def ids():
    build(write("a.jsonl", json_lines(numbered(12))), shard_ids=100, val_share=0.25)
    return ids_in()


def taken(lanes, count):
    return [tuple(each.tolist() for each in batch) for batch in itertools.islice(lanes, count)]


def expected(ids, steps, *shape):
    return [lane_batch(ids, step, *shape) for step in steps]


def test_by_example():
    write_shards([[10, 11, BOS], [13, 14, 15, 16]])
    lanes = CorpusLanes("out", 2, 3)
    assert lanes.batches_per_pass == 2
    assert taken(lanes, 2) == [
        ([[10, 11, BOS], [14, 15, 16]], [[11, BOS, 13], [15, 16, 10]], [[1, 0, 1], [1, 0, 0]]),
        ([[13, 10, 11], [14, 15, 16]], [[14, 11, BOS], [15, 16, 10]], [[0, 1, 0], [1, 0, 0]]),
    ]


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (3, 16), (7, 5), (40, 700)], ids=str)
@pytest.mark.usefixtures("ids")
def test_a_built_corpus_equals_the_reference(shape, split):
    lanes = CorpusLanes("out", *shape, split)
    count = 2 * lanes.batches_per_pass + 1
    assert taken(lanes, count) == expected(ids_in(split=split), range(count), *shape)


@pytest.mark.parametrize("seed", range(60))
def test_any_shards_shape_and_step_equal_the_reference(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(_stretches, "_READ_IDS_A_LANE", rng.choice([1, 7, 40, 1000]))
    monkeypatch.setattr(_stretches, "_BLOCK_IDS", rng.choice([1, 30, 200]))
    count, length, world_size = rng.randint(1, 5), rng.randint(1, 12), rng.randint(1, 3)
    total = count * world_size + rng.choice([0, 1, rng.randrange(30), rng.randrange(400)])
    ids = [rng.choice([BOS, *rng.sample(range(266), 5)]) for _ in range(total)]
    edges = [0, *sorted(rng.choices(range(total + 1), k=rng.randrange(12))), total]
    write_shards([ids[start:end] for start, end in itertools.pairwise(edges)])
    for rank in range(world_size):
        lanes = CorpusLanes("out", count, length, rank=rank, world_size=world_size)
        for step in (0, rng.randrange(50), 2**62):
            lanes.load_state_dict(lanes.state_dict() | {"step": step})
            steps = range(step, step + 30)
            assert taken(lanes, 30) == expected(ids, steps, count, length, rank, world_size)


def test_stretches_longer_than_one_read_equal_the_reference():
    ids = np.random.default_rng(0).integers(0, 266, 150_001).tolist()
    write_shards([ids[:40_000], ids[40_000:]])
    assert taken(CorpusLanes("out", 2, 1000), 110) == expected(ids, range(110), 2, 1000)


@pytest.mark.parametrize("total", [12, 13, 23, 120, 121, 251])
def test_a_pass_reaches_every_id_and_ranks_never_overlap(total):
    write_shards([range(7), range(7, total)])
    ranks = [CorpusLanes("out", 4, 5, rank=rank, world_size=3) for rank in range(3)]
    (count,) = {lanes.batches_per_pass for lanes in ranks}
    passes = [np.array(taken(lanes, count)) for lanes in ranks]
    for side in (0, 1):
        assert sorted(np.concatenate([np.unique(each[:, side]) for each in passes])) == [
            *range(total)
        ]
    assert len(np.unique([each[:-1, 0] for each in passes])) < total
    for lanes, first in zip(ranks, passes, strict=True):
        assert set(np.array(taken(lanes, 3 * count))[:, 0].flat) == set(first[:, 0].flat)


@pytest.mark.parametrize("shape", [(3, 8), (40, 700)], ids=str)
def test_a_batch_is_contiguous_and_its_own(ids, shape):
    lanes = CorpusLanes("out", *shape)
    start = lanes.state_dict()
    x, y, reset = batch = next(lanes)
    assert (x.dtype, y.dtype, reset.dtype) == (torch.int64, torch.int64, torch.bool)
    assert all(each.shape == shape and each.is_contiguous() for each in batch)
    x.zero_()
    assert taken(lanes, 2) == expected(ids, [1, 2], *shape)
    assert (y.tolist(), reset.tolist()) == lane_batch(ids, 0, *shape)[1:]
    lanes.load_state_dict(start)
    assert taken(lanes, 1) == expected(ids, [0], *shape)


def test_a_second_loop_goes_on_where_the_first_stopped(ids):
    lanes = CorpusLanes("out", 3, 8)
    assert taken(lanes, 2) + taken(lanes, 3) == expected(ids, range(5), 3, 8)


def test_the_state_of_one_rank_resumes_any_rank_in_a_moved_corpus(ids):
    first = CorpusLanes("out", 3, 8, world_size=2)
    taken(first, 11)
    torch.save(first.state_dict(), "state.pt")
    shutil.copytree("out", "moved", copy_function=shutil.copy)
    second = CorpusLanes("moved", 3, 8, rank=1, world_size=2)
    second.load_state_dict(torch.load("state.pt", weights_only=True))
    assert taken(second, 4) == expected(ids, range(11, 15), 3, 8, 1, 2)


@pytest.mark.parametrize("version", ["lanes-v1", "lanes-v2"])
@pytest.mark.parametrize("kind", ["built", "bare"])
def test_a_recorded_state_resumes(kind, version):
    shutil.copytree(DATA / "corpus-v1", "out")
    if kind == "bare":
        os.remove("out/manifest.json")
    recorded = json.loads((DATA / f"{version}-state.json").read_text())
    lanes = CorpusLanes("out", 2, 6, rank=1, world_size=2)
    lanes.load_state_dict(recorded[kind])
    assert lanes.state_dict() == recorded["built"] | {"version": "lanes-v2"}
    assert taken(lanes, 1) == [tuple(recorded["next"])]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": "lanes-v9"}, "version is 'lanes-v9', and this release reads 'lanes-v2'"),
        ({"split": "val"}, "split='val', but here split='train'"),
        ({"lanes": 4}, "lanes=4, but here lanes=3"),
        ({"length": 9}, "length=9, but here length=8"),
        ({"world_size": 2}, "world_size=2, but here world_size=1"),
        ({"ids": 5}, r"another corpus: the train split of .*out has \d+ ids, not 5"),
        ({"step": -1}, "step must be at least 0"),
        ({"step": 1.5}, "step must be an integer"),
    ],
)
def test_another_state_is_refused_by_name_and_changes_nothing(ids, change, words):
    lanes = CorpusLanes("out", 3, 8)
    state = lanes.state_dict()
    next(lanes)
    with pytest.raises(CorpusError, match=words):
        lanes.load_state_dict(state | change)
    assert taken(lanes, 1) == expected(ids, [1], 3, 8)


@pytest.mark.usefixtures("ids")
def test_what_is_no_state():
    with pytest.raises(CorpusError, match="has no 'version'"):
        CorpusLanes("out", 3, 8).load_state_dict({})
    with pytest.raises(TypeError, match="must be a mapping"):
        CorpusLanes("out", 3, 8).load_state_dict("state.pt")


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_corpus_of_the_same_size_is_refused(is_bare):
    for name, text in (("out", "the ferry"), ("other", "the piano")):
        build(write(f"{name}.txt", text), name)
        if is_bare:
            os.remove(f"{name}/manifest.json")
    with pytest.raises(CorpusError, match=r"another corpus: .*other has other ids, shards"):
        CorpusLanes("other", 2, 2).load_state_dict(CorpusLanes("out", 2, 2).state_dict())


def test_a_recorded_state_refuses_other_bare_shards():
    shutil.copytree(DATA / "corpus-v1", "out")
    os.remove("out/manifest.json")
    flip_a_byte(Path("out/train_001.i16"), 10)
    state = json.loads((DATA / "lanes-v1-state.json").read_text())["bare"]
    with pytest.raises(CorpusError, match="another corpus"):
        CorpusLanes("out", 2, 6, world_size=2).load_state_dict(state)


def test_an_edit_to_one_id_of_large_bare_shards_is_refused():
    path = Path(write("out/train.i16", bytes(4 << 20)))
    state = CorpusLanes("out", 3, 8).state_dict()
    flip_a_byte(path, 20_000)
    with pytest.raises(CorpusError, match="another corpus"):
        CorpusLanes("out", 3, 8).load_state_dict(state)


@pytest.mark.usefixtures("ids")
def test_a_built_shard_that_was_edited_is_refused():
    flip_a_byte(Path("out/train_001.i16"), 10)
    with pytest.raises(CorpusError, match=r"train_001\.i16: its hash is not the one in"):
        CorpusLanes("out", 3, 8)


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("kind", ["lanes", "dataset", "pickled dataset"])
def test_a_run_goes_on_after_a_touch_and_stops_after_an_edit(ids, monkeypatch, kind, is_bare):
    monkeypatch.setattr(_stretches, "_READ_IDS_A_LANE", 1)
    if is_bare:
        os.remove("out/manifest.json")
    if kind == "lanes":
        monkeypatch.setattr(_stretches, "_BLOCK_IDS", 1)
        passes = (x[0] for x, _, _ in CorpusLanes("out", 1, len(ids)))
    else:
        dataset = CorpusDataset("out", len(ids))
        clone = copy.deepcopy if kind == "pickled dataset" else lambda same: same
        passes = (clone(dataset)[0] for _ in itertools.count())
    path = Path("out/train_001.i16")
    for keep_the_bytes in (
        os.utime,
        os.utime,
        lambda _: Path(shutil.copy(path, "a")).replace(path),
    ):
        keep_the_bytes(path)
        assert next(passes).tolist() == ids
    flip_a_byte(path, 10)
    with pytest.raises(CorpusError, match=r"train_001\.i16: has changed since"):
        next(passes)


def test_a_pickle_holds_no_ids_and_goes_on_from_another_folder(monkeypatch):
    build(write("a.txt", "ferry " * 5000))
    lanes = CorpusLanes("out", 3, 8, rank=1, world_size=2)
    lanes.note = "mine"
    taken(lanes, 5)
    saved, twin = pickle.dumps(lanes), copy.copy(lanes)
    assert len(saved) < 1000
    assert b"atom_fast.corpus" not in saved
    monkeypatch.chdir("out")
    loaded = pickle.loads(saved)
    assert loaded.note == "mine"
    assert taken(loaded, 3) == taken(twin, 3) == taken(lanes, 3)


def test_a_data_loader_with_no_workers_follows_the_lanes(ids):
    lanes = CorpusLanes("out", 3, 8)
    assert taken(DataLoader(lanes, batch_size=None), 4) == expected(ids, range(4), 3, 8)
    assert lanes.state_dict()["step"] == 4


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.usefixtures("ids")
def test_copies_in_data_loader_workers_are_refused(workers):
    lanes = CorpusLanes("out", 3, 8)
    next(lanes)
    batches = iter(DataLoader(lanes, batch_size=None, num_workers=workers))
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(batches)
    batches._shutdown_workers()  # The traceback would keep them until they are killed.


class OneRankAWorker(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return CorpusLanes("out", 3, 8, rank=worker.id, world_size=worker.num_workers)


def test_a_worker_may_make_lanes_of_its_own(ids):
    loader = DataLoader(OneRankAWorker(), batch_size=None, num_workers=2)
    assert taken(loader, 2) == [lane_batch(ids, 0, 3, 8, rank, 2) for rank in (0, 1)]


def test_no_batch_is_lost_to_a_shard_that_was_missing_for_a_while(ids):
    lanes = CorpusLanes("out", 3, 8)
    Path("out/train_001.i16").rename("away")
    for _ in range(2):
        with pytest.raises(CorpusError, match=r"train_001\.i16: missing"):
            next(lanes)
    Path("away").rename("out/train_001.i16")
    assert taken(lanes, 2) == expected(ids, range(2), 3, 8)


def test_many_shards_take_few_descriptors():
    ids = [each % 266 for each in range(900)]
    write_shards([ids[start : start + 3] for start in range(0, 900, 3)])
    before, lanes = psutil.Process().num_fds(), CorpusLanes("out", 150, 4)
    assert taken(lanes, 2) == expected(ids, range(2), 150, 4)
    assert psutil.Process().num_fds() - before < 100


@pytest.mark.parametrize("total", [0, 5])
def test_a_split_smaller_than_the_lanes_is_refused_on_every_rank(total):
    write_shards([range(total)])
    for rank in (0, 1):
        with pytest.raises(CorpusError, match=f"has {total} ids: too few for 6 lanes"):
            CorpusLanes("out", 3, 8, rank=rank, world_size=2)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("lanes", 0, ValueError),
        ("lanes", 2**20 + 1, ValueError),
        ("length", 2.0, TypeError),
        ("length", 2**28, ValueError),
        ("rank", 1, ValueError),
        ("rank", -1, ValueError),
        ("world_size", 0, ValueError),
        ("split", "test", ValueError),
    ],
)
@pytest.mark.usefixtures("ids")
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"{name} must be"):
        CorpusLanes("out", **{"lanes": 2, "length": 4, name: value})
