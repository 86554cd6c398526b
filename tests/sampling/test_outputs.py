"""What a step writes, how failures are reported, and torch's modes."""

import math
import pickle

import pytest
import torch

from atom_fast import SamplingError, Status
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import INF, NAN, assert_distribution, saved, scrambled, softmax
from tests.sampling.oracle import Case

GREEDY = Params(temperature=0)
TWO_BAD_ROWS = [[-INF] * 3, [0, 0, 1], [0, NAN, 0]]


def test_each_step_returns_a_fresh_tensor(backend):
    sampler = backend.sampler(Params(temperature=0, ban_window=1), 2)
    first, second = (sampler.step(backend.tensor([[1, 0]])) for _ in range(2))
    assert (first.dtype, first.device.type) == (torch.int64, backend.device)
    assert (first.tolist(), second.tolist()) == ([0], [1])


def test_outputs_may_be_columns_of_a_larger_tensor(backend):
    tokens, logprobs = backend.indices([[7] * 3] * 2), backend.tensor([[7] * 3] * 2)
    out = tokens[:, 1]
    logits = backend.tensor([[0, 1], [1, 0]])
    assert (
        backend.sampler(GREEDY, 2, rows=2).step(logits, out=out, logprobs_out=logprobs[:, 2]) is out
    )
    assert tokens.tolist() == [[7, 1, 7], [7, 0, 7]]
    assert logprobs.tolist() == [[7, 7, 0], [7, 7, 0]]


def test_logprobs_are_of_the_final_distribution(backend):
    params = [
        Params(seed=1),
        Params(seed=2, temperature=0.6, top_k=20),
        Params(seed=3, top_p=0.5, logit_bias={3: 2}),
        Params(seed=4, min_p=0.3, temperature=2),
    ]
    logits = scrambled(len(params), backend.size(fast=50_257, slow=266))
    logprobs = backend.tensor([7] * len(params))
    tokens = backend.sampler(params, logits.shape[1]).step(
        backend.tensor(logits), logprobs_out=logprobs
    )
    expected = [
        math.log(Case(row.numpy(), each).distribution()[token])
        for row, each, token in zip(logits, params, tokens.tolist(), strict=True)
    ]
    assert logprobs.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("fill_token", [1, -1])
def test_failed_and_skipped_rows_give_the_fill_token(backend, fill_token):
    sampler = backend.sampler(GREEDY, 3, rows=2, strict=False, fill_token=fill_token)
    logits, slots = backend.tensor([[0, 0, NAN], [0, 0, 1]]), backend.indices([1, -1])
    logprobs = backend.tensor([7, 7])
    assert sampler.step(logits, slots=slots, logprobs_out=logprobs).tolist() == [fill_token] * 2
    assert logprobs.tolist() == pytest.approx([NAN, 0], nan_ok=True)
    assert sampler.status.tolist() == [0, Status.NOT_FINITE]
    assert sampler.probabilities(logits, slots=slots).tolist() == [[0, fill_token == 1, 0]] * 2


def test_status_stays_until_check_reports_and_clears_it(backend):
    sampler = backend.sampler(GREEDY, 3, rows=3, strict=False)
    assert sampler.step(backend.tensor(TWO_BAD_ROWS)).tolist() == [0, 2, 0]
    assert saved(sampler, "history") == [[], [2], []]
    assert saved(sampler, "step") == [0, 1, 0]
    assert sampler.step(backend.tensor([[0, 1, 0]]), slots=backend.indices([0])).tolist() == [1]
    assert (sampler.status.dtype, sampler.status.device.type) == (torch.int32, backend.device)
    assert sampler.status.tolist() == [1, 0, 2]
    with pytest.raises(SamplingError, match=r"row 0: no allowed token.*row 2: NaN") as caught:
        sampler.check()
    assert isinstance(caught.value, ValueError)
    assert list(caught.value.causes) == [0, 2]
    assert sampler.status.tolist() == [0, 0, 0]
    sampler.check()


def test_status_moves_with_reorder_and_goes_with_reset(backend):
    sampler = backend.sampler(GREEDY, 3, rows=3, strict=False)
    sampler.probabilities(backend.tensor(TWO_BAD_ROWS))
    sampler.reorder([1, 2, 0])
    sampler.reset(2)
    assert sampler.status.tolist() == [0, Status.NOT_FINITE, 0]


def test_a_strict_step_raises_with_every_rows_token(backend):
    sampler = backend.sampler(GREEDY, 3, rows=3, fill_token=1)
    with pytest.raises(SamplingError) as caught:
        sampler.step(backend.tensor(TWO_BAD_ROWS))
    assert saved(sampler, "history") == [[], [2], []]
    assert sampler.status.tolist() == [0, 0, 0]
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (str(sent), sent.causes) == (str(caught.value), caught.value.causes)
    assert sent.tokens.tolist() == [1, 2, 1]


def test_strict_probabilities_raise(backend):
    with pytest.raises(SamplingError, match="row 0: no allowed token"):
        backend.probabilities([0, 0], Params(ban_window=2), history=[0, 1])


def test_strict_defaults_to_on_except_in_a_sampler_on_a_gpu(backend):
    logits = backend.tensor([[NAN, 0]])
    with pytest.raises(SamplingError):
        backend.sample(logits, GREEDY)
    assert backend.sample(logits, GREEDY, strict=False) == [0]
    sampler = backend.sampler(GREEDY, 2, strict=None)
    if backend.device == "cuda":
        sampler.step(logits)
        assert sampler.status.tolist() == [Status.NOT_FINITE]
    else:
        with pytest.raises(SamplingError):
            sampler.step(logits)


def test_a_score_that_overflows_fails_the_row(backend):
    with pytest.raises(SamplingError, match=r"\+inf"):
        backend.sample([[3e38, 0]], Params(logit_bias={0: 3e38}))


def test_a_bitmask_of_no_words_allows_nothing(backend):
    bitmask = torch.zeros(1, 0, dtype=torch.int32, device=backend.device)
    with pytest.raises(SamplingError, match="no allowed token"):
        backend.sample([[0, 0]], GREEDY, bitmask=bitmask)


def test_the_message_stays_short_when_many_rows_fail(backend):
    backend.skip_if_interpreted()
    with pytest.raises(SamplingError, match=r"and 480 more rows$") as caught:
        backend.sample([[NAN]] * 500, GREEDY)
    assert list(caught.value.causes) == list(range(500))


def test_logits_that_require_grad(backend):
    logits = backend.tensor([[0, 1, 0]]).requires_grad_() * 2
    sampler = backend.sampler(GREEDY, 3)
    assert not sampler.probabilities(logits).requires_grad
    assert sampler.step(logits).tolist() == [1]


def test_a_sampler_crosses_inference_mode_both_ways(backend):
    params = Params(temperature=0, ban_window=2)
    with torch.inference_mode():
        sampler = backend.sampler(params, 4)
        logits = backend.tensor([[3, 2, 1, 0]])
        sampler.reset(0, history=[0] * 5000)
        assert sampler.step(logits).tolist() == [1]
    assert sampler.step(logits).tolist() == [2]
    sampler.accept([0])
    sampler.rollback(1)
    sampler.reorder([0], seeds=[1])
    with torch.inference_mode():
        assert sampler.step(logits).tolist() == [0]
    sampler.reset(0, history=[1])
    assert saved(sampler, "history") == [[1]]


def test_outputs_made_in_inference_mode_work_outside_it(backend):
    with torch.inference_mode():
        out, logprobs = backend.indices([7]), backend.tensor([7])
    backend.sampler(GREEDY, 2).step(backend.tensor([[0, 1]]), out=out, logprobs_out=logprobs)
    assert (out.tolist(), logprobs.tolist()) == ([1], [0])


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=str)
def test_the_default_dtype_does_not_matter(backend, default):
    logits = backend.tensor(scrambled(1, 70))
    row, params = logits[0].cpu().numpy(), Params(seed=1)
    torch.set_default_dtype(default)
    try:
        sampler = backend.sampler(params, 70)
        found, token = sampler.probabilities(logits), sampler.step(logits).item()
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.dtype == torch.float32
    assert_distribution(found[0].cpu().numpy(), softmax(row))
    assert token == Case(row, params).token()
