"""`Sampler.reset` with a fixed mask that it has not seen before, as when a request arrives."""

import math
import random
from collections.abc import Callable
from typing import Any

import pytest
import torch

from atom_fast import Sampler, SamplingParams
from benchmarks.harness import measure, within_microseconds

pytestmark = pytest.mark.benchmark(max_time=0.4, min_rounds=8)

VOCAB_SIZE, IDS = 131_072, 1000
REQUESTS = 128  # Twice as many as `pack` remembers, so that each is new when its turn comes.

MASKS: dict[str, Callable[[list[int]], Any]] = {
    "allowed_tokens": list,
    "mask_ranges": lambda ids: [(token, min(token + 99, VOCAB_SIZE - 1)) for token in ids],
    "logit_bias": lambda ids: dict.fromkeys(ids, -math.inf),
    "bad_words": lambda ids: [[token] for token in ids],
}


@pytest.mark.parametrize("with_checks", [False, True], ids=["reset", "SamplingParams and reset"])
@pytest.mark.parametrize("field", MASKS)
def test_reset(benchmark, field, with_checks):
    ids = [random.Random(seed).sample(range(VOCAB_SIZE), IDS) for seed in range(REQUESTS)]
    requests = [{field: MASKS[field](each), "seed": 0} for each in ids]
    made = [SamplingParams(**request) for request in requests]
    sampler, logits = Sampler(SamplingParams(), VOCAB_SIZE), torch.zeros(1, VOCAB_SIZE)
    sampler.reset(0, made[-1])
    oracle = Sampler(made[-1], VOCAB_SIZE, backend="reference")
    assert torch.equal(sampler.probabilities(logits) > 0, oracle.probabilities(logits) > 0)

    def reset(given: Any) -> None:
        sampler.reset(0, SamplingParams(**given) if with_checks else given)

    work = "SamplingParams and reset" if with_checks else "reset"
    measure(
        benchmark,
        reset,
        requests if with_checks else made,
        table="sampler reset",
        case=f"{work}; {IDS:,} {field} of {VOCAB_SIZE:,}",
        role="ours",
        label="atom_fast",
        work=1,
        unit="rows",
        target=None if with_checks else within_microseconds(500),
    )
