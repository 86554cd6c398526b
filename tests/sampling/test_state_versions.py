"""States of each version load. Never re-record the specimens."""

import json
from pathlib import Path

import pytest

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import REFERENCE, decode, scrambled

DATA = Path(__file__).parents[1] / "data"
V1, V2, V3 = (json.loads((DATA / f"sampler-v{n}-state.json").read_text()) for n in (1, 2, 3))


def resumed(backend, recorded):
    sampler = backend.sampler(Params(), 266, rows=3)
    sampler.load_state_dict(recorded["state"])
    return sampler


@pytest.mark.parametrize("recorded", [V2, V3], ids=["v2", "v3"])
def test_a_state_keeps_its_tokens(backend, recorded):
    expected = recorded["next_tokens"][: backend.size(fast=8, slow=8, interpreted=2)]
    logits = backend.tensor(scrambled(3, 266))
    assert decode(resumed(backend, recorded), logits, len(expected)) == expected


@pytest.mark.parametrize("recorded", [V1, V2, V3], ids=["v1", "v2", "v3"])
def test_a_state_is_loaded_whole(recorded):
    rows = resumed(REFERENCE, recorded).state_dict()["rows"]
    for row, old in zip(rows, recorded["state"]["rows"], strict=True):
        assert Params(**row["params"]) == Params(**old["params"])
        assert {**row, "params": None} == {**old, "params": None}
