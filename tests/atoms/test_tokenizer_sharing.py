"""AtomTokenizer's settings, and its use from threads, pickles and other processes."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from atom_fast import Atomizer, reference
from atom_fast.atoms import AtomTokenizer
from tests.atoms.support import TEXT, assert_same_bits, state_of

SETTINGS = {"max_span_bytes": 8, "pack_mode": " Eager", "phase_period": 3}


def assert_same_results(tokenizer, other):
    (ids, features), (other_ids, other_features) = (
        each.encode_with_features(TEXT) for each in (tokenizer, other)
    )
    assert tokenizer.encode(TEXT) == ids == other_ids
    assert_same_bits(features, other_features)


@pytest.mark.parametrize("kind", [AtomTokenizer, reference.AtomTokenizer])
@pytest.mark.parametrize("route", ["before atomizer", "after atomizer", "through atomizer"])
def test_a_later_setting_is_as_if_constructed_so(kind, route):
    tokenizer = kind()
    atomizer = None if route == "before atomizer" else tokenizer.atomizer
    for name, value in SETTINGS.items():
        setattr(atomizer if route == "through atomizer" else tokenizer, name, value)
    assert_same_results(tokenizer, kind(**SETTINGS))
    assert_same_results(copy.deepcopy(tokenizer), kind(**SETTINGS))
    for each in (tokenizer, tokenizer.atomizer):
        assert (each.max_span_bytes, each.pack_mode, each.phase_period) == (8, "eager", 3.0)


@pytest.mark.parametrize(
    ("name", "value"), [("max_span_bytes", 0), ("pack_mode", "lazy"), ("phase_period", -1)]
)
def test_a_bad_setting_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        AtomTokenizer(**{name: value})
    tokenizer = AtomTokenizer()
    with pytest.raises(ValueError, match=name):
        setattr(tokenizer, name, value)
    assert repr(tokenizer) == (
        "AtomTokenizer(max_span_bytes=32, pack_mode='linguistic', phase_period=256.0)"
    )


def test_calls_neither_read_nor_move_the_atomizers_stream():
    tokenizer = AtomTokenizer()
    assert isinstance(tokenizer.atomizer, Atomizer)
    tokenizer.atomizer.advance("A line.\nAnd a half")
    before = state_of(tokenizer.atomizer)
    tokenizer.encode_open("left open")
    assert_same_results(tokenizer, AtomTokenizer())
    assert state_of(tokenizer.atomizer) == before


def test_threads_share_one():
    tokenizer = AtomTokenizer()

    def work(count):
        ids, features = tokenizer.encode_open(TEXT[count:] * 100)
        return ids, features.sum(dim=1).tolist(), tokenizer.encode(TEXT[count:] * 400)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [work(count) for count in range(12)]


def test_a_pickle_depends_only_on_the_settings():
    tokenizer = AtomTokenizer(**SETTINGS)
    saved = pickle.dumps(tokenizer)
    assert b"_tokenizer" not in saved
    tokenizer.encode_with_features(TEXT)
    tokenizer.atomizer.advance(TEXT)
    assert pickle.dumps(tokenizer) == pickle.dumps(pickle.loads(saved)) == saved
    assert saved != pickle.dumps(AtomTokenizer())
    assert_same_results(pickle.loads(saved), tokenizer)


def test_a_copy_keeps_added_attributes_and_has_its_own_settings():
    tokenizer = AtomTokenizer()
    tokenizer.name, tokenizer.atomizer.max_span_bytes = "mine", 8
    twin = copy.copy(tokenizer)
    tokenizer.max_span_bytes = 4
    assert (twin.name, twin.max_span_bytes) == ("mine", 8)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers(start_method):
    tokenizer, lines = AtomTokenizer(**SETTINGS), TEXT.splitlines()
    loader = torch.utils.data.DataLoader(
        lines,
        batch_size=None,
        collate_fn=tokenizer.encode_array,
        num_workers=1,
        multiprocessing_context=start_method,
    )
    assert [ids.tolist() for ids in loader] == [tokenizer.encode(line) for line in lines]


WITHOUT_TORCH = """
import pickle, sys
from atom_fast.atoms import AtomTokenizer

tokenizer = pickle.loads(sys.stdin.buffer.read())
tokenizer.max_span_bytes = 4
tokenizer = pickle.loads(pickle.dumps(tokenizer))
for ids in (tokenizer.encode("né"), AtomTokenizer().encode_array("né")):
    assert tokenizer.decode(ids) == "né"
assert "torch" not in sys.modules
"""


def test_ids_need_no_torch():
    tokenizer = AtomTokenizer()
    tokenizer.atomizer.reset()
    command = [sys.executable, "-c", WITHOUT_TORCH]
    result = subprocess.run(command, input=pickle.dumps(tokenizer), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
