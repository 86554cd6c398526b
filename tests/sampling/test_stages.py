"""Each stage, against values worked out from its definition."""

import math

import numpy as np
import pytest
import torch

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import (
    INF,
    NAN,
    assert_distribution,
    decode,
    scrambled,
    softmax,
)

FLAT = [0.0] * 8
HALVING = np.log([0.125, 0.5, 0.0625, 0.25, 0.0625]).tolist()


def all_but(*tokens, size=8):
    return [token for token in range(size) if token not in tokens]


def test_no_stage_gives_the_softmax(backend):
    row = scrambled(1, 70)[0]
    assert_distribution(backend.probabilities(row, Params()), softmax(row.numpy()))


def test_forced_tokens_come_at_their_steps(backend):
    sampler = backend.sampler(Params(forced={2: 0, 0: 3}, temperature=0), 4)
    sampler.reset(0, history=[2, 2, 2])
    assert decode(sampler, backend.tensor([[0, 9, 0, 0]]), 4) == [[3], [1], [0], [1]]


def test_a_forced_token_overrides_logits_and_masks(backend):
    params = Params(forced={0: 2}, mask_ranges=[(0, 3)], logit_bias={2: -INF})
    sampler = backend.sampler(params, 4)
    logits, nothing = backend.tensor([[NAN, INF, -INF, 0]]), backend.bitmask([[]], 4)
    logprobs = backend.tensor([7])
    assert sampler.probabilities(logits, nothing).tolist() == [[0, 0, 1, 0]]
    assert sampler.step(logits, nothing, logprobs_out=logprobs).tolist() == [2]
    assert logprobs.tolist() == [0]


def test_bias_is_added_and_minus_infinity_masks(backend):
    params = Params(logit_bias={0: 1.5, 2: -INF, 3: -0.25})
    found = backend.probabilities([1, 2, NAN, 0.5], params)
    assert_distribution(found, softmax([2.5, 2, -INF, 0.25]))


def test_bias_is_added_to_the_float32_logit(backend):
    # In bfloat16, 256 + 0.5 is 256.
    logits = backend.tensor([[256, 256]], torch.bfloat16)
    assert backend.sample(logits, Params(logit_bias={1: 0.5}, temperature=0)) == [1]


def test_a_bias_on_every_token(backend):
    size = backend.size(fast=5000, slow=300)
    bias = scrambled(1, size)[0].numpy()
    found = backend.probabilities([0] * size, Params(logit_bias=enumerate(bias.tolist())))
    assert_distribution(found, softmax(bias))


@pytest.mark.parametrize(
    ("params", "scores"),
    [
        (Params(repetition_penalty=2), [1.5, -2, 0, 1, 2]),
        (Params(repetition_penalty=0.5), [6, -0.5, 0, 1, 2]),
        (Params(frequency_penalty=0.5), [1.5, -1.5, -0.5, 1, 2]),
        (Params(presence_penalty=0.5), [2.5, -1.5, -0.5, 1, 2]),
        (Params(frequency_penalty=-1, presence_penalty=-0.5), [6.5, 0.5, 1.5, 1, 2]),
        (Params(frequency_penalty=1, penalty_window=3), [1, -1, -1, 1, 2]),
        (Params(repetition_penalty=2, presence_penalty=1, penalty_window=1), [0.5, -1, 0, 1, 2]),
        (Params(frequency_penalty=1, penalty_window=2**40), [0, -2, -1, 1, 2]),
        # The bias flips token 1's sign before the repetition penalty looks at it.
        (
            Params(
                logit_bias={1: 5}, repetition_penalty=2, frequency_penalty=1, presence_penalty=3
            ),
            [-4.5, -2, -4, 1, 2],
        ),
    ],
    ids=repr,
)
def test_penalties(backend, params, scores):
    found = backend.probabilities([3, -1, 0, 1, 2], params, history=[0, 1, 0, 2, 0])
    assert_distribution(found, softmax(scores))


def test_penalties_round_as_single_float32_operations(backend):
    """Each penalised token stands between twins of its exact score, so one ulp changes the rank."""
    rows = backend.size(fast=200, slow=50, interpreted=3)
    logit, bias, repetition, frequency, presence = scrambled(5, rows).numpy()
    repetition = np.abs(repetition) + np.float32(0.1)
    score = logit + bias
    score = np.where(score > 0, score / repetition, score * repetition)
    score = score - frequency * np.float32(3) - presence
    params = [
        Params(
            logit_bias={1: bias[row]},
            repetition_penalty=repetition[row],
            frequency_penalty=frequency[row],
            presence_penalty=presence[row],
            temperature=0,
        )
        for row in range(rows)
    ]
    far = np.full(rows, -INF)
    for columns, winner in (([score, logit, far], 0), ([far, logit, score], 1)):
        found = backend.sample(np.stack(columns, 1), params, history=[[1, 1, 1]] * rows)
        assert found == [winner] * rows


def test_drawn_tokens_are_penalised(backend):
    sampler = backend.sampler(Params(frequency_penalty=1, temperature=0), 3)
    assert decode(sampler, backend.tensor([[0, 1.5, 0.25]]), 5) == [[1], [1], [2], [0], [1]]


@pytest.mark.parametrize(
    ("params", "history", "masked"),
    [
        (Params(mask_ranges=[(1, 3), (2, 4), (7, 7)]), [], [1, 2, 3, 4, 7]),
        (Params(ban_window=2), [1, 2, 3], [2, 3]),
        (Params(ban_window=2**40), [1, 2, 3], [1, 2, 3]),
        (Params(ban_window=2), [], []),
        (Params(ban_window=3, presence_penalty=1, penalty_window=1), [0, 1, 2, 3], [1, 2, 3]),
        (Params(no_repeat_ngram=1), [4, 6], [4, 6]),
        (Params(no_repeat_ngram=2), [1, 2, 1, 3, 4, 5, 1], [2, 3]),
        (Params(no_repeat_ngram=3), [1, 2, 3, 0, 2, 4, 1, 2], [3]),
        (Params(no_repeat_ngram=3), [5, 5, 5], [5]),
        (Params(no_repeat_ngram=3), [5, 5], []),
        (Params(no_repeat_ngram=2, penalty_window=1), [1, 2, 3, 1], [2]),
        (Params(bad_words=[[6], [2, 3], [1, 2, 4], [0, 2, 5], [1, 7]]), [1, 2], [3, 4, 6]),
        (Params(bad_words=[[0, 0, 1], [0, 2]]), [0], [2]),
        (Params(bad_words=[[0, 1]]), [], []),
        (Params(stop_tokens=[0, 7], min_tokens=1), [1, 2, 3], [0, 7]),
        (Params(stop_tokens=[0, 7]), [], []),
    ],
    ids=repr,
)
def test_masks(backend, params, history, masked):
    assert backend.kept(FLAT, params, history=history) == all_but(*masked)


def test_the_longest_phrases(backend):
    opening = [place % 5 for place in range(1023)]
    near_miss = [7, *opening[1:]]
    params = Params(bad_words=[[*opening, 6], [*near_miss, 4]])
    assert backend.kept(FLAT, params, history=opening) == all_but(6)
    size = backend.size(fast=1024, slow=1024, interpreted=12)
    opening = opening[: size - 1]
    history = [*opening, 5, 7, *opening[1:], 6, *opening]
    assert backend.kept(FLAT, Params(no_repeat_ngram=size), history=history) == all_but(5)


def test_ranges_across_word_edges(backend):
    params = Params(mask_ranges=[(0, 30), (32, 63), (65, 98)])
    assert backend.kept([0] * 100, params) == [31, 64, 99]


def test_stop_tokens_return_at_min_tokens_and_stop_nothing(backend):
    sampler = backend.sampler(Params(stop_tokens=[2], min_tokens=2, temperature=0), 3)
    assert decode(sampler, backend.tensor([[0, 1, 2]]), 4) == [[1], [1], [2], [2]]


def test_bitmask_layout(backend):
    words = backend.tensor([[-(2**31) + 1, 0, 0b100010]], torch.int32)
    assert backend.kept([0] * 70, Params(), bitmask=words) == [0, 31, 65, 69]


def test_bitmask_bits_past_the_vocabulary_allow_nothing(backend):
    words = backend.tensor([[-1] * 5], torch.int32)
    assert_distribution(backend.probabilities([0] * 33, Params(), bitmask=words), [1 / 33] * 33)


def test_masks_combine(backend):
    params = Params(mask_ranges=[(0, 0)], ban_window=1, logit_bias={2: -INF, 3: 50})
    bitmask = backend.bitmask([[0, 1, 2, 4, 5, 6]], 8)
    row = [0, 0, 0, 0, -INF, 0, 0, 0]
    assert backend.kept(row, params, history=[1], bitmask=bitmask) == [5, 6]


@pytest.mark.parametrize("temperature", [0.25, 3.0])
def test_temperature_divides_the_scores(backend, temperature):
    params = Params(temperature=temperature, presence_penalty=1)
    found = backend.probabilities([1, 2, -1], params, history=[1])
    assert_distribution(found, softmax(np.array([1, 1, -1]) / temperature))


def test_greedy_takes_the_lowest_id_of_the_best(backend):
    logits = [[1, 5, 5, 0], [-1, -0.0, 0.0, -1], [-1, 0.0, -0.0, -1], [-INF, -INF, -3e38, -3e38]]
    assert backend.sample(logits, Params(temperature=0, top_p=0.9, top_k=3)) == [1, 1, 1, 2]


def test_ranking_comes_before_the_temperature(backend):
    # Divided by the temperature, these neighbours would round to one float32.
    row = [1.9999998, 1.9999999, 2.0, 0]
    assert backend.kept(row, Params(temperature=1e30, top_k=2)) == [1, 2]


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        (Params(top_k=2), [0, 8, 0, 4, 0]),
        (Params(top_k=4), [2, 8, 1, 4, 0]),
        (Params(top_k=2, mask_ranges=[(1, 1)]), [2, 0, 0, 4, 0]),
        (Params(top_k=2, logit_bias={4: math.log(16)}), [0, 8, 0, 0, 16]),
        (Params(top_p=0.74), [0, 8, 0, 4, 0]),
        (Params(top_p=0.76), [2, 8, 0, 4, 0]),
        (Params(top_p=0.9), [2, 8, 1, 4, 0]),
        # Top-p renormalises after top-k and masks, and at the temperature.
        (Params(top_p=0.6, top_k=2), [0, 1, 0, 0, 0]),
        (Params(top_p=0.7, mask_ranges=[(1, 1)]), [2, 0, 0, 4, 0]),
        (Params(top_p=0.9, temperature=0.5), [0, 64, 0, 16, 0]),
        (Params(min_p=0.2), [2, 8, 0, 4, 0]),
        (Params(min_p=0.2, temperature=0.5), [0, 64, 0, 16, 0]),
        (Params(min_p=0.2, top_k=2), [0, 8, 0, 4, 0]),
        # Had min-p come first, top-p would keep one token.
        (Params(min_p=0.4, top_p=0.6), [0, 8, 0, 4, 0]),
        (Params(min_p=0.4, top_p=0.9), [0, 8, 0, 4, 0]),
    ],
    ids=repr,
)
def test_filters(backend, params, weights):
    assert_distribution(backend.probabilities(HALVING, params), np.divide(weights, sum(weights)))


def test_min_p_of_one_keeps_every_best_token(backend):
    assert backend.kept([2, 1.9999999, 2, 0], Params(min_p=1)) == [0, 2]


def test_signed_zeros_tie_in_filters(backend):
    row = [-0.0, 0.0, -0.0, 0.0]
    assert backend.kept(row, Params(top_k=3)) == [0, 1, 2]
    assert backend.kept(row, Params(top_p=0.5)) == [0, 1]


@pytest.mark.parametrize(
    ("row", "params", "expected"),
    [
        ([0, 1, 1], Params(temperature=1e-50), [0, 1, 0]),
        ([0, 1, 1], Params(temperature=1e-40), [0, 0.5, 0.5]),
        ([0, 1, -INF], Params(temperature=3e38), [0.5, 0.5, 0]),
        ([3e38, -3e38, 3e38], Params(), [0.5, 0, 0.5]),
        ([3e38, -3e38, 3e38], Params(top_p=0.9, temperature=0.01), [0.5, 0, 0.5]),
        ([-3e38, -3e38, -INF], Params(top_k=2), [0.5, 0.5, 0]),
        ([1e6, 1e6 + 1, 0], Params(temperature=0.7), softmax([0, 1 / 0.7, -INF])),
        ([0, 1e-45, 3e-45], Params(top_k=2), [0, 0.5, 0.5]),
        ([0, 1, 2], Params(top_p=1e-50), [0, 0, 1]),
        ([0, 1, -INF], Params(min_p=1e-50), softmax([0, 1, -INF])),
        ([-3e38, 0, 0], Params(logit_bias={0: -3e38}), [0, 0.5, 0.5]),
    ],
    ids=repr,
)
def test_extremes_of_float32(backend, row, params, expected):
    assert_distribution(backend.probabilities(row, params), expected)
