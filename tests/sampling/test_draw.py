"""The random numbers, and whether draws follow the distribution."""

import dataclasses

import numpy as np
import pytest
import torch

from atom_fast import SamplingParams as Params
from atom_fast.reference import noise
from tests.sampling.helpers import decode, scrambled
from tests.sampling.oracle import Case

ONES = 0xFFFFFFFF
SIZE = 70
ROW = scrambled(1, SIZE)[0] / 2


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # The known answers that Philox's authors publish with Random123.
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([ONES] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, expected):
    assert [int(word) for word in noise.philox(counter, key)] == expected


def test_extreme_bits_give_finite_positive_waits():
    waits = noise.waits_from_bits([0, 0, ONES, ONES], [0, ONES, 0, ONES])
    longest = 24 * np.log(2)
    np.testing.assert_allclose(waits, [2.0**-63, 2.0**-31, longest, longest], rtol=1e-7)


@pytest.mark.parametrize("rival", [1, 32])
@pytest.mark.parametrize("rival_bits", [0, ONES])
@pytest.mark.parametrize("logit", [-100, -np.inf])
def test_extreme_bits_never_elect_a_masked_or_hopeless_token(monkeypatch, rival, rival_bits, logit):
    def waits(runners, *key):
        bits = np.where(runners < 2, ONES - rival_bits, rival_bits)
        return noise.waits_from_bits(bits, bits)

    monkeypatch.setattr(noise, "waits", waits)
    row = np.full(33, -np.inf, np.float32)
    row[[0, rival]] = 0, logit
    assert Case(row, Params(seed=0)).token() == 0


def fit(tokens, distribution):
    """The p-value of a chi-squared test."""
    counts = np.bincount(np.ravel(tokens), minlength=len(distribution))
    possible = distribution > 0
    assert not counts[~possible].any()
    expected = distribution[possible] * counts.sum()
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    halves = torch.tensor([possible.sum() - 1, statistic], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(*halves))


def over_seeds(backend, params):
    seeded = [
        dataclasses.replace(params, seed=seed) for seed in range(backend.size(fast=5000, slow=1000))
    ]
    return backend.sample(backend.tensor(ROW).expand(len(seeded), -1), seeded, step=0)


def over_steps(backend, params):
    steps = backend.size(fast=10_000, slow=1000)
    return decode(backend.sampler(params, SIZE, strict=False), backend.tensor(ROW[None]), steps)


def over_streams_and_steps(backend, params):
    rows, steps = backend.size(fast=(4000, 100), slow=(100, 10))
    sampler = backend.sampler(params, SIZE, rows=rows, strict=False)
    return decode(sampler, backend.tensor(ROW).expand(rows, -1), steps)


@pytest.mark.parametrize("draw", [over_seeds, over_steps, over_streams_and_steps])
def test_draws_fit_and_a_slightly_biased_control_does_not(backend, draw):
    backend.skip_if_interpreted()
    params = Params(seed=11)
    exact = Case(ROW.numpy(), params).distribution()
    tokens = draw(backend, params)
    assert fit(tokens, exact) > 1e-3
    # The more draws, the smaller the bias that must show: 2% of the temperature at 400,000.
    biased = Params(seed=11, temperature=1 + 12.6 / np.sqrt(np.size(tokens)))
    assert fit(draw(backend, biased), exact) < 1e-3


@pytest.mark.parametrize(
    "params",
    [
        Params(seed=1, top_k=12, temperature=0.7),
        Params(seed=2, top_p=0.8, mask_ranges=[(20, 40)]),
        Params(seed=3, min_p=0.3),
    ],
    ids=repr,
)
def test_filtered_draws_fit(backend, params):
    backend.skip_if_interpreted()
    assert (
        fit(over_streams_and_steps(backend, params), Case(ROW.numpy(), params).distribution())
        > 1e-3
    )


def test_neighbouring_steps_and_streams_are_independent(backend):
    backend.skip_if_interpreted()
    params = Params(seed=4, top_k=5)
    tokens = np.array(over_streams_and_steps(backend, params))
    single = Case(ROW.numpy(), params).distribution()
    for first, second in ((tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2])):
        assert fit(first * SIZE + second, np.outer(single, single).ravel()) > 1e-3


def test_moving_the_nucleus_edge_changes_few_draws(backend):
    backend.skip_if_interpreted()
    narrow, wide = (Params(seed=5, top_p=top_p) for top_p in (0.8, 0.81))
    before, after = (Case(ROW.numpy(), params).distribution() for params in (narrow, wide))
    (newcomer,) = np.flatnonzero((after > 0) != (before > 0))
    tokens = [np.array(over_streams_and_steps(backend, params)) for params in (narrow, wide)]
    changed = np.mean(tokens[0] != tokens[1])
    # It can change the draw by winning its word's race, or by winning that race for its word.
    margin = 3 * np.sqrt(2 * after[newcomer] / tokens[0].size)
    assert after[newcomer] - margin < changed < 2 * after[newcomer] + margin
