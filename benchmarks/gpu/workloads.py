"""The sampler's inputs for checks and timings."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from atom_fast import Sampler, SamplingParams
from benchmarks.gpu.device import DEVICE, Call, sized
from benchmarks.logits import has_real_logits, make_logits

Batch = tuple[torch.Tensor, torch.Tensor | None]
Step = Callable[[torch.Tensor, torch.Tensor | None], object]

HISTORY = 512
HISTORY_ROOM = 1 << 16
TYPICAL = "real" if sized(has_real_logits(), False) else "zipf"
EVERYTHING = "bitmask, penalties, top-k 50, top-p 0.9"
TOP_P, EACH_ITS_OWN = "top-p 0.9", "a recipe per row"

_seeded = functools.partial(SamplingParams, seed=0)
RECIPES = {
    EVERYTHING: _seeded(
        repetition_penalty=1.1,
        frequency_penalty=0.2,
        presence_penalty=0.1,
        penalty_window=HISTORY,
        top_k=50,
        top_p=0.9,
    ),
    TOP_P: _seeded(top_p=0.9),
    "no filter": _seeded(),
    "greedy": _seeded(temperature=0),
    **{f"top-k {k}": _seeded(top_k=k) for k in (2, 65, 192, 193, 40_000)},
    "top-k 1000, top-p 0.95": _seeded(top_k=1000, top_p=0.95),
    "top-p 0.999, hot": _seeded(top_p=0.999, temperature=5),
    "top-p 0.1": _seeded(top_p=0.1),
    "min-p 0.05": _seeded(min_p=0.05),
    "top-k 100, min-p 0.05": _seeded(top_k=100, min_p=0.05),
    "DRY, top-k 50": _seeded(dry_multiplier=0.8, dry_allowed_length=1, dry_breakers=[7], top_k=50),
    "top-n-sigma 1.5": _seeded(top_n_sigma=1.5),
    "min-p 0.02, XTC": _seeded(min_p=0.02, xtc_probability=0.5, dialect="llama.cpp"),
    "XTC alone": _seeded(xtc_probability=1, xtc_threshold=0.01),
    "thinking budget, top-k 50": _seeded(thinking_budget=2, thinking_end=[3, 4], top_k=50),
    "bitmask, penalties, bans, top-p 0.8, min-p 0.001": _seeded(
        frequency_penalty=0.5, logit_bias={5: 3.0}, no_repeat_ngram=2, top_p=0.8, min_p=0.001
    ),
}

# Made from standard normal rows, to be hard for a selection.
_AWKWARD: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "all equal": torch.zeros_like,
    "ties at every edge": torch.round,
    "one radix bin": lambda rows: 8 + rows * 1e-4,
    "ascending": lambda rows: rows.sort().values * 3,
    "mostly -inf": lambda rows: rows.where(torch.arange(rows.shape[1]) % 11 == 0, -math.inf),
}
MIXED, KINDS = "mixed", ("flat", TYPICAL, "peaked", *_AWKWARD)


@dataclass(frozen=True)
class Workload:
    """A rehearsal keeps the name, and shrinks the `shape`."""

    recipe: str
    rows: int
    kind: str = TYPICAL
    vocab_size: int = 131_072
    dtype: torch.dtype = torch.bfloat16
    table: str = field(default="", compare=False)
    microseconds: float | None = field(default=None, compare=False)  # The target on an H100.

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.recipe}; {self.rows} x {self.vocab_size:,} {self.kind} {dtype}"

    @property
    def shape(self) -> tuple[int, int]:
        return sized((self.rows, self.vocab_size), (min(self.rows, 2), min(self.vocab_size, 640)))

    @property
    def params(self) -> list[SamplingParams]:
        """Of each row."""
        names = list(RECIPES) if self.recipe == EACH_ITS_OWN else [self.recipe]
        return [RECIPES[names[row % len(names)]] for row in range(self.shape[0])]

    @property
    def history(self) -> list[int]:
        return _source(self.kind, self.shape[1])[2]

    def sampler(self, backend: str = "triton", max_history: int | None = HISTORY_ROOM) -> Sampler:
        rows, vocab_size = self.shape
        params = self.params if self.recipe == EACH_ITS_OWN else self.params[0]
        options = {"device": DEVICE, "backend": backend, "max_history": max_history}
        sampler = Sampler(params, vocab_size, rows=rows, **options)
        for row in range(rows):
            sampler.reset(row, history=self.history)
        return sampler

    def batches(self, most: int = 32) -> list[Batch]:
        """Up to 1 GB in all. Rows may repeat, but each batch has memory of its own."""
        rows, vocab_size = self.shape
        logits, bitmask, _ = _source(self.kind, vocab_size)
        fitting = 2**30 // (rows * vocab_size * self.dtype.itemsize)
        count = sized(min(most, fitting), 1)
        masked = self.recipe.startswith("bitmask")
        # The shift gives a row other logits at each step, also if a batch holds the whole source.
        picks = (torch.arange(rows, device=DEVICE) + step * (rows | 1) for step in range(count))
        return [
            (logits[pick].to(self.dtype), bitmask[pick] if masked else None)
            for pick in (pick % len(logits) for pick in picks)
        ]

    def calls(self, step: Step) -> list[Call]:
        return [functools.partial(step, *batch) for batch in self.batches()]


@functools.cache
def _source(kind: str, vocab_size: int) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Distinct rows of logits, their bitmasks, and a history of tokens that they make likely."""
    rows = sized(min(256, 2**25 // vocab_size), len(KINDS))
    if kind == MIXED:
        by_kind = [_logits(each, min(4, rows // len(KINDS)), vocab_size) for each in KINDS]
        logits = torch.stack(by_kind, 1).flatten(0, 1)
    else:
        logits = _logits(kind, rows, vocab_size)
    generator = torch.Generator().manual_seed(0)
    shape = (len(logits), math.ceil(vocab_size / 32))
    bitmask = torch.randint(-(2**31), 2**31, shape, generator=generator).int()
    each = math.ceil(HISTORY / len(logits))
    likely = torch.multinomial(logits.softmax(1), each, replacement=True, generator=generator)
    return logits.to(DEVICE), bitmask.to(DEVICE), likely.flatten()[: sized(HISTORY, 8)].tolist()


def _logits(kind: str, rows: int, vocab_size: int) -> torch.Tensor:
    if kind in _AWKWARD:
        return _AWKWARD[kind](make_logits("flat", rows, vocab_size))
    return make_logits(kind, rows, vocab_size)


def _pair(
    table: str, recipe: str, kind: str = TYPICAL, targets: tuple[float | None, ...] = (None, None)
) -> list[Workload]:
    sizes = zip((1, 256), targets, strict=True)
    return [Workload(recipe, rows, kind, table=table, microseconds=most) for rows, most in sizes]


BY_FILTER, BY_LOGITS, BY_SIZE = "GPU by filter", "GPU by logits", "GPU by size"
MAIN = [
    *_pair(BY_FILTER, EVERYTHING, targets=(18, 65)),
    *_pair(BY_FILTER, TOP_P, targets=(35, 180)),
    *_pair(BY_LOGITS, TOP_P, "flat", targets=(50, 250)),
    Workload(EVERYTHING, 1, vocab_size=266, table=BY_SIZE, microseconds=12),
]
TIMED = [
    *MAIN,
    *_pair(BY_LOGITS, TOP_P, "peaked"),
    *_pair(BY_LOGITS, TOP_P, "all equal"),
    *(each for kind in ("peaked", "flat") for each in _pair(BY_LOGITS, EVERYTHING, kind)),
    *(
        each
        for recipe in ("top-k 1000, top-p 0.95", "min-p 0.05", "no filter", "greedy")
        for each in _pair(BY_LOGITS, recipe)
    ),
    Workload(EVERYTHING, 32, table=BY_SIZE),
    *(Workload(EVERYTHING, rows, vocab_size=266, table=BY_SIZE) for rows in (32, 256)),
    *(
        Workload(EVERYTHING, rows, vocab_size=vocab_size, dtype=dtype, table=BY_SIZE)
        for vocab_size, dtype in [
            (50_257, torch.bfloat16),
            (131_072, torch.float32),
            (262_144, torch.bfloat16),
        ]
        for rows in (1, 32, 256)
    ),
]
