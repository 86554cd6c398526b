"""`reset(..., stream=i)`: several completions of one seeded request."""

import pytest

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import REFERENCE, decode, saved, scrambled

SIZE = 70
SEEDED = Params(seed=5)
LOGITS = (scrambled(1, SIZE) / 4).expand(3, SIZE)


def test_streams_are_those_of_one_params_for_many_rows(backend):
    sampler = backend.sampler(Params(temperature=0), SIZE, rows=3)
    for row, stream in enumerate([2, 1, 0]):
        sampler.reset(row, SEEDED, stream=stream)
    expected = decode(REFERENCE.sampler(SEEDED, SIZE, rows=3), LOGITS, 3)
    assert decode(sampler, backend.tensor(LOGITS), 3) == [tokens[::-1] for tokens in expected]
    assert len(set(zip(*expected, strict=True))) == 3


def test_the_highest_streams_draw_as_the_reference_does(backend):
    found = []
    for each in (backend, REFERENCE):
        sampler = each.sampler([SEEDED, SEEDED, Params(seed=5, top_p=0.9)], SIZE)
        for row, stream in enumerate([2**30 - 1, 2**31 - 1, 2**31 - 2]):
            sampler.reset(row, stream=stream)
        found.append(decode(sampler, each.tensor(LOGITS), 3))
    assert found[0] == found[1]
    assert len(set(zip(*found[0], strict=True))) == 3


def test_by_default_a_stream_stays_unless_the_params_change():
    sampler = REFERENCE.sampler(SEEDED, SIZE, rows=4)
    sampler.reset(0, stream=9)
    sampler.reset(0)
    sampler.reset(1)
    sampler.reset(2, SEEDED)
    sampler.reset(3, stream=0)
    assert saved(sampler, "stream") == [9, 1, 0, 0]


@pytest.mark.parametrize("stream", [-1, 2**31, 1.0, True, "1"])
def test_a_bad_stream_changes_nothing(stream):
    sampler = REFERENCE.sampler(SEEDED, SIZE)
    before = sampler.state_dict()
    with pytest.raises((ValueError, TypeError), match="stream"):
        sampler.reset(0, Params(top_k=3), [1], stream=stream)
    assert sampler.state_dict() == before
