"""Tokens and a state that users rely on. A failure here is a breaking change: never re-record."""

import json
from pathlib import Path

import pytest

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import decode, scrambled

DATA = Path(__file__).parents[1] / "data"
RECORDED = json.loads((DATA / "sampler-tokens.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_seeded_tokens_stay_the_same(backend, name):
    case = RECORDED[name]
    size, expected = case["vocab_size"], case["tokens"]
    if backend.interpreted:
        if size > 1000:
            pytest.skip("too large for the interpreter")
        expected = expected[:2]
    sampler = backend.sampler(Params(**case["params"]), size, rows=2)
    tokens = [
        sampler.step(backend.tensor(scrambled(2, size, salt=step))).tolist()
        for step in range(len(expected))
    ]
    assert tokens == expected


def test_a_version_1_state_keeps_loading(backend):
    recorded = json.loads((DATA / "sampler-v1-state.json").read_text())
    expected = recorded["next_tokens"][: backend.size(fast=8, slow=8, interpreted=2)]
    sampler = backend.sampler(Params(), 266, rows=3)
    sampler.load_state_dict(recorded["state"])
    assert decode(sampler, backend.tensor(scrambled(3, 266)), len(expected)) == expected
