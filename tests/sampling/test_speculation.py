"""`verify` and `peek` against plain steps."""

import pickle
import random

import pytest
import torch

from atom_fast import Sampler, SamplingError, SamplingParams, Status, Verified
from atom_fast._contract.request import MAX_DRAFTS
from atom_fast.sampling._backends import ThroughCopies
from tests.sampling.helpers import DTYPES, INF, NAN, Backend, saved, scrambled

VOCAB = 40
FILL = -7
GREEDY = SamplingParams(temperature=0, seed=0)
CPU = Backend("cpu", "cpu")


def random_params(rng):
    def ids(count):
        return rng.sample(range(VOCAB), count)

    stages = [
        {"forced": {rng.randrange(8): rng.randrange(VOCAB) for _ in range(2)}},
        {"logit_bias": dict(zip(ids(3), (4.0, 2.0, -INF), strict=True))},
        {"repetition_penalty": 3.0},
        {"frequency_penalty": 1.5, "presence_penalty": -1.0},
        {"penalty_window": rng.choice([1, 3, 270])},
        {"mask_ranges": [(3, 9)]},
        {"allowed_tokens": ids(12)},
        {"ban_window": rng.randint(1, 4)},
        {"no_repeat_ngram": rng.randint(2, 3)},
        {"bad_words": [ids(2) for _ in range(200)]},
        {"stop_tokens": ids(20), "min_tokens": rng.randrange(8)},
        {"temperature": rng.choice([0, 0.5, 2])},
        {"top_k": 5},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"dialect": rng.choice(["vllm", "llama.cpp"])},
    ]
    fields = {name: value for each in stages if rng.random() < 0.4 for name, value in each.items()}
    return SamplingParams(seed=rng.getrandbits(64), **fields)


def random_pair(backend, rng, rows):
    """A sampler, and its twin for plain steps. Some histories are long enough for an index."""
    params = [random_params(rng) for _ in range(rows)]
    histories = [rng.choices(range(VOCAB), k=rng.choice([0, 2, 300])) for _ in range(rows)]
    room = rng.choice([None, None, max(map(len, histories)) + rng.randrange(6)])
    options = {"strict": False, "fill_token": FILL, "max_history": room}
    # The interpreter is slow, and the backends draw alike.
    pair = [
        each.sampler(params, VOCAB, **options)
        for each in (backend, CPU if backend.interpreted else backend)
    ]
    for sampler in pair:
        for row, history in enumerate(histories):
            sampler.reset(row, history=history)
    return pair


def random_inputs(backend, rng, rows, positions):
    """Strided logits, a bitmask and slots. Now and then a position cannot be sampled."""
    logits = scrambled(rows * (positions + 1), VOCAB, rng.getrandbits(30)).view(rows, -1, VOCAB)
    words = [rng.getrandbits(31) | rng.getrandbits(31) for _ in range(rows * positions * 3)]
    bitmask = torch.tensor(words, dtype=torch.int32).view(rows, positions, 3)
    if rng.random() < 0.3:
        logits[rng.randrange(rows), 1 + rng.randrange(positions)] = NAN
    if rng.random() < 0.3:
        bitmask[rng.randrange(rows), rng.randrange(positions)] = 0
    bitmask = bitmask.to(backend.device)[:, :, : rng.randint(1, 3)]
    return (
        backend.tensor(logits, rng.choice(DTYPES))[:, 1:],
        rng.choice([None, bitmask]),
        rng.choice([None, backend.indices(rng.sample(range(-1, rows), rows))]),
    )


def at(tensor, *index):
    return None if tensor is None else tensor[index]


def step_with_drafts(sampler, rng, logits, bitmask, slots):
    """Takes plain steps, and makes up drafts that each row follows for a random stretch."""
    rows, positions, _ = logits.shape
    drafts = [rng.choices(range(-1, VOCAB), k=positions - 1) for _ in range(rows)]
    tokens = [[] for _ in range(rows)]
    for index, row in enumerate(range(rows) if slots is None else slots.tolist()):
        for position in range(positions):
            one = (slice(index, index + 1), position)
            slot = torch.tensor([row], device=logits.device)
            token = sampler.step(logits[one], at(bitmask, *one), slots=slot).item()
            if token == FILL:
                break
            tokens[index].append(token)
            if position < positions - 1:
                wrong = rng.choice([-1, -2, VOCAB, 2**32 + token, (token + 1) % VOCAB])
                drafts[index][position] = token if rng.random() < 0.8 else wrong
                if drafts[index][position] != token:
                    break
    return drafts, tokens


def test_verify_gives_the_tokens_and_state_of_plain_steps(backend):
    counts = set()
    for seed in range(backend.size(fast=40, slow=12, interpreted=3)):
        rng, rows = random.Random(seed), backend.size(fast=4, slow=4, interpreted=2)
        sampler, twin = random_pair(backend, rng, rows)
        for positions in rng.sample([1, 3, 5], backend.size(fast=3, slow=3, interpreted=2)):
            logits, bitmask, slots = random_inputs(backend, rng, rows, positions)
            drafts, expected = step_with_drafts(twin, rng, logits, bitmask, slots)
            found = sampler.verify(logits, backend.indices(drafts), bitmask, slots=slots)
            padded = [row + [FILL] * (positions - len(row)) for row in expected]
            assert found.tokens.tolist() == padded, seed
            assert found.counts.tolist() == list(map(len, expected)), seed
            assert sampler.state_dict() == twin.state_dict(), seed
            counts.update(found.counts.tolist())
    assert {0, 1, 3} <= counts


@pytest.mark.parametrize("mode", ["raw", "scaled", "processed"])
def test_verify_reports_what_plain_steps_report(backend, mode):
    params = [SamplingParams(seed=1, top_k=9, temperature=0.7, frequency_penalty=2)] * 2
    sampler, twin = (
        each.sampler(params, VOCAB, strict=False, fill_token=FILL) for each in (backend, CPU)
    )
    logits = scrambled(6, VOCAB).view(2, 3, VOCAB)
    logits[1, 1] = NAN
    # Row 0 misses its second draft, and row 1 fails at its second position.
    steps = [
        twin.step_with_logprobs(logits[:, position], slots=torch.tensor(slots), top=3, mode=mode)
        for position, slots in enumerate(([0, 1], [0, 1], [-1, -1]))
    ]
    expected = [torch.stack(field, 1) for field in zip(*steps, strict=True)]
    drafts = backend.indices([[expected[0][0, 0], -1], [expected[0][1, 0], 0]])
    draws, counts = sampler.verify_with_logprobs(backend.tensor(logits), drafts, top=3, mode=mode)
    torch.testing.assert_close(list(draws), expected, equal_nan=True, check_device=False)
    assert counts.tolist() == [2, 1]
    assert sampler.state_dict() == twin.state_dict()


def test_peek_gives_the_token_of_accept_and_step(backend):
    for seed in range(backend.size(fast=30, slow=10, interpreted=2)):
        rng, rows = random.Random(seed), backend.size(fast=4, slow=4, interpreted=2)
        sampler, twin = random_pair(backend, rng, rows)
        before = sampler.state_dict()
        for columns in (4, 0, 4):
            logits, bitmask, slots = random_inputs(backend, rng, rows, 1)
            logits, bitmask = logits[:, 0], at(bitmask, slice(None), 0)
            ids = [rng.choices([-1, *logits[row].topk(7)[1].tolist()], k=4) for row in range(rows)]
            after = backend.indices(ids)[:, :columns]
            twin.load_state_dict(before)
            live = backend.indices(range(rows)) if slots is None else slots
            for tokens in after.T:
                live = live.masked_fill(tokens == -1, -1)
                twin.accept(tokens, slots=live)
            expected = twin.step(logits, bitmask, slots=slots)
            found = sampler.peek(logits, bitmask, after=after if columns else None, slots=slots)
            assert found.tolist() == expected.tolist(), seed
            assert sampler.status.tolist() == twin.status.tolist(), seed
            if sampler.status.any():
                with pytest.raises(SamplingError):
                    sampler.check()
            assert sampler.state_dict() == before, seed


def test_peeked_tokens_leave_no_trace_in_a_long_history(backend):
    params = SamplingParams(temperature=0, presence_penalty=100, seed=0)
    sampler, logits = backend.sampler(params, 4), backend.tensor([[9, 3, 2, 1]])
    sampler.reset(0, history=[0] * 300)
    for after, expected in [(1, 2), (1, 2), (2, 1)]:
        assert sampler.peek(logits, after=backend.indices([[after]])).item() == expected
    sampler.accept([3])
    assert sampler.peek(logits, after=backend.indices([[1]])).item() == 2


def test_drafts_peeked_from_the_same_logits_are_all_accepted(backend):
    sampler = backend.sampler(SamplingParams(seed=5, repetition_penalty=2), VOCAB)
    logits, drafts = backend.tensor(scrambled(3, VOCAB))[None], backend.indices([[-1, -1]])
    for position in range(2):
        drafts[:, position] = sampler.peek(logits[:, position], after=drafts)
    assert sampler.verify(logits, drafts).counts.tolist() == [3]


def ladder(backend, rows, positions):
    """Logits whose best token is the position."""
    return backend.tensor(torch.eye(positions, VOCAB)).repeat(rows, 1, 1)


def test_a_strict_failure_carries_the_tokens_that_stand(backend):
    sampler, logits = backend.sampler(GREEDY, VOCAB, rows=2, fill_token=FILL), ladder(backend, 2, 3)
    logits[:, 2] = NAN
    with pytest.raises(SamplingError, match="row 0: NaN") as caught:
        sampler.verify(logits, backend.indices([[0, 1], [5, 1]]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error.verified) is Verified
    assert list(error.causes) == [0]
    assert error.verified.counts.tolist() == [2, 1]
    assert error.verified.tokens.tolist() == [[0, 1, FILL], [0, FILL, FILL]]
    assert torch.equal(error.tokens, error.verified.tokens)
    assert saved(sampler, "history") == [[0, 1], [0]]


def test_a_history_fills_up_where_plain_steps_would_fill_it(backend):
    sampler = backend.sampler(GREEDY, VOCAB, rows=2, max_history=2, strict=False)
    logits = ladder(backend, 2, 4)
    sampler.peek(logits[:, 0], after=backend.indices([[1, -1, 1, 1, 1], [1, 1, 1, 1, 1]]))
    with pytest.raises(SamplingError, match=r"^row 1: the history is full"):
        sampler.check()
    found = sampler.verify(logits, backend.indices([[0, 1, 2], [0, 5, 2]]))
    assert found.counts.tolist() == [2, 2]
    assert sampler.status.tolist() == [Status.HISTORY_FULL, 0]


def test_a_history_grows_for_the_most_drafts(backend):
    sampler = backend.sampler(SamplingParams(temperature=0, ban_window=1, seed=0), 2)
    drafts = backend.indices([[1, 0] * (MAX_DRAFTS // 2)])
    logits = backend.tensor([[1, 0]])
    assert sampler.peek(logits, after=drafts).item() == 1
    if backend.fast:
        sampler.accept([0])
        for _ in range(3):
            found = sampler.verify(logits.expand(1, MAX_DRAFTS + 1, 2), drafts)
            assert found.counts.item() == MAX_DRAFTS + 1
            sampler.accept([0])


def test_no_rows(backend):
    sampler, none = backend.sampler(GREEDY, VOCAB), backend.indices([])
    found = sampler.verify(ladder(backend, 0, 3), none.view(0, 2), slots=none)
    assert (found.tokens.shape, found.counts.shape) == ((0, 3), (0,))
    assert sampler.peek(ladder(backend, 0, 1)[:, 0], after=none.view(0, 2), slots=none).shape == (
        0,
    )


def test_through_the_host():
    sampler, logits = Sampler(GREEDY, VOCAB, rows=2), ladder(CPU, 2, 3)
    sampler._backend = ThroughCopies(sampler._backend, torch.device("cpu"))
    drafts = torch.tensor([[0, 1], [0, 5]])
    assert sampler.peek(logits[:, 2], after=drafts).tolist() == [2, 2]
    tokens, counts = sampler.verify(logits, drafts)
    assert (tokens.tolist(), counts.tolist()) == ([[0, 1, 2], [0, 1, 0]], [3, 2])


def ids(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(2, VOCAB)}, ValueError, "logits must have 3 dimensions"),
        (
            {"logits": torch.zeros(2, 2, VOCAB)},
            ValueError,
            "2 positions, but 2 drafts per row need 3",
        ),
        ({"logits": torch.zeros(2, 3, 9)}, ValueError, "logits has 9 columns"),
        ({"drafts": [[1, 2], [1, 2]]}, TypeError, "drafts must be a torch tensor"),
        ({"drafts": torch.zeros(2, 2)}, TypeError, "drafts must be torch.int64"),
        ({"drafts": ids(3, 2)}, ValueError, "drafts must have 2 rows"),
        ({"drafts": ids(2, MAX_DRAFTS + 1)}, ValueError, "the limit is 1024"),
        ({"bitmask": ids(2, 2, 2, dtype=torch.int32)}, ValueError, r"shape \[2, 3, words\]"),
        ({"slots": ids(2)}, ValueError, "slots names row 0 more than once"),
    ],
)
def test_verify_refuses(changes, error, message):
    sampler = Sampler(GREEDY, VOCAB, rows=2)
    with pytest.raises(error, match=message):
        sampler.verify(**{"logits": torch.zeros(2, 3, VOCAB), "drafts": ids(2, 2), **changes})
    assert saved(sampler, "step") == [0, 0]


@pytest.mark.parametrize("token", [-2, VOCAB, 2**32])
def test_peek_refuses_an_id_outside_the_vocabulary_unless_it_is_unused(token):
    sampler, logits = Sampler(GREEDY, VOCAB, rows=2), torch.zeros(2, VOCAB)
    after = torch.tensor([[-1, token], [1, token]])
    with pytest.raises(ValueError, match="a token id in after"):
        sampler.peek(logits, after=after)
    assert sampler.peek(logits, after=after, slots=torch.tensor([0, -1])).tolist() == [0, 0]


def test_a_round_of_speculation_compiles_as_one_graph():
    def speculate(sampler, logits):
        first = sampler.peek(logits[:, 0])[:, None]
        second = sampler.peek(logits[:, 1].roll(1, 0), after=first)[:, None]
        drafts = torch.cat([first, second], 1)
        verified = sampler.verify(logits, drafts)
        return (
            verified,
            sampler.verify_with_logprobs(logits, drafts, top=2),
            sampler.peek(logits[:, 0]),
        )

    compiled = torch.compile(speculate, fullgraph=True, backend="aot_eager")
    params = SamplingParams(seed=1, frequency_penalty=1)
    sampler, twin = (Sampler(params, VOCAB, rows=2) for _ in range(2))
    for salt in range(3):
        logits = scrambled(6, VOCAB, salt).view(2, 3, VOCAB)
        found, expected = compiled(sampler, logits), speculate(twin, logits)
        assert type(found[0]) is Verified
        torch.testing.assert_close(found, expected)
    assert sampler.state_dict() == twin.state_dict()
