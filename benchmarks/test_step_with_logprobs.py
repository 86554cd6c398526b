"""`Sampler.step_with_logprobs` on a CPU, beside a plain step and the same figures from torch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from atom_fast import Sampler, SamplingParams
from benchmarks.harness import Target, at_least, at_most, measure
from benchmarks.logits import ModelUnavailable, make_logits
from benchmarks.torch_logprobs import torch_logprobs

pytestmark = pytest.mark.benchmark(max_time=0.4, min_rounds=8)

STEPS_BETWEEN_ROLLBACKS = 256
ROTATING_ROWS = 16
OURS, PLAIN, TORCH = "atom_fast", "step", "step, then torch"
RECIPES = {
    "top-k 50": SamplingParams(top_k=50, seed=0),
    "temperature 0.7": SamplingParams(temperature=0.7, seed=0),
    "top-p 0.9": SamplingParams(top_p=0.9, seed=0),
}


@dataclass(frozen=True)
class Case:
    mode: str = "raw"
    top: int = 5
    recipe: str = "top-k 50"
    rows: int = 1
    vocab_size: int = 131_072
    dtype: torch.dtype = torch.float32
    targets: tuple[Target, ...] = ()

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        shape = f"{self.rows} x {self.vocab_size:,} real {dtype}"
        return f"{self.mode} top {self.top} with {self.recipe}; {shape}"

    def sampler(self) -> Sampler:
        return Sampler(RECIPES[self.recipe], self.vocab_size, rows=self.rows)


CASES = [
    Case(targets=(at_most(4, PLAIN), at_least(10, TORCH))),
    Case(top=1024),
    Case("scaled", 0, "temperature 0.7"),
    Case("processed", recipe="top-p 0.9"),
]


def _call(case: Case, label: str, sampler: Sampler) -> Callable[[torch.Tensor], object]:
    if label == OURS:
        top, mode = case.top, case.mode
        return lambda logits: sampler.step_with_logprobs(logits, top=top, mode=mode)
    if label == PLAIN:
        return lambda logits: sampler.step(logits)
    temperature = RECIPES[case.recipe].temperature if case.mode == "scaled" else 1
    return lambda logits: torch_logprobs(logits, sampler.step(logits), case.top, temperature)


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("case", "label"),
    [
        pytest.param(case, label, id=f"{case}: {label}")
        for case in CASES
        for label in (OURS, PLAIN, *([] if case.mode == "processed" else [TORCH]))
    ],
)
def test_step_with_logprobs(benchmark, case, label):
    try:
        logits = make_logits("real", max(ROTATING_ROWS, 2 * case.rows), case.vocab_size)
    except ModelUnavailable as error:
        pytest.skip(str(error))
    inputs = logits.to(case.dtype).split(case.rows)
    if label == TORCH:
        ours, theirs = (_call(case, each, case.sampler())(inputs[0]) for each in (OURS, TORCH))
        for field in ("tokens", "logprobs", "entropy", "top_logprobs"):  # torch orders ties freely.
            found, expected = getattr(ours, field), getattr(theirs, field)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)

    sampler = case.sampler()
    call = _call(case, label, sampler)
    is_due = itertools.cycle([False] * (STEPS_BETWEEN_ROLLBACKS - 1) + [True]).__next__

    def step(batch: torch.Tensor) -> None:
        call(batch)
        if is_due():
            sampler.rollback(STEPS_BETWEEN_ROLLBACKS)

    measure(
        benchmark,
        step,
        inputs,
        table="step_with_logprobs",
        case=str(case),
        role={OURS: "ours", PLAIN: "limit", TORCH: "peer"}[label],
        label=label,
        work=case.rows,
        unit="rows",
        target=list(case.targets) if label == OURS else None,
    )
