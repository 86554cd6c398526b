"""merge_phrases and count_phrases, against their twins and on every kind of input."""

import array
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast import count_phrases, merge_phrases, reference

BLOCK = 4096  # Ids that the extension reads at a time.
TYPES = ["i1", "u1", *(order + kind + size for order in "<>" for kind in "iu" for size in "248")]
IDS, PHRASES, NEW_IDS = [1, 2, 3, 1, 2, 2, 2, 7], [[1, 2], [1, 2, 3], [2, 2]], [10, 11, 12]
MERGED, COUNTS = [11, 10, 12, 7], [2, 1, 2]


def assert_as_the_twin(ids, phrases):
    new_ids = range(len(phrases))  # Ids of the text too, which must not be matched again.
    merged = reference.merge_phrases(ids, phrases, new_ids)
    np.testing.assert_array_equal(merge_phrases(ids, phrases, new_ids), merged)
    counts = reference.count_phrases(ids, phrases)
    np.testing.assert_array_equal(count_phrases(ids, phrases), counts, strict=True)


@pytest.mark.parametrize(
    ("merge", "count"),
    [(merge_phrases, count_phrases), (reference.merge_phrases, reference.count_phrases)],
    ids=["fast", "reference"],
)
@pytest.mark.parametrize(
    ("ids", "phrases", "merged", "counts"),
    [
        pytest.param(IDS, PHRASES, MERGED, COUNTS, id="longest"),
        pytest.param([1, 2, 3, 4], [[2, 3, 4], [1, 2]], [11, 3, 4], [1, 1], id="leftmost"),
        pytest.param([1, 2], [[1], [1, 2], [1, 2]], [11], [1, 1, 1], id="repeated phrase"),
        pytest.param([1, 1, 1], [[1, 1]], [10, 1], [2], id="overlapping"),
        pytest.param([1, 2, 3], [[1, 2, 3, 4], [2]], [1, 11, 3], [0, 1], id="near miss"),
        pytest.param([1, 2, 3], [[1, 2], [10, 3]], [10, 3], [1, 0], id="one pass"),
        pytest.param([5], [[0, 5]], [5], [0], id="nothing before the start"),
        pytest.param([1, 2], [], [1, 2], [], id="no phrases"),
        pytest.param([], [[1]], [], [0], id="no ids"),
    ],
)
def test_rules(merge, count, ids, phrases, merged, counts):
    assert merge(ids, phrases, range(10, 10 + len(phrases))).tolist() == merged
    assert count(ids, phrases).tolist() == counts


@pytest.mark.parametrize("alphabet", [[0, 1], [0, 1, 2, 3], [1, 2**16 + 1, 2**32 + 1, 2**63 - 1]])
@settings(max_examples=100)
@given(data=st.data())
def test_agrees_with_the_twin(alphabet, data):
    an_id = st.sampled_from(alphabet)
    phrases = data.draw(st.lists(st.lists(an_id, min_size=1, max_size=6), max_size=8))
    parts = data.draw(st.lists(st.sampled_from([*phrases, *([each] for each in alphabet)])))
    assert_as_the_twin([each for part in parts for each in part], phrases)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_agrees_over_several_blocks(dtype):
    rng = np.random.default_rng(TYPES.index(dtype))
    highest = min(np.iinfo(dtype).max, 2**63 - 1)
    ids = rng.choice([0, 1, 2, highest], 2 * BLOCK + 9).astype(dtype)
    starts = [5, 50, 500, BLOCK - 1, 2 * BLOCK - 2]
    assert_as_the_twin(ids, [ids[start : start + rng.integers(1, 9)] for start in starts])


@pytest.mark.parametrize("length", [1, 2, 5, BLOCK + 3])
def test_a_phrase_is_found_once_wherever_a_block_ends(length):
    phrase = list(range(1, length + 1))
    for before in range(BLOCK - 6, BLOCK + 4):
        ids = [0] * before + phrase * 2 + [0]
        assert merge_phrases(ids, [phrase], [9]).tolist() == [0] * before + [9, 9, 0]
        assert count_phrases(ids, [phrase, phrase[-1:]]).tolist() == [2, 2]


def test_more_phrases_than_the_sieve_has_room_for():
    pairs = np.stack(np.divmod(np.arange(300**2), 300), axis=1)
    ids = np.random.default_rng(0).integers(300, size=20_000)
    codes = ids[:-1] * 300 + ids[1:]
    np.testing.assert_array_equal(merge_phrases(ids, pairs, range(len(pairs))), codes[::2])
    np.testing.assert_array_equal(count_phrases(ids, pairs), np.bincount(codes, minlength=300**2))


def test_long_near_misses_and_nested_matches():
    run, size = [1] * 20_000, 200_000
    ids, misses = np.ones(size, np.int16), [[*run, 2], [2, *run]]
    assert merge_phrases(ids, [*misses, [1, 1]], [7, 8, 9]).tolist() == [9] * (size // 2)
    counts = count_phrases(ids, misses + [run[:length] for length in range(1, 301)])
    assert counts.tolist() == [0, 0, *range(size, size - 300, -1)]


CONTAINERS = {
    "tuple": tuple,
    "iterator": iter,
    "array.array": lambda ids: array.array("H", ids),
    "tensor": torch.tensor,
    "strided tensor": lambda ids: torch.tensor(ids, dtype=torch.int32).repeat_interleave(2)[::2],
    "reversed view": lambda ids: np.array(ids[::-1], ">u2")[::-1],
    "field of records": lambda ids: np.array([(0, each) for each in ids], "u1,i8")["f1"],
    "objects": lambda ids: np.array(ids, object),
    "NumPy scalars": lambda ids: list(np.array(ids)),
    "tensor scalars": lambda ids: list(torch.tensor(ids)),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_containers(make):
    assert merge_phrases(make(IDS), map(make, PHRASES), make(NEW_IDS)).tolist() == MERGED
    assert count_phrases(make(IDS), map(make, PHRASES)).tolist() == COUNTS
    assert merge_phrases(make([]), PHRASES, NEW_IDS).tolist() == []


@pytest.mark.parametrize(("dtype", "offset"), [("<u2", 0), ("<i4", 1), (">i8", 3)])
def test_a_read_only_memory_map_is_not_copied(tmp_path, dtype, offset):
    path, repeats = tmp_path / "ids", 50_000
    path.write_bytes(bytes(offset) + np.array(IDS, dtype).tobytes() * repeats)
    ids = np.memmap(path, dtype, "r", offset)
    tracemalloc.start()
    try:
        counts = count_phrases(ids, PHRASES)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < ids.nbytes // 10
    assert counts.tolist() == [count * repeats for count in COUNTS]
    np.testing.assert_array_equal(merge_phrases(ids, PHRASES, NEW_IDS), np.tile(MERGED, repeats))


@pytest.mark.parametrize(
    ("dtype", "new_id", "result"),
    [
        ("i2", 2**15 - 1, "i2"),
        ("i2", 2**15, "i8"),
        (">u2", 2**16 - 1, "u2"),
        ("u2", 2**16, "i8"),
        ("i4", 2**31, "i8"),
        ("u8", 2**63 - 1, "u8"),
    ],
)
def test_the_result_holds_the_new_ids(dtype, new_id, result):
    merged = merge_phrases(np.array([1, 2, 3], dtype), [[1, 2]], [new_id])
    np.testing.assert_array_equal(merged, np.array([new_id, 3], result), strict=True)


def test_a_phrase_too_wide_for_the_array_does_not_wrap():
    assert count_phrases(np.array([1, 2], np.uint16), [[1, 2**16 + 2], [1, 2]]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("ids", "phrases", "error", "message"),
    [
        ([1], [[1], []], ValueError, r"phrases\[1\] is empty"),
        ([1], [[1], [2, -3]], ValueError, r"phrases\[1\]\[1\] is -3, but ids run from 0"),
        ([1], [[2**63]], ValueError, r"phrases\[0\]\[0\] is 2\*\*63 or more"),
        ([1], [[1.0]], TypeError, r"phrases\[0\]\[0\] must be an integer, not float"),
        ([1], [[torch.tensor(True)]], TypeError, r"phrases\[0\]\[0\] must be an integer, not bool"),
        ([1], [1, 2], TypeError, r"phrases\[0\] must be a sequence of ids, not int"),
        ([1], ["word"], TypeError, r"phrases\[0\] must be a sequence of ids, not str"),
        ([1], {(1, 2)}, TypeError, "phrases must be a sequence of phrases, not set"),
        ([1, True], [[1]], TypeError, r"ids\[1\] must be an integer, not bool"),
        ([[1, 2]], [[1]], TypeError, r"ids\[0\] must be an integer, not list"),
        ([-(10**5000)], [[1]], ValueError, r"ids\[0\] is below -2\*\*63"),
        (np.array([0] * 20_000 + [-100], ">i2"), [], ValueError, r"ids\[20000\] is -100"),
        (np.array([2**63], np.uint64), [[1]], ValueError, rf"ids\[0\] is {2**63}"),
        (np.ones(2), [[1]], TypeError, "ids must be integers, not float64"),
        (np.ones(2, bool), [[1]], TypeError, "ids must be integers, not bool"),
        (torch.tensor([[1, 2]]), [[1]], ValueError, r"one dimension, not the shape \(1, 2\)"),
        (torch.ones(2, dtype=torch.int64, device="meta"), [[1]], TypeError, "integers on the CPU"),
        (b"\1\0", [[1]], TypeError, "ids must be a sequence of ids, not bytes"),
        (None, [[1]], TypeError, "ids must be a sequence of ids, not NoneType"),
    ],
)
def test_bad_input_is_named(ids, phrases, error, message):
    with pytest.raises(error, match=message):
        count_phrases(ids, phrases)
    with pytest.raises(error, match=message):
        merge_phrases(ids, phrases, [9] * len(phrases))


@pytest.mark.parametrize(
    ("new_ids", "error", "message"),
    [
        ([8], ValueError, "phrases has 2 and new_ids has 1"),
        ([7, 8, 9], ValueError, "phrases has 2 and new_ids has 3"),
        ([8, -1], ValueError, r"new_ids\[1\] is -1"),
        (np.ones(2), TypeError, r"new_ids\[0\] must be an integer, not float"),
    ],
)
def test_bad_new_ids_are_named(new_ids, error, message):
    with pytest.raises(error, match=message):
        merge_phrases([1], [[1], [2]], new_ids)


ENDLESS_COUNT = """
import signal, sys
import numpy as np
from atom_fast import count_phrases

assert "torch" not in sys.modules
ids = np.broadcast_to(np.int16(1), 2**50)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.05)
count_phrases(ids, [[1, 2]])
"""


def test_a_count_needs_no_torch_and_can_be_interrupted():
    child = subprocess.run([sys.executable, "-c", ENDLESS_COUNT], capture_output=True, timeout=60)
    assert child.returncode == -signal.SIGINT, child.stderr
    assert b"_native.count_phrases" in child.stderr
