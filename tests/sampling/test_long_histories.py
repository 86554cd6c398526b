"""The C++ backend's index of a long history stays true to the history, whatever happens to it."""

import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from atom_fast import Sampler, SamplingParams, _native
from tests.sampling.helpers import DTYPES, NAN, assert_distribution, saved, scrambled

ROWS, VOCAB = 4, 203
INDEXED = 256  # A stage that looks at this many tokens uses the index.


@pytest.fixture(params=_native.available_isas())
def isa(request):
    before = _native.active_isa()
    _native.set_isa(request.param)
    yield request.param
    _native.set_isa(before)


def some_params(rng):
    return SamplingParams(
        logit_bias={rng.randrange(40): rng.uniform(-2, 2) for _ in range(rng.choice([0, 5]))},
        repetition_penalty=rng.choice([1, 1.3, 0.8]),
        frequency_penalty=rng.choice([0, 0.02, -0.01]),
        presence_penalty=rng.choice([0, 0.7]),
        penalty_window=rng.choice([0, 0, 9, INDEXED, 300]),
        ban_window=rng.choice([0, 0, 0, 3, INDEXED + 5]),
        no_repeat_ngram=rng.choice([0, 1, 2, 2, 3, 4, 40]),
        dialect=rng.choice(["transformers", "vllm"]),
        seed=rng.randrange(100),
    )


def some_tokens(rng, length):
    """A few common tokens and many rare ones, with passages that come again."""
    tokens = []
    while len(tokens) < length:
        if tokens and rng.random() < 0.03:
            start = rng.randrange(len(tokens))
            tokens += tokens[start : start + 60]
        else:
            tokens.append(rng.randrange(rng.choice([3, 3, 150])))
    return tokens[:length]


class Twins:
    """The C++ backend and the reference, given the same calls."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        params = SamplingParams(seed=0)
        self.samplers = [
            Sampler(params, VOCAB, rows=ROWS, backend=name, strict=False)
            for name in ("cpu", "reference")
        ]
        for row in range(ROWS):
            self.reset(row)
        self.save()

    def call(self, method, *arguments, **options):
        return [getattr(each, method)(*arguments, **options) for each in self.samplers]

    def inputs(self):
        rng = self.rng
        slots = rng.sample([*range(ROWS), -1], ROWS)
        logits = scrambled(ROWS, VOCAB, rng.randrange(1000)).to(rng.choice(DTYPES))
        logits[:, :3] += 3
        if rng.random() < 0.3:  # Fails the row, unless the token is banned.
            logits[rng.randrange(ROWS), rng.randrange(5)] = NAN
        words = [[rng.getrandbits(32) - 2**31 for _ in range(7)] for _ in slots]
        bitmask = torch.tensor(words, dtype=torch.int32) if rng.random() < 0.3 else None
        return {"logits": logits, "bitmask": bitmask, "slots": torch.tensor(slots)}

    def step(self):
        found, expected = self.call("step", **self.inputs())
        assert found.tolist() == expected.tolist()

    def probabilities(self):
        found, expected = self.call("probabilities", **self.inputs())
        assert_distribution(found.numpy(), expected.numpy())

    def accept(self):
        slots = torch.tensor(self.rng.sample([*range(ROWS), -1], ROWS))
        count = self.rng.choice([1, 1, 4, 70])
        for tokens in np.reshape(some_tokens(self.rng, ROWS * count), (ROWS, count)).T:
            self.call("accept", torch.from_numpy(tokens), slots=slots)

    def rollback(self):
        most = self.rng.choice([1, 5, 1000])
        steps = saved(self.samplers[0], "step")
        self.call("rollback", [self.rng.randint(0, min(most, step)) for step in steps])

    def reorder(self):
        rng = self.rng
        forks = [rng.choice([row, rng.randrange(ROWS)]) for row in range(ROWS)]
        sources = rng.choice([forks, rng.sample(range(ROWS), ROWS)])
        # Both backends move histories with the same code, so the reference cannot vouch for it.
        before = saved(self.samplers[0], "history")
        self.call("reorder", sources, seeds=[rng.randrange(100) for _ in sources])
        assert saved(self.samplers[0], "history") == [before[source] for source in sources]

    def reset(self, row=None):
        rng = self.rng
        history = some_tokens(rng, rng.choice([0, INDEXED - 3, 290, 290, 700]))
        self.call("reset", rng.randrange(ROWS) if row is None else row, some_params(rng), history)

    def save(self):
        self.state, expected = self.call("state_dict")
        assert self.state == expected

    def load(self):
        if self.rng.random() < 0.5:
            self.call("load_state_dict", self.state)
        else:
            self.samplers = pickle.loads(pickle.dumps(self.samplers))


OPERATIONS = {
    Twins.step: 8,
    Twins.probabilities: 8,
    Twins.accept: 4,
    Twins.rollback: 4,
    Twins.reorder: 4,
    Twins.reset: 2,
    Twins.save: 0.5,
    Twins.load: 0.5,
}


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_operations_agrees_with_the_reference(isa, seed):
    twins = Twins(f"{isa} {seed}")
    for operation in twins.rng.choices(list(OPERATIONS), list(OPERATIONS.values()), k=100):
        operation(twins)
    twins.save()


@pytest.mark.parametrize("given", [3, 2 * INDEXED])
def test_vllm_counts_only_new_tokens_but_repeats_all(isa, given):
    params = SamplingParams(
        repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25, dialect="vllm"
    )
    sampler = Sampler(params, 4, backend="cpu")
    sampler.reset(0, history=[0] * given + [1])
    for token in (1, 2, 2):
        sampler.accept([token])
        found = sampler.probabilities(torch.full((1, 4), 4.0))
    torch.testing.assert_close(found, torch.tensor([[2, 1.25, 0.75, 4]]).softmax(1))


def test_beams_copy_only_the_tokens_in_which_they_differ():
    sampler = Sampler(SamplingParams(), VOCAB, rows=3, backend="cpu")
    sampler.reset(0, history=[7] * 1000)
    sampler.reorder([0, 0, 0])
    sampler.accept([1, 2, 3])
    # A mark in the shared part would travel with a copy of it.
    sampler._state.history[2, 999] = 8
    sampler.reorder([2, 0, 1])
    assert [tokens[-2:] for tokens in saved(sampler, "history")] == [[7, 3], [7, 1], [8, 2]]


def test_threads_that_share_a_sampler_do_not_crash_it():
    params = SamplingParams(frequency_penalty=0.1, no_repeat_ngram=3, ban_window=300, seed=0)
    sampler = Sampler(params, 3000, rows=8, backend="cpu", strict=False)
    logits, rng, done = scrambled(8, 3000), random.Random(0), threading.Event()

    def keep_stepping():
        while not done.is_set():
            tokens = sampler.step(logits)
            assert ((tokens >= 0) & (tokens < 3000)).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(2) as pool:
        stepping = [pool.submit(keep_stepping) for _ in range(2)]
        try:
            for _ in range(60):
                sampler.reset(rng.randrange(8), history=some_tokens(rng, 600))
                sampler.reorder([rng.randrange(8) for _ in range(8)])
        finally:
            done.set()
            sys.setswitchinterval(interval)
    for each in stepping:
        each.result()

    # A reset mends a row, whatever the race left in it.
    reference = Sampler(params, 3000, rows=8, backend="reference")
    for row in range(8):
        for each in (sampler, reference):
            each.reset(row, params, history=[row, 1, 2] * 200)
    for _ in range(3):
        assert sampler.step(logits).tolist() == reference.step(logits).tolist()
