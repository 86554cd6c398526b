"""The kernels have no race that the hazard check can see, and it sees those that it should."""

import functools
import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from atom_fast import Sampler, token_logprobs, token_nats
from atom_fast import SamplingParams as Params
from atom_fast.kernels import nats, sampler
from atom_fast.kernels.launch import INTERPRETED
from tests.kernels.hazards import recorded
from tests.kernels.test_paths import HISTORY, SIZE, SMALL, VARIED
from tests.sampling.helpers import scrambled

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's accesses show")

FURTHER = Params(
    thinking_budget=99,
    thinking_start=[64],
    thinking_end=[1, 2],
    dry_multiplier=0.01,
    dry_base=1.1,
    dry_breakers=[HISTORY[2], 5],
    top_n_sigma=0.1,
    xtc_probability=0.5,
    xtc_threshold=0.018,
    seed=5,
)


@functools.cache
def busy_batch():
    """The records of `probabilities`, a step, and one with log-probabilities."""
    edits = {"frequency_penalty": 0.5, "ban_window": 3, "logit_bias": {70: 1}}
    params = [
        Params(seed=1, top_k=50, top_p=0.8, **edits),
        Params(seed=2, top_k=1500, top_p=0.1, temperature=50),
        Params(seed=3, top_k=20, top_p=0.6, mask_ranges=[(200, SIZE - 1)]),
        Params(seed=4, forced={0: 7}, top_p=0.1, temperature=2, dialect="llama.cpp"),
        Params(mask_ranges=[(0, SIZE - 1)]),
    ]
    logits, slots = torch.from_numpy(VARIED).expand(7, -1), torch.tensor([2, -1, 0, 4, 1, -1, 3])
    bitmask = torch.full((7, 63), -2, dtype=torch.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler.TritonBackend, "tiles", SMALL)
        rows = Sampler(params, SIZE, backend="triton", strict=False)
        rows.reset(0, history=HISTORY)
        with recorded() as shares:
            rows.probabilities(logits[:3], bitmask[:3], slots=slots[:3])
        with recorded() as step:
            rows.step(logits, bitmask, slots=slots, logprobs_out=torch.zeros(7))
        with recorded() as report:
            rows.step_with_logprobs(logits[:1], slots=slots[:1], top=30)
        with recorded() as dialect:
            rows.step(logits[:1], slots=slots[6:], logprobs_out=torch.zeros(1))
        rows.reset(0, FURTHER, history=[*HISTORY, *HISTORY[:9], *HISTORY[5:9]])
        with recorded() as further:
            rows.step_with_logprobs(
                logits[:1], slots=slots[2:3], top=3, mode="processed", kept_out=bitmask[:1].clone()
            )
    return shares, step, report, dialect, further


def test_a_batch_has_no_hazard_and_removing_any_barrier_makes_one():
    records = busy_batch()
    assert [record.hazards() for record in records] == [set()] * len(records)
    sources = (path.read_text() for path in Path(sampler.__file__).parent.glob("*.py"))
    barriers = set().union(*(record.barriers() for record in records))
    assert len(barriers) == sum(text.count("tl.debug_barrier()") for text in sources)
    assert {site for site in barriers if not any(each.hazards(site) for each in records)} == set()


def test_bad_slots_have_no_hazard(monkeypatch):
    rows = Sampler(Params(), 4, rows=2, backend="triton", strict=False)
    monkeypatch.setattr(rows, "_slots_on_host", False)
    with recorded() as record:
        rows.step(torch.zeros(4, 4), slots=torch.tensor([0, 0, 7, 7]))
    assert record.hazards() == set()


def test_scratch_from_an_earlier_step_counts_as_unwritten(monkeypatch):
    rows = Sampler(Params(), 4, backend="triton")
    rows.step(torch.zeros(1, 4))
    ((shape, step),) = rows._backend._steps.items()
    rows._backend._steps[shape] = step._replace(scan=step.scan._replace(run=lambda *_, **__: None))
    with recorded() as record:
        rows.step(torch.zeros(1, 4))
    assert "has not written" in "; ".join(record.hazards())


def test_token_nats_has_no_hazard(monkeypatch):
    monkeypatch.setattr(nats, "TILES", nats.Tiles(logits=64, summaries=2))
    with recorded() as record:
        token_nats(scrambled(3, 300).bfloat16(), torch.tensor([5, -100, 299]), backend="triton")
    assert record.scratch
    assert record.hazards() == set()


@pytest.mark.parametrize("vocab_size", [300, 320])
def test_token_logprobs_has_no_hazard(monkeypatch, vocab_size):
    monkeypatch.setattr(nats, "TILES", nats.Tiles(logits=64, summaries=2))
    logits = scrambled(3, vocab_size).bfloat16().requires_grad_()
    targets = torch.tensor([5, -100, 299])
    with recorded() as record:
        found = token_logprobs(logits, targets, backend="triton")
        (gradient,) = torch.autograd.grad(sum(found).sum(), logits)
    assert [event.kind for event in record.events].count("launch") == 3
    assert record.scratch
    assert record.hazards() == set()
    # Only here does a row have more tiles than one program takes at a time.
    expected = token_logprobs(logits, targets, backend="reference")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(sum(expected).sum(), logits)[0])


@triton.jit
def _faulty(scratch, out, FAULT: tl.constexpr):
    mine = scratch + 4 * tl.program_id(0) + tl.arange(0, 4)
    if FAULT != "unwritten":
        tl.store(mine, 1)
    if FAULT == "two values":
        tl.store(mine, 2)
    if FAULT != "no barrier":
        tl.debug_barrier()
    value = tl.max(tl.load(mine))  # A sum of what was never written could overflow.
    if FAULT == "shared store":
        tl.store(out, value)
    else:
        tl.atomic_add(out, value)
    if FAULT == "a neighbour's":
        tl.load(scratch + (4 * tl.program_id(0) + 4) % 12)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no barrier", r"load at _faulty:\d+ follows its own program's store"),
        ("unwritten", r"_faulty:\d+ reads scratch that this step has not written"),
        ("shared store", "store at .* races with another program's store"),
        ("a neighbour's", "races with another program's"),
        ("two values", "a second value"),
        ("none", None),
    ],
)
def test_each_kind_of_hazard_is_found(fault, message):
    out = torch.zeros(1, dtype=torch.int32)
    with recorded() as record:
        _faulty[(3,)](out.new_empty(12), out, fault)
    found = "; ".join(record.hazards())
    assert re.search(message, found) if message else found == ""


@triton.jit
def _arrive(counter, places):
    tl.store(places + tl.program_id(0), tl.atomic_add(counter, 1))


def test_programs_run_in_a_shuffled_order():
    counter, places = torch.zeros(1, dtype=torch.int32), torch.zeros(9, dtype=torch.int32)
    with recorded():
        _arrive[(9,)](counter, places)
    assert places.tolist() != sorted(places.tolist()) == list(range(9))
