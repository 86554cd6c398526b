"""The tiled log-sum-exp behind `token_nats`, `token_logprobs` and a step's report.

`scale` is log2(e) / temperature. Against a best score b, a token's power is u = (score - b) * scale
and its weight is 2^u. A tile's summary is its b, its mass m = sum of 2^u, and its moment
s = sum of u * 2^u. With B the largest b of a row, and d = (b - B) * scale,

    total           = sum of m * 2^d
    mean gap        = ln 2 * (sum of (s + m * d) * 2^d) / total
    log-probability = ln 2 * the token's power - log(total)
    entropy         = log(total) - mean gap

A NaN, a +inf, or a row of nothing but -inf makes the total NaN with no test for it. Two scores can
be too far apart for float32. The lower then counts as -inf, unless both are HALVED first.
"""

import math

import triton
import triton.language as tl

from atom_fast.kernels.ranking import LN_2, word_sums
from atom_fast.kernels.workspace import INF

LOG2_E = tl.constexpr(math.log2(math.e))
SUMMARY = tl.constexpr(3)  # floats
# A weight is 0 from here down. Powers stop here in products, or 0 * -inf would make a NaN.
LEAST_POWER = tl.constexpr(-256.0)


@triton.jit
def half_powers(scores: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (scores * 0.5 - best * 0.5) * scale


@triton.jit
def _powers(
    scores: tl.tensor, best: tl.tensor, scale: tl.tensor, HALVED: tl.constexpr
) -> tl.tensor:
    return 2 * half_powers(scores, best, scale) if HALVED else (scores - best) * scale


@triton.jit
def _sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(word_sums(values) if len(values.shape) == 2 else values)


@triton.jit
def summarize_tile(
    summary: tl.tensor,
    scores: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    HALVED: tl.constexpr,
    MOMENT: tl.constexpr,
) -> None:
    """`scores` is float32 [n] or [words, 32], and `best` is the largest of them."""
    powers = _powers(scores, tl.where(best > -INF, best, 0.0), scale, HALVED)
    weights = tl.exp2(powers)
    tl.store(summary, best)
    tl.store(summary + 1, _sum(weights))
    if MOMENT:
        tl.store(summary + 2, _sum(weights * tl.maximum(powers, LEAST_POWER)))


@triton.jit
def combine_tiles(
    summaries: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    HALVED: tl.constexpr,
    MOMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's best score, total and mean gap, as scalars, from [BLOCK] summaries at a time."""
    lanes = tl.arange(0, BLOCK)
    bests = tl.full((BLOCK,), -INF, tl.float32)
    for first in range(0, tiles, BLOCK):
        summary, live = summaries + SUMMARY * (first + lanes), first + lanes < tiles
        bests = tl.maximum(bests, tl.load(summary, mask=live, other=-INF))
    best = tl.max(bests)

    masses, moments = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, tiles, BLOCK):
        summary, live = summaries + SUMMARY * (first + lanes), first + lanes < tiles
        shift = _powers(tl.load(summary, mask=live, other=-INF), best, scale, HALVED)
        mass = tl.load(summary + 1, mask=live, other=0.0)
        masses += mass * tl.exp2(shift)
        if MOMENT:
            moment = tl.load(summary + 2, mask=live, other=0.0)
            moments += (moment + mass * tl.maximum(shift, LEAST_POWER)) * tl.exp2(shift)
    total = tl.sum(masses)
    return best, total, tl.sum(moments) * LN_2 / total
