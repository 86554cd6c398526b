"""On a GPU, a later call raises the failure that nobody checked for.

Without a GPU, the interpreted kernels are treated as if they ran on one.
"""

import pickle

import pytest
import torch

from atom_fast import SamplingError
from atom_fast import SamplingParams as Params
from atom_fast.sampling import _sampler
from tests.sampling.helpers import NAN, Backend, saved

pytest.importorskip("triton")

GPU = Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")
GOOD, BAD = [[0, 9, 0], [0, 0, 9]], [[0, 9, 0], [0, NAN, 0]]
CALLS = {
    "step": lambda sampler, logits: sampler.step(logits),
    "step_with_logprobs": lambda sampler, logits: sampler.step_with_logprobs(logits),
    "probabilities": lambda sampler, logits: sampler.probabilities(logits),
    "peek": lambda sampler, logits: sampler.peek(logits),
    "verify": lambda sampler, logits: sampler.verify(logits[:, None], GPU.indices([[], []])),
}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_sampler, "_is_asynchronous", lambda device: True)


def new(strict=None, **options):
    return GPU.sampler(Params(temperature=0), 3, rows=2, strict=strict, **options)


def finish_launches():
    if GPU.device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_next_call_raises_once_and_draws_nothing(call):
    sampler = new()
    call(sampler, GPU.tensor(BAD))
    before = saved(sampler, "history")
    with pytest.raises(SamplingError, match="row 1: NaN"):
        call(sampler, GPU.tensor(GOOD))
    assert saved(sampler, "history") == before
    assert sampler.step(GPU.tensor(GOOD)).tolist() == [1, 2]


def test_accept_is_heard_and_listens():
    sampler = new(max_history=0)
    sampler.accept([1, 1])
    finish_launches()
    with pytest.raises(SamplingError, match="history is full"):
        sampler.accept([1, 1])


def test_healthy_steps_never_read_the_status(monkeypatch):
    sampler = new()
    monkeypatch.setattr(sampler, "_check", pytest.fail)
    # The second position is not reached, so its NaN is no failure.
    sampler.verify(GPU.tensor([GOOD, BAD]), GPU.indices([[0], [0]]))
    finish_launches()
    assert sampler.step(GPU.tensor(GOOD)).tolist() == [1, 2]


def test_a_failure_outlives_its_row_and_a_pickle():
    sampler = new()
    sampler.step(GPU.tensor(BAD))
    twin = pickle.loads(pickle.dumps(sampler))
    sampler.reset(1)
    for each, message in ((sampler, "since been replaced"), (twin, "row 1: NaN")):
        with pytest.raises(SamplingError, match=message):
            each.step(GPU.tensor(GOOD))
    twin.step(GPU.tensor(BAD))  # It has not become strict.


def test_strict_false_leaves_it_to_check():
    sampler = new(strict=False)
    sampler.step(GPU.tensor(BAD))
    finish_launches()
    assert sampler.step(GPU.tensor(GOOD)).tolist() == [1, 2]
    with pytest.raises(SamplingError, match="row 1: NaN"):
        sampler.check()
