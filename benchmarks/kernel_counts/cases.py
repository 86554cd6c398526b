"""The rows and parameters that are counted."""

from typing import NamedTuple

import torch

from atom_fast import Sampler, SamplingParams
from benchmarks.logits import ModelUnavailable, make_logits

VOCAB_SIZE = 131_072
HISTORY, HISTORY_ROOM = 512, 1 << 16

# The GPU benchmark's "bitmask, penalties, top-k 50, top-p 0.9".
TOP_K_PATH = {
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.1,
    "penalty_window": HISTORY,
    "top_k": 50,
    "top_p": 0.9,
}
TOP_P = {"top_p": 0.9}
FILTERS = {"top-p 0.9": TOP_P, "top-k 50, top-p 0.9": {"top_k": 50, **TOP_P}}

# Each makes its row from a standard normal one.
HARD_ROWS = {
    "flat": lambda normal: normal.bfloat16(),
    "all equal": lambda normal: torch.zeros_like(normal).bfloat16(),
    "one radix bin (float32)": lambda normal: 1 + (normal.view(torch.int32) & 255) * 2.0**-23,
    "ties at the edge": lambda normal: normal.round().bfloat16(),
    "sorted": lambda normal: normal.sort().values.bfloat16(),
}


class TopKInputs(NamedTuple):
    kind: str
    steps: list[tuple[torch.Tensor, torch.Tensor]]  # One row of logits, and its bitmask.
    history: list[int]

    def sampler(self, seed: int = 0) -> Sampler:
        sampler = new_sampler(TOP_K_PATH, seed=seed, max_history=HISTORY_ROOM)
        sampler.reset(0, history=self.history)
        return sampler


def top_k_inputs(steps: int) -> TopKInputs:
    """As in the GPU benchmark: half the tokens are masked, and the logits give the history."""
    try:
        kind, logits = "real", make_logits("real", HISTORY, VOCAB_SIZE)
    except ModelUnavailable:
        kind, logits = "zipf", make_logits("zipf", HISTORY, VOCAB_SIZE)
    generator = torch.Generator().manual_seed(0)
    history = [int(torch.multinomial(row.softmax(0), 1, generator=generator)) for row in logits]
    bitmasks = torch.randint(-(2**31), 2**31, (steps, 1, VOCAB_SIZE // 32), generator=generator)
    pairs = zip(logits.split(1), bitmasks, strict=False)
    return TopKInputs(kind, [(row.bfloat16(), bits.int()) for row, bits in pairs], history)


def new_sampler(params: dict[str, float], seed: int = 0, **options: int | None) -> Sampler:
    seeded = SamplingParams(seed=seed, **params)
    return Sampler(seeded, VOCAB_SIZE, backend="triton", strict=False, **options)
