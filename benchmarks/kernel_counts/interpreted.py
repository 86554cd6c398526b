"""The counts that come from running steps in Triton's interpreter."""

import collections
from statistics import mean

import torch

from atom_fast import Sampler
from benchmarks.kernel_counts import cases
from benchmarks.kernel_counts.trace import Trace, traced
from benchmarks.logits import make_logits

_COUNTS = {"dependent_loads": "dependent loads", "barriers": "barriers", "reductions": "reductions"}


def reads(draws: int) -> dict[str, str]:
    """Each draw has its own row and seed. Share and reads are the worst, and words the mean."""
    table = {}
    normal = make_logits("flat", draws, cases.VOCAB_SIZE).split(1)
    for filters, params in cases.FILTERS.items():
        for name, make_row in cases.HARD_ROWS.items():
            shares, loads, words = [], [], []
            for seed, row in enumerate(normal):
                trace = _step(cases.new_sampler(params, seed), make_row(row))
                shares.append(max(len(program.tokens) for program in trace.programs))
                loads.append(sum(program.logits_loaded for program in trace.programs))
                words.append(len(trace.raced_words))
            table[f"{filters}; {name}"] = (
                f"{max(shares) / cases.VOCAB_SIZE:.1%} in one program, "
                f"{max(loads) / cases.VOCAB_SIZE:.2f} reads, {mean(words):,.1f} words raced"
            )
    return table


def chains(inputs: cases.TopKInputs) -> dict[str, str]:
    """A launch counts as much as its longest program. These are means over the draws."""
    sums = collections.defaultdict(collections.Counter)
    for seed, batch in enumerate(inputs.steps):
        for name, programs in _step(inputs.sampler(seed), *batch).launches:
            for count in _COUNTS:
                sums[f"`{name}`"][count] += max(getattr(program, count) for program in programs)
    sums["all launches"] = sum(sums.values(), collections.Counter())
    return {
        f"top-k path, {inputs.kind} logits: {name}": ", ".join(
            f"{counts[count] / len(inputs.steps):.1f} {label}" for count, label in _COUNTS.items()
        )
        for name, counts in sums.items()
    }


def _step(sampler: Sampler, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> Trace:
    with traced(logits) as trace:
        sampler.step(logits, bitmask)
    sampler.check()  # A row that failed would have done little.
    return trace
