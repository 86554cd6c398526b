"""A state is written in the oldest version that holds it. Never re-record the specimens."""

import json
import pickle
from pathlib import Path

import pytest

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import REFERENCE, decode, scrambled

DATA = Path(__file__).parents[1] / "data"
V1, V2 = (json.loads((DATA / f"sampler-v{n}-state.json").read_text()) for n in (1, 2))


def resumed(backend, recorded):
    sampler = backend.sampler(Params(), 266, rows=3)
    sampler.load_state_dict(recorded["state"])
    return sampler


def test_a_version_2_state_keeps_loading(backend):
    expected = V2["next_tokens"][: backend.size(fast=8, slow=8, interpreted=2)]
    logits = backend.tensor(scrambled(3, 266))
    assert decode(resumed(backend, V2), logits, len(expected)) == expected


@pytest.mark.parametrize("recorded", [V1, V2], ids=["v1", "v2"])
def test_a_state_is_written_back_as_it_was_recorded(recorded):
    assert json.dumps(resumed(REFERENCE, recorded).state_dict()) == json.dumps(recorded["state"])


@pytest.mark.parametrize(
    ("fields", "stream", "version"),
    [
        ({"allowed_tokens": None, "dialect": "transformers"}, 2**20, "sampler-v1"),
        ({}, 2**20 + 1, "sampler-v2"),
        ({"allowed_tokens": [3]}, 0, "sampler-v2"),
        ({"dialect": "vllm"}, 0, "sampler-v2"),
    ],
)
def test_one_row_that_needs_it_makes_a_state_version_2(fields, stream, version):
    sampler = REFERENCE.sampler(Params(), 9, rows=2)
    sampler.reset(1, Params(**fields), stream=stream)
    assert sampler.state_dict()["version"] == version
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == sampler.state_dict()
    sampler.reset(1, Params())
    assert sampler.state_dict()["version"] == "sampler-v1"


def test_a_pickle_holds_a_later_parameter_only_if_it_is_used():
    released = V1["state"]["rows"][0]["params"]
    assert list(Params(**released).__reduce_ex__(2)[2]) == list(released)
    for params in (Params(**released), Params(allowed_tokens=[1]), Params(dialect="llama.cpp")):
        assert vars(pickle.loads(pickle.dumps(params))) == vars(params)
