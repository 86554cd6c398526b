"""`allowed_tokens`, and the one mask that it makes with the other fixed rules."""

import random

import numpy as np
import pytest
import torch

from atom_fast import SamplingError
from atom_fast import SamplingParams as Params
from atom_fast._base.bitmask import unpack_bits
from atom_fast._contract.layout import FIELD, pack
from atom_fast.reference.sampler import allowed_tokens
from tests.sampling.helpers import INF, NAN, assert_distribution, scrambled, softmax


def test_only_allowed_tokens_share_the_mass(backend):
    row, allowed = scrambled(1, 100)[0], [0, 31, 32, 99]
    row[5] = NAN
    expected = np.zeros(100)
    expected[allowed] = softmax(row[allowed].numpy())
    assert_distribution(backend.probabilities(row, Params(allowed_tokens=allowed)), expected)


def test_every_other_mask_still_applies(backend):
    params = Params(
        allowed_tokens=range(1, 9),
        mask_ranges=[(0, 1)],
        logit_bias={2: -INF, 9: 50},
        bad_words=[[3]],
        ban_window=1,
        stop_tokens=[5],
        min_tokens=1,
    )
    bitmask = backend.bitmask([set(range(10)) - {6}], 10)
    assert backend.kept([0] * 10, params, history=[4], bitmask=bitmask) == [7, 8]


def test_filters_rank_only_allowed_tokens_and_a_forced_one_need_not_be(backend):
    assert backend.kept([9, 1, 2, 3], Params(allowed_tokens=[1, 2, 3], top_k=2)) == [2, 3]
    assert backend.kept([0, 0, 0], Params(allowed_tokens=[1], forced={0: 2})) == [2]


def test_masks_that_leave_nothing_fail_only_their_row(backend):
    params = [Params(allowed_tokens=[1], mask_ranges=[(1, 1)]), Params(allowed_tokens=[2])]
    with pytest.raises(SamplingError, match="row 0: no allowed token") as caught:
        backend.sample([[0, 0, 0]] * 2, params)
    assert caught.value.tokens.tolist() == [0, 2]


def test_a_reset_replaces_the_mask(backend):
    sampler = backend.sampler(Params(allowed_tokens=[1]), 3)
    logits, tokens = backend.tensor([[0, 1, 2]]), []
    for allowed in ([0], None):
        sampler.reset(0, Params(allowed_tokens=allowed, temperature=0))
        tokens += sampler.step(logits).tolist()
    assert tokens == [0, 2]


@pytest.mark.parametrize("form", [list, set, iter, np.array, torch.tensor])
def test_allowed_tokens_are_a_set(form):
    assert Params(allowed_tokens=form([7, 2, 7])).allowed_tokens == (2, 7)


@pytest.mark.parametrize("size", [1, 31, 32, 33, 64, 300])
def test_the_packed_mask_is_the_references(size):
    draw = random.Random(size)

    def ids(most):
        return draw.choices(range(size), k=draw.randint(0, most))

    for _ in range(100):
        reach = draw.choice([1, 5, 70])
        params = Params(
            allowed_tokens=draw.choice([None, range(size), [size - 1, *ids(size)]]),
            mask_ranges=[(each, min(each + draw.randrange(reach), size - 1)) for each in ids(6)],
            logit_bias={each: draw.choice([-INF, 1]) for each in ids(2)},
            bad_words=[[each] * draw.randint(1, 2) for each in ids(2)],
        )
        packed, expected = pack(params, size), allowed_tokens(size, params, [], 0, None)
        bits = unpack_bits(packed.permitted)
        assert bits.tolist() == [*expected, *[False] * (-size % 32)]
        assert packed.header[FIELD["has_permitted"]] == (not expected.all())
