"""`Sampler.step` after a long history of English, beside the same step after a short one."""

import itertools
import random
from dataclasses import dataclass

import pytest
import torch

from atom_fast import Sampler, SamplingParams, sample
from benchmarks.gpt2 import GPT2_VOCAB, english_ids
from benchmarks.harness import Target, at_most, measure
from benchmarks.logits import ModelUnavailable, make_logits

pytestmark = [
    pytest.mark.benchmark(max_time=0.4, min_rounds=8),
    pytest.mark.usefixtures("one_thread"),
]

SHORT, LONG = 1_000, 100_000
OURS, LIMIT = "atom_fast", f"{SHORT:,} tokens"
ROTATING_INPUTS = 16
STEPS_BETWEEN_ROLLBACKS = 64

PENALTIES = SamplingParams(
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    presence_penalty=0.5,
    no_repeat_ngram=4,
    top_k=50,
    top_p=0.9,
    seed=0,
)


@dataclass(frozen=True)
class Case:
    title: str
    params: SamplingParams = PENALTIES
    vocab_size: int = 131_072
    beams: int = 1
    target: Target | None = None

    @property
    def name(self) -> str:
        return f"{self.title}; {self.beams} x {self.vocab_size:,} real float32, {LONG:,} tokens"


CASES = [
    Case("penalties, 4-gram ban", target=at_most(2.5, LIMIT)),
    Case("penalties, 4-gram ban", vocab_size=GPT2_VOCAB, target=at_most(2.5, LIMIT)),
    Case("the same with a reorder at each step", beams=4),
]


@pytest.mark.parametrize("length", [LONG, SHORT])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_step(benchmark, case, length):
    try:
        inputs = make_logits("real", ROTATING_INPUTS * case.beams, case.vocab_size)
    except ModelUnavailable as error:
        pytest.skip(str(error))
    inputs = inputs.split(case.beams)
    sampler = Sampler(case.params, case.vocab_size, rows=case.beams, backend="cpu")
    history = english_ids(length, case.vocab_size).tolist()
    sampler.reset(0, case.params, history)
    sampler.reorder([0] * case.beams)
    for step, logits in enumerate(inputs[:3]):
        expected = sample(
            logits[:1], case.params, history=[history], step=step, backend="reference"
        )
        history += sampler.step(logits)[:1].tolist()
        assert history[-1] == expected

    rng = random.Random(0)
    orders = [rng.choices(range(case.beams), k=case.beams) for _ in range(101)]
    next_order = itertools.cycle(orders).__next__
    is_due = itertools.cycle([False] * (STEPS_BETWEEN_ROLLBACKS - 1) + [True]).__next__

    def step(logits: torch.Tensor) -> None:
        sampler.step(logits)
        if case.beams > 1:
            sampler.reorder(next_order())
        if is_due():
            sampler.rollback(STEPS_BETWEEN_ROLLBACKS)

    is_long = length == LONG
    measure(
        benchmark,
        step,
        inputs,
        table="sampler by history",
        case=case.name,
        role="ours" if is_long else "limit",
        label=OURS if is_long else LIMIT,
        work=case.beams,
        unit="rows",
        target=case.target if is_long else None,
    )
