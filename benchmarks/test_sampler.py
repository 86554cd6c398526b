"""`Sampler.step` on a CPU, beside our reference, two peers, and one read of the logits."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from atom_fast import Sampler, SamplingParams
from atom_fast._base.bitmask import words_for
from benchmarks.harness import Target, at_least, at_most, measure
from benchmarks.logits import ModelUnavailable, make_logits
from benchmarks.peers import LlamaChain, PeerUnavailable, TransformersChain

pytestmark = pytest.mark.benchmark(max_time=0.4, min_rounds=8)
# For threads: long enough that a burst of other work on the second core does not move the median.
LONG_RUN = pytest.mark.benchmark(max_time=3, min_rounds=8)

HISTORY = 512  # Tokens that every row starts with. Ours adds to them, and the peers do not.
STEPS_BETWEEN_ROLLBACKS = 256
ROTATING_ROWS = 16
SLOW_LOGITS = 1 << 18  # The slower entries take only as many of a batch's rows as hold this many.

EVERYTHING = "masks, penalty, top-k 150"
TOP_K_AND_P = "top-k 50, top-p 0.9"
NO_FILTER = "no filter"
TOP_P = "top-p 0.9"
NGRAM = "4-gram ban, top-p 0.9"
RECIPES = {
    EVERYTHING: SamplingParams(
        mask_ranges=[(0, 3), (100, 199)],
        ban_window=20,
        frequency_penalty=1.2,
        temperature=1.15,
        top_k=150,
        seed=0,
    ),
    TOP_K_AND_P: SamplingParams(top_k=50, top_p=0.9, seed=0),
    NO_FILTER: SamplingParams(seed=0),
    TOP_P: SamplingParams(top_p=0.9, seed=0),
    NGRAM: SamplingParams(no_repeat_ngram=4, top_p=0.9, seed=0),
}

OURS, REFERENCE, LIMIT = "atom_fast", "reference", "numpy.max"
TRANSFORMERS, LLAMA, ONE_THREAD = "transformers", "llama.cpp", "one thread"


@dataclass(frozen=True)
class Case:
    table: str
    recipe: str
    kind: str = "real"
    vocab_size: int = 131_072
    rows: int = 1
    dtype: torch.dtype = torch.float32
    threads: int = 1
    target: Target | None = None

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        threads = f", {self.threads} threads" if self.threads > 1 else ""
        return f"{self.recipe}; {self.rows} x {self.vocab_size:,} {self.kind} {dtype}{threads}"

    @property
    def params(self) -> SamplingParams:
        return RECIPES[self.recipe]

    @property
    def labels(self) -> list[str]:
        if self.threads > 1:
            return [OURS, ONE_THREAD]
        return [OURS, LIMIT, REFERENCE, TRANSFORMERS, *([] if self.recipe == NGRAM else [LLAMA])]


CASES = [
    Case("sampler by filter", EVERYTHING, target=at_most(4, LIMIT)),
    Case("sampler by filter", TOP_K_AND_P, target=at_most(3, LIMIT)),
    Case("sampler by filter", NO_FILTER, target=at_most(12, LIMIT)),
    Case("sampler by filter", TOP_P, target=at_most(20, LIMIT)),
    Case("sampler by filter", NGRAM, vocab_size=266, target=at_least(20, TRANSFORMERS)),
    Case("sampler by filter", EVERYTHING, rows=256, threads=2, target=at_least(1.6, ONE_THREAD)),
    Case("sampler by logits", TOP_P, "flat"),
    Case("sampler by size", TOP_K_AND_P, vocab_size=266, dtype=torch.bfloat16),
    Case("sampler by size", TOP_K_AND_P, rows=256),
]


class Batch(NamedTuple):
    logits: torch.Tensor
    bitmask: torch.Tensor | None


class Entry(NamedTuple):
    role: str
    function: Callable[[Any], object]
    inputs: Sequence[Any]
    rows: int


@functools.lru_cache(maxsize=1)
def _logits(kind: str, vocab_size: int, rows: int) -> Sequence[torch.Tensor]:
    if rows < ROTATING_ROWS:
        return make_logits(kind, ROTATING_ROWS, vocab_size).split(rows)
    return [make_logits(kind, rows, vocab_size, seed) for seed in range(2)]


def _batches(case: Case, rows: int) -> list[Batch]:
    """The first rows of each input. A bitmask is random, so that no word is whole or empty."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for logits in _logits(case.kind, case.vocab_size, case.rows):
        shape = (case.rows, words_for(case.vocab_size))
        bitmask = torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)
        masked = case.recipe == EVERYTHING
        batches.append(Batch(logits[:rows].to(case.dtype), bitmask[:rows] if masked else None))
    return batches


def _history(case: Case) -> list[int]:
    """Drawn from the logits themselves, so that the penalties fall on tokens that matter."""
    rows = torch.cat(
        [each[:ROTATING_ROWS] for each in _logits(case.kind, case.vocab_size, case.rows)]
    )
    generator = torch.Generator().manual_seed(0)
    draws = torch.multinomial(rows.softmax(1), HISTORY // len(rows), True, generator=generator)
    return draws.T.flatten().tolist()


def _sampler(case: Case, rows: int, backend: str) -> Sampler:
    sampler = Sampler(case.params, case.vocab_size, rows=rows, backend=backend)
    history = _history(case)
    for row in range(rows):
        sampler.reset(row, history=history)
    return sampler


def _slow_rows(case: Case) -> int:
    return min(case.rows, max(1, SLOW_LOGITS // case.vocab_size))


def _stepping(case: Case, rows: int, backend: str, role: str) -> Entry:
    compared = _slow_rows(case)
    fast, oracle = _sampler(case, case.rows, "cpu"), _sampler(case, compared, "reference")
    for whole, part in zip(_batches(case, case.rows)[:4], _batches(case, compared), strict=False):
        assert fast.step(*whole)[:compared].tolist() == oracle.step(*part).tolist()

    sampler = _sampler(case, rows, backend)
    is_due = itertools.cycle([False] * (STEPS_BETWEEN_ROLLBACKS - 1) + [True]).__next__

    def step(batch: Batch) -> None:
        sampler.step(*batch)
        if is_due():
            sampler.rollback(STEPS_BETWEEN_ROLLBACKS)

    return Entry(role, step, _batches(case, rows), rows)


def _check_peer(case: Case, probabilities: Callable[[Batch], torch.Tensor]) -> None:
    """In float32, since the peers break ties differently. Their float32 sums move top-p's edge."""
    rows = _slow_rows(case)
    batch = _batches(replace(case, dtype=torch.float32), rows)[0]
    ours = _sampler(case, rows, "cpu").probabilities(*batch)
    assert (probabilities(batch) - ours).abs().sum(1).max() < 2e-3


def _transformers(case: Case) -> Entry:
    rows = _slow_rows(case)
    chain = TransformersChain(case.params, case.vocab_size, torch.tensor([_history(case)] * rows))
    _check_peer(case, lambda batch: chain.probabilities(*batch))
    return Entry("peer", lambda batch: chain.step(*batch), _batches(case, rows), rows)


def _llama(case: Case) -> Entry:
    rows = _slow_rows(case)
    chain = LlamaChain(case.params, case.vocab_size, _history(case))

    def candidates(batch: Batch) -> list[np.ndarray]:
        masks = [None] * rows if batch.bitmask is None else batch.bitmask
        return list(map(chain.candidates, batch.logits, masks))

    _check_peer(case, lambda batch: torch.stack([*map(chain.probabilities, candidates(batch))]))
    inputs = [candidates(batch) for batch in _batches(case, rows)]
    return Entry("peer", lambda each: list(map(chain.step, each)), inputs, rows)


def _limit(case: Case) -> Entry:
    """NumPy has no bfloat16, so there it reads the same bytes as integers."""
    view = torch.float32 if case.dtype == torch.float32 else torch.int16
    arrays = [batch.logits.view(view).numpy() for batch in _batches(case, case.rows)]
    return Entry("limit", np.max, arrays, case.rows)


ENTRIES: dict[str, Callable[[Case], Entry]] = {
    OURS: lambda case: _stepping(case, case.rows, "cpu", "ours"),
    ONE_THREAD: lambda case: _stepping(case, case.rows, "cpu", "limit"),
    REFERENCE: lambda case: _stepping(case, _slow_rows(case), "reference", "reference"),
    TRANSFORMERS: _transformers,
    LLAMA: _llama,
    LIMIT: _limit,
}


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("case", "label"),
    [
        pytest.param(
            case, label, id=f"{case.name}: {label}", marks=LONG_RUN if case.threads > 1 else ()
        )
        for case in CASES
        for label in case.labels
    ],
)
def test_step(benchmark, case, label):
    torch.set_num_threads(1)
    try:
        entry = ENTRIES[label](case)
    except (ModelUnavailable, PeerUnavailable) as error:
        pytest.skip(str(error))
    torch.set_num_threads(case.threads if label == OURS else 1)
    measure(
        benchmark,
        entry.function,
        entry.inputs,
        table=case.table,
        case=case.name,
        role=entry.role,
        label=label,
        work=entry.rows,
        unit="rows",
        target=case.target if label == OURS else None,
    )
