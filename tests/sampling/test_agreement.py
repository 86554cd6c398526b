"""The fast paths against the reference, on seeded random rows."""

import math

import numpy as np
import pytest
import torch

from atom_fast import SamplingParams as Params
from atom_fast._base.bitmask import words_for
from atom_fast._contract.checks import DIALECTS
from tests.sampling.helpers import DTYPES, INF, NAN, decode, saved, scrambled
from tests.sampling.oracle import Case, sampler_for


def random_logits(rng, size):
    shapes = [
        lambda: rng.normal(size=size) * rng.choice([0.01, 1, 3, 12]) + rng.choice([0, -90, 300]),
        lambda: rng.integers(-2, 2, size) * rng.choice([0.5, -1.0]),  # heavy ties, signed zeros
        lambda: np.zeros(size),
        lambda: np.sort(rng.normal(size=size) * 3)[:: rng.choice([1, -1])],
        lambda: -rng.uniform(0.7, 2) * np.log(rng.permutation(size) + 1),  # as a language model's
    ]
    row = shapes[rng.integers(len(shapes))]().astype(np.float32)
    if rng.random() < 0.2:
        row[rng.random(size) < rng.choice([0.1, 0.95])] = -INF
    if rng.random() < 0.06:
        row[rng.integers(size)] = rng.choice([NAN, INF])
    return row


def random_params(rng, size, likely):
    def some(most):
        return rng.choice(likely, rng.integers(1, most + 1)).tolist()

    choices = {
        "logit_bias": lambda: {token: rng.choice([-INF, 1, rng.normal() * 4]) for token in some(9)},
        "repetition_penalty": lambda: rng.choice([2, rng.uniform(0.5, 2)]),
        "frequency_penalty": lambda: rng.choice([0.5, rng.normal()]),
        "presence_penalty": lambda: rng.choice([1, rng.normal()]),
        "penalty_window": lambda: rng.integers(1, 40),
        "mask_ranges": lambda: np.sort(rng.integers(size, size=(rng.integers(1, 3), 2))),
        "ban_window": lambda: rng.integers(1, 12),
        "no_repeat_ngram": lambda: rng.integers(1, 5),
        "bad_words": lambda: [some(3) for _ in range(rng.integers(1, 20))],
        "stop_tokens": lambda: some(3),
        "min_tokens": lambda: rng.integers(20),
        "temperature": lambda: rng.choice([0, 0.05, 0.7, 1.15, 20, rng.uniform(0.1, 2)]),
        "top_k": lambda: round(math.exp(rng.uniform(0, math.log(size + 2)))),
        "top_p": lambda: rng.choice([0.1, 0.5, 0.9, 0.999, rng.uniform(0.01, 1)]),
        "min_p": lambda: rng.choice([1e-4, 0.05, 1, rng.random()]),
        "forced": lambda: {rng.integers(12): rng.integers(size)},
        "dialect": lambda: rng.choice(["vllm", "llama.cpp"]),
    }
    further = [
        lambda: {
            "dry_multiplier": rng.choice([0.8, rng.uniform(0, 3)]),
            "dry_base": rng.choice([1, 1.75, 1e9, rng.uniform(1, 3)]),
            "dry_allowed_length": rng.integers(5),
            "dry_window": rng.choice([0, 0, 3, 40]),
            "dry_breakers": some(2)[1:],
        },
        lambda: {"top_n_sigma": rng.choice([0.3, 1.1, rng.uniform(0, 5)])},
        lambda: {
            "xtc_probability": rng.choice([1, 0.5, rng.random()]),
            "xtc_threshold": rng.choice([0.01, 0.1, rng.uniform(0.01, 0.5)]),
            "temperature": rng.choice([0.05, 0.7, 1, 20]),
        },
        lambda: {
            "thinking_budget": rng.integers(8),
            "thinking_start": some(3)[1:],
            "thinking_end": some(3),
        },
    ]
    share = rng.choice([0.15, 0.4, 0.8])
    fields = {name: choose() for name, choose in choices.items() if rng.random() < share}
    for choose in further:
        fields |= choose() if rng.random() < share / 2 else {}
    return Params(seed=rng.integers(2**64, dtype=np.uint64), **fields)


def random_batch(rng, backend):
    """Returns the cases, and their logits and bitmask as tensors."""
    largest = backend.size(fast=40_000, slow=1500)
    size = round(math.exp(rng.uniform(math.log(8), math.log(largest))))
    rows = backend.size(fast=rng.integers(1, 13), slow=3)
    stride, padding = rng.choice([1, 1, 2, 3]), rng.choice([0, 1, 7])
    buffer = torch.full((rows, size * stride + padding), NAN, dtype=DTYPES[rng.integers(3)])
    logits = buffer.to(backend.device)[:, padding::stride]
    logits.copy_(torch.from_numpy(np.stack([random_logits(rng, size) for _ in range(rows)])))

    words = None
    if rng.random() < 0.4:
        shape = (rng.choice([1, 4]), rows, max(1, words_for(size) + rng.integers(-1, 2)))
        words = np.bitwise_and.reduce(rng.integers(-(2**31), 2**31, shape, np.int32))

    cases = []
    for index, row in enumerate(logits.float().cpu().numpy()):
        # Stages matter most on the tokens that would otherwise win.
        likely = [*np.argsort(-row)[: rng.choice([2, 6, 50])], *rng.integers(size, size=2)]
        history = rng.choice(likely, rng.choice([0, 1, 5, 30, 300])).tolist()
        step, stream = int(rng.integers(min(len(history), 12) + 1)), int(rng.integers(1000))
        params = random_params(rng, size, likely)
        cases.append(
            Case(row, params, history, step, None if words is None else words[index], stream)
        )
    return cases, logits, None if words is None else backend.tensor(words, torch.int32)


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(fast_path, seed):
    rng = np.random.default_rng(seed)
    for _ in range(fast_path.size(fast=25, slow=3)):
        cases, logits, bitmask = random_batch(rng, fast_path)
        sampler = sampler_for(fast_path, cases, strict=False, fill_token=-1)
        logprobs = fast_path.tensor([7] * len(cases))
        found = sampler.probabilities(logits, bitmask).cpu().numpy()
        tokens = sampler.step(logits, bitmask, logprobs_out=logprobs).tolist()
        failures = [case.failure() for case in cases]
        assert sampler.status.tolist() == failures
        histories = saved(sampler, "history")
        for row, (case, token) in enumerate(zip(cases, tokens, strict=True)):
            if failures[row]:
                assert (token, histories[row]) == (-1, case.history)
                continue
            case.assert_probabilities(found[row])
            case.assert_token(token)
            assert histories[row] == [*case.history, token]
            assert logprobs[row].item() == pytest.approx(math.log(found[row, token]), abs=2e-5)


def differing_draws(backend, spread, steps):
    """How many of 3 x `steps` draws are not the reference's. Each of those must be a near-tie."""
    params = [Params(seed=1), Params(seed=2, top_p=0.9), Params(seed=3, top_k=700, temperature=1.3)]
    logits = scrambled(len(params), 2000) * spread
    drawn = decode(backend.sampler(params, 2000, strict=False), backend.tensor(logits), steps)
    differing = 0
    for row, each, tokens in zip(logits.numpy(), params, np.array(drawn).T, strict=True):
        for step in np.flatnonzero(tokens != Case(row, each).tokens(steps)):
            Case(row, each, step=int(step)).assert_token(tokens[step])
            differing += 1
    return differing


@pytest.mark.parametrize("spread", [0, 1], ids=["flat", "varied"])
def test_fewer_than_one_draw_in_ten_thousand_differs(fast_path, spread):
    """At a rate of 1 in 10,000, a run of 30,000 draws would show none only one time in 20."""
    fast_path.skip_if_interpreted()
    assert differing_draws(fast_path, spread, 10_000) == 0


@pytest.mark.parametrize("spread", [0, 1], ids=["flat", "varied"])
def test_the_first_nine_draws_are_the_references(fast_path, spread):
    """All that the interpreter has time for. It says nothing of a rate."""
    assert differing_draws(fast_path, spread, 3) == 0


def test_the_judge_refuses_wrong_answers():
    row = scrambled(1, 300)[0].numpy()
    case = Case(row, Params(seed=1, top_p=0.9))
    for token in set(range(300)) - {case.token()}:
        with pytest.raises(AssertionError):
            case.assert_token(token)
    kept = np.count_nonzero(case.distribution())
    for count in (kept - 1, kept + 1):
        with pytest.raises(AssertionError):
            case.assert_probabilities(case.distribution(top_p=1.0, top_k=count))


@pytest.mark.parametrize("spread", [0.05, 1], ids=["flat", "varied"])
def test_draws_from_a_nucleus_of_most_of_a_large_vocabulary(fast_path, spread):
    params, logits = Params(seed=4, top_p=0.9), scrambled(1, 131_072) * spread
    steps = fast_path.size(fast=200, slow=1)
    case, sampler = Case(logits[0].numpy(), params), fast_path.sampler(params, 131_072)
    drawn = [token for (token,) in decode(sampler, fast_path.tensor(logits), steps)]
    assert drawn == case.tokens(steps).tolist()


@pytest.mark.parametrize("top_k", [0, 150])
def test_each_dialect_has_its_own_nucleus(fast_path, top_k):
    fields = {"temperature": 1.6, "top_k": top_k, "top_p": 0.8, "min_p": 0.35, "seed": 1}
    logits = scrambled(1, 700).expand(3, -1)
    cases = [Case(logits[0].numpy(), Params(**fields, dialect=each)) for each in DIALECTS]
    found = sampler_for(fast_path, cases).probabilities(fast_path.tensor(logits)).cpu().numpy()
    for case, row in zip(cases, found, strict=True):
        case.assert_probabilities(row)
    assert len(set(np.count_nonzero(found, axis=1))) == 3
