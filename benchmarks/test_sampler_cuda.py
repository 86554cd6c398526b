"""`Sampler.step` on a GPU, beside its peers and one read of the logits, all in CUDA graphs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from torch._inductor.exc import InductorError

from atom_fast import Sampler, SamplingParams
from atom_fast._base.bitmask import words_for
from benchmarks.harness import Target, measure, within_microseconds
from benchmarks.logits import ModelUnavailable, make_logits
from benchmarks.peers import PeerUnavailable, TransformersChain

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.benchmark(max_time=0.1, min_rounds=5),
]

HISTORY = 512
HISTORY_ROOM = 1 << 16
STEPS_A_ROUND = 64  # Between waits for the device, so that the wait costs a step next to nothing.
CHECKED_ROWS = 2

EVERYTHING = "bitmask, penalties, top-k 50, top-p 0.9"
TOP_P = "top-p 0.9"
RECIPES = {
    EVERYTHING: SamplingParams(
        repetition_penalty=1.1,
        frequency_penalty=0.2,
        presence_penalty=0.1,
        penalty_window=HISTORY,
        top_k=50,
        top_p=0.9,
        seed=0,
    ),
    TOP_P: SamplingParams(top_p=0.9, seed=0),
    "no filter": SamplingParams(seed=0),
    "greedy": SamplingParams(temperature=0),
}
OURS, LIMIT, TRANSFORMERS = "atom_fast", "torch.amax", "transformers"
COMPILED, FLASHINFER = "torch.compile", "FlashInfer"

Step = Callable[[torch.Tensor, torch.Tensor | None], object]


def _typical_kind() -> str:
    try:
        if torch.cuda.is_available():
            make_logits("real", 1, 1)
    except ModelUnavailable:
        return "zipf"
    return "real"


TYPICAL = _typical_kind()


@dataclass(frozen=True)
class Case:
    table: str
    recipe: str
    rows: int
    kind: str = TYPICAL
    vocab_size: int = 131_072
    dtype: torch.dtype = torch.bfloat16
    target: Target | None = None
    peers: tuple[str, ...] = (TRANSFORMERS,)

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.recipe}; {self.rows} x {self.vocab_size:,} {self.kind} {dtype}"


_ALL_PEERS = (TRANSFORMERS, COMPILED, FLASHINFER)
CASES = [
    *(
        Case("GPU by filter", recipe, rows, target=within_microseconds(limit), peers=_ALL_PEERS)
        for recipe, rows, limit in [
            (EVERYTHING, 1, 20),
            (EVERYTHING, 256, 80),
            (TOP_P, 1, 60),
            (TOP_P, 256, 240),
        ]
    ),
    *(
        Case("GPU by logits", recipe, rows, kind)
        for kind in ("peaked", "flat")
        for recipe in (EVERYTHING, TOP_P)
        for rows in (1, 256)
    ),
    *(Case("GPU by logits", "no filter", rows) for rows in (1, 256)),
    *(Case("GPU by logits", "greedy", rows, peers=()) for rows in (1, 256)),
    Case("GPU by size", EVERYTHING, 32),
    *(
        Case("GPU by size", EVERYTHING, rows, vocab_size=vocab_size, dtype=dtype)
        for vocab_size, dtype in [
            (266, torch.bfloat16),
            (50_257, torch.bfloat16),
            (131_072, torch.float32),
            (262_144, torch.bfloat16),
        ]
        for rows in (1, 32, 256)
    ),
]


@functools.cache
def _logits(kind: str, vocab_size: int) -> torch.Tensor:
    return make_logits(kind, 512, vocab_size).cuda()


def _batches(case: Case) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Up to 32 inputs in turn. At 256 rows there are two, which from 131,072 logits outgrow L2."""
    logits = _logits(case.kind, case.vocab_size).to(case.dtype)
    generator = torch.Generator("cuda").manual_seed(0)
    shape = (len(logits), words_for(case.vocab_size))
    bitmask = torch.randint(-(2**31), 2**31, shape, generator=generator, device="cuda").int()
    return [
        (rows.clone(), bits if case.recipe == EVERYTHING else None)
        for rows, bits in zip(logits.split(case.rows)[:32], bitmask.split(case.rows), strict=False)
    ]


@functools.cache
def _history(kind: str, vocab_size: int) -> list[int]:
    """Drawn from the logits themselves, so that the penalties fall on tokens that matter."""
    shares = _logits(kind, vocab_size)[:HISTORY].softmax(1)
    generator = torch.Generator("cuda").manual_seed(0)
    return torch.multinomial(shares, 1, generator=generator)[:, 0].tolist()


def _sampler(case: Case, backend: str = "triton") -> Sampler:
    options = {"device": "cuda", "backend": backend, "max_history": HISTORY_ROOM}
    sampler = Sampler(RECIPES[case.recipe], case.vocab_size, rows=case.rows, **options)
    for row in range(case.rows):
        sampler.reset(row, history=_history(case.kind, case.vocab_size))
    return sampler


def _checked_sampler(case: Case) -> Sampler:
    checked = replace(case, rows=min(case.rows, CHECKED_ROWS))
    ours, oracle = _sampler(case), _sampler(checked, "reference")
    for logits, bitmask in _batches(case)[:2]:
        part = [None if each is None else each[: checked.rows] for each in (logits, bitmask)]
        assert torch.equal(ours.step(logits, bitmask)[: checked.rows], oracle.step(*part))
    return ours


def _transformers(case: Case) -> Step:
    history = torch.tensor([_history(case.kind, case.vocab_size)] * case.rows, device="cuda")
    chain = TransformersChain(RECIPES[case.recipe], case.vocab_size, history)
    # In float32, since it breaks ties differently. Its float32 sums move top-p's edge a little.
    batch = _batches(replace(case, dtype=torch.float32))[0]
    distances = (chain.probabilities(*batch) - _sampler(case).probabilities(*batch)).abs().sum(1)
    assert distances.median() < 2e-3
    return chain.step


def _compiled(case: Case) -> Step:
    torch.compiler.reset()
    step = torch.compile(_transformers(case), dynamic=False)
    try:
        step(*_batches(case)[0])
    except InductorError as error:  # torch 2.11 fails on this chain at 256 rows.
        raise PeerUnavailable(f"torch.compile failed: {error}") from error
    return step


def _flashinfer(case: Case) -> Step:
    """Its filters alone: it has no masks or penalties."""
    sampling, params = pytest.importorskip("flashinfer.sampling"), RECIPES[case.recipe]
    if params.top_k:
        draw = sampling.top_k_top_p_sampling_from_logits
        return lambda logits, _: draw(logits.float(), params.top_k, params.top_p)
    draw = sampling.top_p_sampling_from_probs
    return lambda logits, _: draw(logits.softmax(1, torch.float32), params.top_p)


def _replays(step: Step, case: Case) -> list[Callable[[], None]]:
    batches, pool, replays = _batches(case), torch.cuda.graph_pool_handle(), []
    step(*batches[0])
    for batch in batches:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            step(*batch)
        graph.inputs = batch  # A graph holds only addresses.
        replays.append(graph.replay)
    return replays


def _measure(benchmark, steps: list[Callable[[], object]], **labels) -> None:
    def run(round_of_steps: list[Callable[[], object]]) -> None:
        for step in round_of_steps:
            step()
        torch.cuda.synchronize()

    one_round = steps * (STEPS_A_ROUND // len(steps))
    run(one_round)
    benchmark.extra_info["gpu"] = torch.cuda.get_device_name()
    measure(benchmark, run, [one_round], work=len(one_round), unit="steps", **labels)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_ours(benchmark, case):
    sampler = _checked_sampler(case)
    labels = {"role": "ours", "label": OURS, "target": case.target}
    _measure(benchmark, _replays(sampler.step, case), table=case.table, case=case.name, **labels)
    sampler.check()


OTHERS: dict[str, Callable[[Case], Step]] = {
    LIMIT: lambda _: lambda logits, _: logits.amax(),
    TRANSFORMERS: _transformers,
    COMPILED: _compiled,
    FLASHINFER: _flashinfer,
}


@pytest.mark.parametrize(
    ("case", "label"),
    [
        pytest.param(case, label, id=f"{case.name}: {label}")
        for case in CASES
        for label in (LIMIT, *case.peers)
    ],
)
def test_others(benchmark, case, label):
    try:
        step = OTHERS[label](case)
    except PeerUnavailable as error:
        pytest.skip(str(error))
    labels = {"role": "limit" if label == LIMIT else "peer", "label": label}
    _measure(benchmark, _replays(step, case), table=case.table, case=case.name, **labels)


def test_eager_step(benchmark):
    """At one row the device keeps up, so the time is the host's."""
    case = CASES[0]
    sampler = _checked_sampler(case)
    steps = [functools.partial(sampler.step, *batch) for batch in _batches(case)]
    labels = {"role": "ours", "label": OURS, "target": within_microseconds(60)}
    _measure(benchmark, steps, table=case.table, case=f"eager: {case.name}", **labels)
    sampler.check()
