"""What is particular to the C++ backend: identical bits, its memory, and threads."""

import contextlib
import ctypes
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from atom_fast import Sampler, SamplingParams, Status, _native
from atom_fast._base.bitmask import words_for
from atom_fast._contract.layout import FIELD
from atom_fast._contract.request import Request
from tests.sampling.helpers import DTYPES, scrambled

RECIPES = [
    SamplingParams(seed=1),
    SamplingParams(seed=2, temperature=0),
    SamplingParams(seed=3, top_k=50, top_p=0.9),
    SamplingParams(seed=4, top_p=0.95, temperature=0.7),
    SamplingParams(seed=5, top_p=0.999, min_p=0.002),
    SamplingParams(seed=6, top_k=5000, repetition_penalty=1.3, no_repeat_ngram=2),
    SamplingParams(seed=7, top_k=150, frequency_penalty=1.2, ban_window=2, logit_bias={0: 3.0}),
]


@contextlib.contextmanager
def running_on(isa, threads):
    before = _native.active_isa(), torch.get_num_threads()
    _native.set_isa(isa)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        _native.set_isa(before[0])
        torch.set_num_threads(before[1])


def results(logits, params, bitmask=None):
    """Every output of a few steps, as integers with a row for each row of logits."""
    sampler = Sampler(params, logits.shape[1], backend="cpu")
    found = []
    for _ in range(3):
        logprobs = torch.empty(len(logits))
        found.append(sampler.step(logits, bitmask, logprobs_out=logprobs).int()[:, None])
        found.append(logprobs.view(torch.int32)[:, None])
    for mode in ("raw", "scaled", "processed"):
        draws = sampler.step_with_logprobs(logits, bitmask, top=6, mode=mode)
        found += [each.view(torch.int32).view(len(logits), -1) for each in draws]
    return torch.cat([*found, sampler.probabilities(logits, bitmask).view(torch.int32)], 1)


def before_a_guard_page(values):
    """A copy whose last byte is followed by a page that cannot be read."""
    size = values.numel() * values.element_size()
    room = size + -size % mmap.PAGESIZE
    pages = mmap.mmap(-1, room + mmap.PAGESIZE)
    guard = ctypes.c_void_p(torch.frombuffer(pages, dtype=torch.uint8).data_ptr() + room)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = torch.frombuffer(pages, dtype=values.dtype, count=values.numel(), offset=room - size)
    return copy.view(values.shape).copy_(values)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "copies"), [(266, 60), (50_257, 9)])
def test_bits_depend_on_nothing_but_the_row(vocab_size, copies, dtype):
    params = RECIPES * copies  # enough work for three threads
    logits = (2 * scrambled(len(params), vocab_size)).to(dtype)
    bitmask = scrambled(len(params), words_for(vocab_size), salt=1).view(torch.int32) >> 3
    with running_on(_native.available_isas()[0], 1):
        expected = results(logits, params, bitmask)
    for isa in _native.available_isas():
        with running_on(isa, 3):
            assert torch.equal(results(logits, params, bitmask), expected)
            assert torch.equal(results(logits.T.contiguous().T, params, bitmask), expected)
            flipped = results(logits.flip(0), params[::-1], bitmask.flip(0))
            assert torch.equal(flipped.flip(0), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_widens_exactly(isa, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = values[values.isfinite()].sort().values
    # Rows of neighbours, each at a temperature that tells them apart.
    logits = finite.view(-1, 64)
    spreads = (logits[:, -1].double() - logits[:, 0].double()).clamp(min=1e-37).tolist()
    params = [SamplingParams(seed=0, temperature=spread) for spread in spreads]
    assert torch.equal(results(logits, params), results(logits.float(), params))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [5, 31, 32, 33, 255, 256, 266, 1025])
def test_tensors_may_end_at_a_guard_page(isa, vocab_size, dtype):
    logits = scrambled(len(RECIPES), vocab_size).to(dtype)
    for words in {words_for(vocab_size), max(1, words_for(vocab_size) - 1)}:
        bitmask = torch.full((len(RECIPES), words), -3, dtype=torch.int32)
        found = results(before_a_guard_page(logits), RECIPES, before_a_guard_page(bitmask))
        assert torch.equal(found, results(logits, RECIPES, bitmask))


def test_logits_may_be_unaligned_or_lazily_negated(isa):
    logits = scrambled(len(RECIPES), 300)
    shifted = bytearray(b"\0" + logits.numpy().tobytes())
    unaligned = torch.frombuffer(shifted, dtype=torch.float32, offset=1).view(logits.shape)
    negated = torch.complex(logits, -logits).conj().imag
    assert negated.is_neg()
    assert torch.equal(results(unaligned, RECIPES), results(logits, RECIPES))
    assert torch.equal(results(negated, RECIPES), results(logits, RECIPES))


def test_scores_further_apart_than_the_largest_float(isa):
    sampler = Sampler(SamplingParams(temperature=1e38), 2, backend="cpu")
    found = sampler.probabilities(torch.tensor([[3e38, -3e38]]))
    torch.testing.assert_close(found, torch.tensor([[3.0, -3.0]]).softmax(1))


@pytest.mark.parametrize("light", [-9.3, -13.0, -13.9, -15.7])
def test_the_nucleus_of_a_million_tokens_is_within_the_margin(isa, light):
    """Equal weights all round the same way, which is the worst case for the sum."""
    logits = torch.full((1, 2**20), light)
    logits[0, 0] = 0
    params = SamplingParams(top_p=0.9, temperature=1.1)
    kept = int(Sampler(params, 2**20, backend="cpu").probabilities(logits).count_nonzero())
    mass = (logits[0].double() / float(np.float32(1.1))).softmax(0).cumsum(0)
    goal = float(np.float32(0.9)) * (1 - 2.0**-21)
    assert mass[kept - 1] >= goal - 5e-7
    assert mass[kept - 2] < goal + 5e-7


def test_a_step_with_no_failure_says_so():
    sampler = Sampler(SamplingParams(), 40, backend="cpu")
    run, out = sampler._backend.run, torch.empty(1, dtype=torch.int64)
    assert run(Request(torch.zeros(1, 40), tokens=out)) is False
    assert run(Request(torch.full((1, 40), -torch.inf), tokens=out)) is True


def test_the_status_may_move_to_shared_memory():
    sampler = Sampler(SamplingParams(), 40, backend="cpu", strict=False)
    sampler.status.share_memory_()
    sampler.step(torch.full((1, 40), torch.nan))
    assert sampler.status.tolist() == [Status.NOT_FINITE]


def test_torn_tables_still_give_a_token_or_the_fill(isa):
    params = SamplingParams(
        logit_bias={1: 1.0}, forced={9: 2}, bad_words=[[1, 2]], frequency_penalty=1, top_p=0.9
    )
    generator = np.random.default_rng(0)
    sampler = Sampler(params, 300, rows=len(FIELD), backend="cpu", strict=False, max_history=8)
    state, logits = sampler._state, scrambled(len(FIELD), 300)
    header = state.header.clone()
    for bits in range(64):
        state.header.copy_(header)
        noise = generator.integers(-(2**63), 2**63, len(FIELD)) >> bits
        state.header.diagonal().copy_(torch.from_numpy(noise))
        for table in (state.history, state.entries):
            table.copy_(torch.from_numpy(generator.integers(-(2**31), 2**31, table.shape) >> bits))
        tokens = sampler.step(logits)
        assert ((tokens >= 0) & (tokens < 300)).all()


def test_threads_with_a_sampler_each_do_not_meet():
    inputs = [scrambled(len(RECIPES), 20_000 + 999 * salt, salt) for salt in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda logits: results(logits, RECIPES), inputs))
    assert all(map(torch.equal, found, (results(logits, RECIPES) for logits in inputs)))


def test_one_thread_may_grow_the_tables_under_another():
    logits, greedy = scrambled(8, 30_000), SamplingParams(temperature=0)
    params = SamplingParams(top_p=0.9, frequency_penalty=0.5, no_repeat_ngram=3)
    done = threading.Event()

    def keep_stepping(sampler):
        while not done.is_set():
            tokens = sampler.step(logits)
            assert ((tokens >= 0) & (tokens < 30_000)).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(5):
            sampler = Sampler(params, 30_000, rows=8, backend="cpu", strict=False)
            done.clear()
            with ThreadPoolExecutor(1) as pool:
                stepping = pool.submit(keep_stepping, sampler)
                try:
                    for size in (3**power for power in range(4, 11)):
                        biased = SamplingParams(logit_bias=dict.fromkeys(range(size // 9), 1.0))
                        sampler.reset(0, biased)
                        sampler.reset(1, params, history=[5, 6, 7] * size)
                finally:
                    done.set()
                stepping.result()
            # The backend has followed the tables to where they ended up.
            sampler.reset(0, greedy, history=[1])
            best = sampler.step(logits)[0]
            assert sampler.state_dict()["rows"][0]["history"] == [1, best]
    finally:
        sys.setswitchinterval(interval)
