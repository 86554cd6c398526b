"""The smallest and largest vocabularies, batches and histories."""

import numpy as np
import pytest
import torch

from atom_fast import Sampler, SamplingError, Status
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import assert_distribution, decode, saved, scrambled, softmax
from tests.sampling.oracle import Case, assert_first_tokens

LARGEST = 1_048_576
MODES = [
    Params(seed=1, top_k=50, top_p=0.9, min_p=0.01),
    Params(seed=2),
    Params(seed=3, temperature=0),
    Params(seed=4, top_p=0.95, temperature=0.8),
]


@pytest.mark.parametrize("size", [1, 2, 31, 32, 33, 266, 4097, 50_257, 151_936, 262_144, LARGEST])
def test_vocabularies(fast_path, size):
    if fast_path.interpreted and size > 50_257:
        pytest.skip("too large for the interpreter")
    params = MODES[:1] if fast_path.interpreted and size > 1 else MODES
    logits = fast_path.tensor(scrambled(len(params), size))
    assert_first_tokens(fast_path.sample(logits, params, step=0), logits, params)


def test_the_last_token_of_the_largest_vocabulary(backend):
    size = backend.size(fast=LARGEST, slow=LARGEST, interpreted=8193)
    params = Params(logit_bias={size - 1: 300, size - 2: 200}, ban_window=1)
    logits = torch.zeros(1, size, dtype=torch.bfloat16, device=backend.device)
    assert decode(backend.sampler(params, size), logits, 2) == [[size - 1], [size - 2]]


@pytest.mark.parametrize("size", [0, LARGEST + 1])
def test_other_vocabularies_are_refused(backend, size):
    with pytest.raises(ValueError, match="vocab_size must be 1 to 1,048,576"):
        backend.sampler(Params(), size)
    with pytest.raises(ValueError, match="logits must be 1 to 1,048,576"):
        backend.sample(torch.zeros(1, size, device=backend.device), Params())


@pytest.mark.parametrize(
    "filters", [{"top_k": 0.6}, {"top_p": 0.95}, {"top_k": 0.3, "top_p": 0.99}], ids=str
)
def test_no_hidden_cap_on_k_or_the_nucleus(fast_path, filters):
    size = fast_path.size(fast=131_072, slow=5000)
    params = Params(seed=5, **{**filters, "top_k": int(filters.get("top_k", 0) * size)})
    logits = scrambled(1, size)
    case, sampler = Case(logits[0].numpy(), params), fast_path.sampler(params, size)
    found = sampler.probabilities(fast_path.tensor(logits))[0].cpu().numpy()
    assert np.count_nonzero(found) > size // 4
    case.assert_probabilities(found)
    case.assert_token(sampler.step(fast_path.tensor(logits)).item())


def test_no_rows(backend):
    logits = torch.zeros(0, 5, device=backend.device)
    assert backend.sample(logits, Params()) == backend.sample(logits, []) == []
    sampler = backend.sampler([], 5)
    tokens = sampler.step(logits)
    assert (tokens.shape, tokens.dtype) == ((0,), torch.int64)
    assert sampler.probabilities(logits).shape == (0, 5)
    for _ in range(1100):  # Long enough for the history's room to be reviewed.
        sampler.accept([])
    sampler.rollback(1)
    sampler.reorder([])
    sampler.load_state_dict(sampler.state_dict())
    assert sampler.status.tolist() == []


def test_no_rows_of_logits_leave_a_sampler_alone(backend):
    sampler = backend.sampler(Params(), 5, rows=2)
    logits = torch.zeros(0, 5, device=backend.device)
    assert sampler.step(logits, slots=backend.indices([])).tolist() == []
    assert saved(sampler, "step") == [0, 0]


def test_many_rows(backend):
    rows = backend.size(fast=8192, slow=1000, interpreted=9)
    favourites = [row * 7 % 266 for row in range(rows)]
    logits = backend.tensor(torch.eye(266)[favourites] * 100)
    sampler = backend.sampler(Params(seed=1), 266, rows=rows)
    assert sampler.step(logits).tolist() == favourites
    assert saved(sampler, "history") == [[token] for token in favourites]


def test_a_long_history_is_counted_in_full(backend):
    length = backend.size(fast=100_000, slow=100_000, interpreted=3000)
    # More repeats of one token than 16 bits hold, and a bigram that only the start has.
    history = [4, 5, *[0] * (length * 7 // 10), *[1, 2] * (length * 3 // 20), 4]
    params = Params(frequency_penalty=2**-14, no_repeat_ngram=2)
    scores = -np.bincount(history, minlength=7) * 2.0**-14
    scores[5] = -np.inf
    assert_distribution(backend.probabilities([0] * 7, params, history=history), softmax(scores))


def test_a_long_history_of_many_tokens(fast_path):
    length, size = fast_path.size(fast=(100_000, 50_257), slow=(2000, 600))
    history = np.random.default_rng(0).integers(size, size=length).tolist()
    params = Params(seed=1, repetition_penalty=1.3, frequency_penalty=0.4, ban_window=length // 10)
    row = scrambled(1, size)[0]
    case = Case(row.numpy(), params, history)
    case.assert_probabilities(fast_path.probabilities(row, params, history=history))
    case.assert_token(
        *fast_path.sample(fast_path.tensor(row[None]), params, history=[history], step=0)
    )


def test_history_grows_as_needed(backend):
    size, rounds = 5, backend.size(fast=1000, slow=300)
    sampler = backend.sampler(Params(temperature=0, frequency_penalty=1), size)
    logits = torch.zeros(1, size, device=backend.device)
    for step in range(size * rounds):
        if backend.interpreted and step % 499:
            sampler.accept([step % size])
        else:
            sampler.step(logits)
    assert saved(sampler, "history") == [list(range(size)) * rounds]


@pytest.mark.parametrize("steps_before", [0, 700])
def test_a_history_given_midway_keeps_growing(backend, steps_before):
    sampler = backend.sampler(Params(), 5)
    for _ in range(steps_before):
        sampler.accept([0])
    sampler.reset(0, history=[1] * 2100)
    # Enough to use up the room that the reset made, on a GPU too.
    steps = 6300 if backend.device == "cuda" else 2300
    for _ in range(steps):
        sampler.accept([2])
    assert saved(sampler, "history") == [[1] * 2100 + [2] * steps]


def test_rows_that_keep_restarting_do_not_grow_the_history():
    sampler, logits = Sampler(Params(seed=0), 5), torch.zeros(1, 5)
    for _ in range(200):
        decode(sampler, logits, 100)
        sampler.reset(0)
    assert sampler._state.history_capacity < 4000


def test_a_full_history_fails_only_its_row(backend):
    sampler = backend.sampler(
        Params(temperature=0, ban_window=9), 6, rows=2, max_history=3, strict=False, fill_token=5
    )
    sampler.reset(0, history=[0, 1])
    logits = torch.zeros(2, 6, device=backend.device)
    assert decode(sampler, logits, 2) == [[2, 0], [5, 1]]
    assert sampler.status.tolist() == [Status.HISTORY_FULL, 0]
    with pytest.raises(SamplingError, match=r"row 0: .*max_history"):
        sampler.check()
    sampler.accept([3, 3])
    assert sampler.status.tolist() == [Status.HISTORY_FULL, 0]
    assert saved(sampler, "history") == [[0, 1, 2], [0, 1, 3]]
    sampler.rollback(1)
    assert decode(sampler, logits, 1) == [[2, 2]]


def test_reserved_room_is_a_named_limit(backend):
    sampler = backend.sampler(Params(seed=1), 9, max_history=2, max_entries=2)
    sampler.reset(0, Params(seed=1, logit_bias={1: 1}, forced={0: 1}), history=[1, 2])
    before = sampler.state_dict()
    with pytest.raises(ValueError, match="max_history"):
        sampler.reset(0, history=[1, 2, 3])
    with pytest.raises(ValueError, match="max_entries"):
        sampler.reset(0, Params(bad_words=[[1, 2, 3]]))
    assert sampler.state_dict() == before
