"""DRY, XTC, top-n-sigma and the thinking budget, on every backend."""

import dataclasses

import numpy as np
import pytest
import torch

from atom_fast import OutputHead, SamplingError
from atom_fast import SamplingParams as Params
from atom_fast._contract.layout import FIELD, pack
from atom_fast.reference import dry
from tests.sampling.helpers import INF, NAN, REFERENCE, assert_distribution, scrambled, softmax
from tests.sampling.oracle import Case

ALL = Params(
    dry_multiplier=0.8,
    dry_allowed_length=1,
    dry_breakers=[9],
    top_n_sigma=3,
    top_k=12,
    xtc_probability=0.5,
    xtc_threshold=0.05,
    thinking_budget=3,
    thinking_start=[1],
    thinking_end=[2, 3],
    seed=5,
)


@pytest.mark.parametrize(
    ("history", "fields", "losses"),
    [
        ([1, 2, 3, 0, 1, 2], {}, {3: 1}),
        ([0, 1, 2, 3, 1, 2, 4, 0, 1, 2], {}, {3: 2, 4: 1}),
        ([1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 2], {}, {3: 2}),  # The longest match counts, once.
        ([5, 5, 5, 5, 5], {}, {5: 4}),  # Overlaps count.
        ([1, 2, 3, 0, 1, 2], {"dry_allowed_length": 3}, {}),
        ([2, 3, 2], {"dry_allowed_length": 0}, {3: 2, 2: 1}),
        ([0, 1, 2, 3, 0, 1, 2], {"dry_window": 6}, {3: 1}),
        ([0, 1, 2, 3, 0, 1, 2], {"dry_window": 5}, {}),
        ([0, 1, 2, 3, 0, 1, 2], {"dry_breakers": [0]}, {3: 1}),
        ([0, 1, 2, 3, 0, 1, 2], {"dry_breakers": [1]}, {}),
        ([0, 1, 2, 3, 0, 1, 2], {"dry_breakers": [3, 5]}, {}),
        ([1, 2, 3, 1, 2], {"frequency_penalty": 1, "penalty_window": 3}, {1: 1, 2: 1, 3: 2}),
        ([], {}, {}),
    ],
    ids=str,
)
def test_dry(backend, history, fields, losses):
    params = Params(dry_multiplier=1, dry_base=2, **fields)
    expected = softmax([-losses.get(token, 0) for token in range(6)])
    assert_distribution(backend.probabilities([0] * 6, params, history=history), expected)


@pytest.mark.parametrize(("base", "length"), [(1.75, 40), (1.01, 300), (1.75, 158), (1.75, 300)])
def test_every_backend_subtracts_the_same_number(backend, base, length):
    """A rival with just that score ties, and wins only with the lower id."""
    params = Params(dry_multiplier=0.8, dry_base=base, temperature=0)
    exact = float(np.float32(0.8)) * float(np.float32(base)) ** (length - 3)
    loss = float(np.float32(min(exact, 1e38)))
    rows = [[-loss, 0, -INF], [-INF, 0, -loss]]
    assert backend.sample(rows, params, history=[[1] * length] * 2) == [0, 1]


@pytest.mark.parametrize("seed", range(4))
def test_dry_on_histories_that_nearly_loop(fast_path, seed):
    rng = np.random.default_rng(seed)
    for _ in range(fast_path.size(fast=40, slow=2)):
        history = rng.integers(3, size=3).tolist()
        while len(history) < 150:
            history += history[-rng.integers(1, 30) :] * rng.integers(1, 4)
            history += rng.integers(8, size=rng.integers(2)).tolist()
        least, window = rng.integers(4), rng.choice([0, 33, 34, 100])
        fields = {"dry_allowed_length": least, "dry_window": window, "dry_breakers": [7]}
        params = Params(dry_multiplier=0.1, dry_base=1.02, **fields)
        found = fast_path.probabilities([0] * 8, params, history=history)
        assert_distribution(found, REFERENCE.probabilities([0] * 8, params, history=history))


def test_dry_takes_a_million_copies_of_a_token(fast_path):
    fast_path.skip_if_interpreted()
    params = Params(dry_multiplier=1, dry_base=1.75 if fast_path.device == "cuda" else 1 + 2**-20)
    history = torch.zeros(10**6, dtype=torch.int64)
    loss = float(dry._loss(params, 10**6 - 1))
    assert_distribution(
        fast_path.probabilities([0, 0], params, history=history), softmax([-loss, 0])
    )


@pytest.mark.parametrize("dialect", ["transformers", "vllm", "llama.cpp"])
@pytest.mark.parametrize("temperature", [0.5, 50])
def test_top_n_sigma(backend, dialect, temperature):
    """The allowed scores have a deviation of 2, and the best is 9."""
    row = [2, 4, 4, -INF, 4, 5, 5, 7, 9, 1000, NAN]
    for sigmas, kept in ((0.9, [8]), (1, [7, 8]), (2, [5, 6, 7, 8])):
        fields = {"temperature": temperature, "dialect": dialect, "mask_ranges": [(9, 10)]}
        assert backend.kept(row, Params(top_n_sigma=sigmas, **fields)) == kept


def test_top_n_sigma_comes_after_the_penalties_and_before_top_p(backend):
    row = [3.0, 2.9, *[2.0] * 30, *[-2.0] * 32]
    assert backend.kept(row, Params(top_n_sigma=0.3, top_p=0.5)) == [0]
    assert backend.kept(row, Params(top_n_sigma=0.3, top_k=9)) == [0, 1]
    assert backend.kept(row, Params(top_n_sigma=0.3, logit_bias={0: -1, 40: 5})) == [1, 40]


def test_top_n_sigma_on_extreme_rows(backend):
    assert backend.kept([7.3] * 70, Params(top_n_sigma=1)) == list(range(70))
    assert backend.kept([0, -1, -3.4e38, -3.4e38], Params(top_n_sigma=1)) == [0, 1]
    for bad in (NAN, INF):
        with pytest.raises(SamplingError):
            backend.sample([[*[0] * 9, bad, *[1] * 54]], Params(top_n_sigma=1))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"xtc_probability": 1}, [0, 0, 0.75, 0.25]),
        ({"xtc_probability": 0.5}, [0.25, 0.15, 0.45, 0.15]),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, [0, 0.6, 0.3, 0.1]),
        ({"xtc_probability": 1, "xtc_threshold": 0.4}, [0.5, 0.3, 0.15, 0.05]),
        ({"xtc_probability": 1, "xtc_threshold": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"xtc_probability": 1, "xtc_threshold": 0.35, "top_k": 2}, [0, 1, 0, 0]),
        ({"xtc_probability": 1, "top_k": 1}, [1, 0, 0, 0]),
        ({"xtc_probability": 1, "temperature": 0.5}, [0, 9 / 11.5, 2.25 / 11.5, 0.25 / 11.5]),
        ({"xtc_probability": 1, "temperature": 0.5, "dialect": "llama.cpp"}, [0, 0, 0.9, 0.1]),
        (
            {"xtc_probability": 0.25, "temperature": 1e-4, "dialect": "llama.cpp"},
            [0.75, 0, 0.25, 0],
        ),
    ],
    ids=str,
)
def test_xtc(backend, fields, expected):
    found = backend.probabilities(np.log([0.5, 0.3, 0.15, 0.05]), Params(**fields))
    assert_distribution(found, expected)


def test_xtc_among_ties(backend):
    assert backend.kept([1] * 10, Params(xtc_probability=1)) == [9]
    assert backend.kept([1] * 11, Params(xtc_probability=1, temperature=1e-30)) == list(range(11))
    assert backend.kept([1] * 70, Params(xtc_probability=1, xtc_threshold=0.02, top_k=40)) == [39]


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize(
    "fields", [{}, {"top_k": 0, "top_n_sigma": 0, "xtc_probability": 1}], ids=str
)
def test_reports(fast_path, mode, fields):
    params, logits = dataclasses.replace(ALL, **fields), scrambled(2, 70) * 2
    found, expected = (
        each.sampler(params, 70, rows=2).step_with_logprobs(each.tensor(logits), top=20, mode=mode)
        for each in (fast_path, REFERENCE)
    )
    torch.testing.assert_close([each.cpu() for each in found], list(expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("start", "history", "step", "token"),
    [
        ([1], [0, 0, 0, 0], 4, None),
        ([1], [1, 0], 0, None),
        ([1], [1, 0, 0], 0, 2),
        ([1], [1, 0, 0, 2], 0, 3),
        ([1], [1, 0, 0, 2, 3], 0, 2),
        ([1], [1, 0, 0, 2, 3, 2, 4], 0, None),
        ([1], [1, 0, 0, 0, 0], 0, 2),
        ([1], [1, 0, 0, 0, 0, 0, 2, 3], 0, 2),
        ([1], [1, 0, 0, 0, 0, 2, 3, 2], 0, 4),
        ([1], [1, 0, 0, 0, 0, 0, 0, 2], 0, 3),
        ([1], [1, 2, 3, 2, 4, 1, 0, 0, 0], 0, 3),
        ([1], [1, 0, 0, 1, 0], 0, None),
        ([5, 2], [5, 2, 3, 2, 4], 0, 3),  # An end tag that overlaps the start is none.
        ([], [2, 3, 2, 4, 0], 1, None),
        ([], [2, 3, 2, 4, 0], 2, 2),
        ([], [2, 3, 2, 4, 0], 5, None),
    ],
    ids=str,
)
def test_thinking_budget(backend, start, history, step, token):
    tags = {"thinking_start": start, "thinking_end": [2, 3, 2, 4]}
    params = Params(thinking_budget=2, **tags, temperature=0, allowed_tokens=[6])
    assert backend.sample([[0] * 7], params, history=[history], step=step) == [token or 6]


def test_forced_wins_and_a_budget_of_zero_closes_at_once(backend):
    params = Params(thinking_budget=0, thinking_end=[2], forced={0: 1}, temperature=0)
    sampler, logits = backend.sampler(params, 3), backend.tensor([[1, 0, 0]])
    assert [sampler.step(logits).item() for _ in range(3)] == [1, 2, 0]


def test_a_long_history_through_rollbacks_and_reorders(fast_path):
    rng, logits = np.random.default_rng(0), scrambled(2, 6)
    fields = {"thinking_budget": 4, "thinking_start": [1], "thinking_end": [2, 2], "seed": 1}
    rows = [Params(**fields), Params(**fields | {"thinking_start": [], "thinking_budget": 9})]
    sampler = fast_path.sampler(rows, 6)
    for row in range(2):
        sampler.reset(row, history=[1, *[0] * 1100] if row else [*[0] * 1100, 1, 0])
    for _ in range(fast_path.size(fast=150, slow=5)):
        state = sampler.state_dict()["rows"]
        for row, token in enumerate(sampler.step(fast_path.tensor(logits)).tolist()):
            params, history, step = (state[row][name] for name in ("params", "history", "step"))
            Case(logits[row].numpy(), Params(**params), history, step).assert_token(token)
        if rng.random() < 0.3:
            sampler.rollback([rng.integers(min(each["step"], 9) + 1) for each in state])
        if rng.random() < 0.05:
            sampler.reorder([1, 0])


def test_drafts_and_saved_states(backend):
    logits = backend.tensor(scrambled(7, 40)[:1].repeat(7, 1) * 2)
    plain, ahead, resumed = (backend.sampler(each, 40) for each in (ALL, ALL, Params()))
    for each in (plain, ahead):
        each.reset(0, history=[1])
    tokens = torch.stack([plain.step(row[None]) for row in logits], 1)
    assert tokens[0, 3:5].tolist() == [2, 3]
    assert ahead.peek(logits[:1], after=tokens[:, :4]).item() == 3
    assert ahead.verify(logits[None, :6], tokens[:, :5]).tokens.tolist() == tokens[:, :6].tolist()
    resumed.load_state_dict(ahead.state_dict())
    assert resumed.step(logits[:1]).item() == tokens[0, 6]


@pytest.mark.parametrize("sigmas", [0, 2])
def test_the_fused_head(sigmas):
    head, hidden = OutputHead(scrambled(5000, 64)), scrambled(1, 64, salt=1) / 30
    params = dataclasses.replace(ALL, top_n_sigma=sigmas, top_k=4)
    assert pack(params, 5000).header[FIELD["needs_all_logits"]] == bool(sigmas)
    backend = dataclasses.replace(REFERENCE, name="cpu")
    fused, plain = backend.sampler(params, 5000), backend.sampler(params, 5000)
    for _ in range(40):
        assert fused.step_from_hidden(hidden, head) == plain.step(head.logits(hidden))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"xtc_probability": 0.5, "temperature": 0}, "xtc_probability needs a temperature"),
        ({"dry_breakers": [7], "dry_multiplier": 1}, "a token id in dry_breakers"),
        ({"thinking_budget": 3}, "thinking_budget needs thinking_end"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_bad_values(fields, message):
    with pytest.raises(ValueError, match=message):
        REFERENCE.sampler(Params(**fields), 7)


def test_sample_needs_step_for_a_row_that_thinks_from_the_start():
    with pytest.raises(ValueError, match="needs step"):
        REFERENCE.sample([[0, 1]], Params(thinking_budget=1, thinking_end=[0]), history=[[1]])
