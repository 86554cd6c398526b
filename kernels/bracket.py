"""Guesses two keys that enclose a wide row's edge, from a random sample of its tokens.

A poor bracket costs time and never changes the edge.

Each sampled token stands for `spacing` tokens. The sample's estimate of the count or mass on one
side of a key x is a sum of independent terms between 0 and a unit: `spacing` for a count, and
`spacing` times the weight of x for the mass below x. Its variance is at most unit * sum, and at
most unit^2 / 4 for each term. By Bernstein's inequality it errs by z deviations plus z^2 / 3 units
with a chance under exp(-z^2 / 2), whatever the logits are. The bracket leaves that margin.
"""

import triton
import triton.language as tl

from atom_fast.kernels.draw import word_masses
from atom_fast.kernels.outcome import read_dice
from atom_fast.kernels.ranking import (
    LOWEST,
    NO_KEY,
    UNIT,
    Softmax,
    fixed,
    key_score,
    make_key,
    weight,
)
from atom_fast.kernels.shortlist import put, rank
from atom_fast.kernels.workspace import INF, WORD, RowScratch, token_scores

# The whole mass is summed by words and the edge by tokens, which rounds differently.
_ROUNDING = tl.constexpr(2.0**-23)
_ROUNDS_BETWEEN_PIVOTS = tl.constexpr(3)


@triton.jit
def whole_mass(row: RowScratch, softmax: Softmax, BLOCK: tl.constexpr) -> tl.tensor:
    """The row's mass as a fixed-point scalar, from [BLOCK] summaries at a time."""
    total = tl.full((), 0, tl.int64)
    for start in range(0, row.words, BLOCK):
        total += tl.sum(fixed(word_masses(row, start + tl.arange(0, BLOCK), softmax)))
    return total


@triton.jit
def above_all(softmax: Softmax) -> tl.tensor:
    """The lowest scalar key that no token can reach."""
    return make_key(softmax.top, tl.full((), 0, tl.int32)) + 1


@triton.jit
def bracket(
    row: RowScratch,
    by_mass: tl.tensor,
    target: tl.tensor,
    whole: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A floor and a ceiling for the key at which the count or mass, best first, reaches `target`.

    Arguments and results are scalars. Both bounds are bisected at once, as [2]: first among ranked
    pivots from the sample, then between the two nearest.
    """
    spacing = WORD
    while spacing * TILES.words < row.vocab_size:
        spacing *= 2
    size = tl.cdiv(row.vocab_size, spacing)

    sample = (row.lists + 2 * TILES.short_list).to(tl.pointer_type(tl.float32))
    allowed = 0
    for start in tl.range(0, size, TILES.runners, disable_licm=True):
        numbers = start + tl.arange(0, TILES.runners)
        scores = _sample(row, numbers, spacing)
        tl.store(sample + numbers, scores, mask=numbers < size)
        allowed += spacing * tl.sum((scores > -INF).to(tl.int32))
    tl.debug_barrier()  # The sample is stored before other threads load it.
    places, pivot_count = tl.arange(0, TILES.short_list), tl.minimum(size, TILES.short_list)
    spread, live = (
        places * size // pivot_count + places % (size // pivot_count),
        places < pivot_count,
    )
    chosen = make_key(tl.load(sample + spread, mask=live, other=-INF), spread * spacing)
    put(row.lists, places, chosen, live, softmax)
    tl.debug_barrier()  # The pivots are stored before other threads load them.
    pivots, ranks, _ = rank(row.lists, pivot_count, 1, TILES)
    ranks = tl.where(live, ranks, 0)

    tail = tl.maximum(whole - target, 0).to(tl.float32) / UNIT
    below_edge = tl.where(by_mass, tail, (allowed - target).to(tl.float32))
    estimated = tl.where(by_mass, tail, target.to(tl.float32))
    rounding = tl.where(by_mass, whole.to(tl.float32) * (_ROUNDING / UNIT), 0.0)

    is_floor = tl.arange(0, 2) == 0
    low, low_rank = tl.full((2,), LOWEST, tl.int64), tl.zeros((2,), tl.int32) + pivot_count + 1
    high, high_rank = tl.zeros_like(low) + above_all(softmax), tl.zeros((2,), tl.int32)
    intervals = (pivot_count + 1) << _ROUNDS_BETWEEN_PIVOTS
    while intervals > 1:
        middle = (low_rank + high_rank) // 2
        pivot = tl.max(tl.where(ranks[None, :] == middle[:, None], pivots[None, :], NO_KEY), 1)
        probe = tl.maximum(tl.where(middle > high_rank, pivot, (low >> 1) + (high >> 1)), low)
        below = _estimate_below(sample, size, spacing, probe, by_mass, softmax, TILES.runners)
        unit = spacing * tl.where(by_mass, weight(key_score(probe), softmax.top, softmax.scale), 1)
        deviation = tl.sqrt(unit * tl.minimum(estimated, unit * size / 4))
        margin = TILES.deviations * (deviation + TILES.deviations / 3 * unit) + rounding
        is_under = below + tl.where(is_floor, margin, -margin) <= below_edge
        low, high = tl.where(is_under, probe, low), tl.where(is_under, high, probe)
        low_rank = tl.where(is_under & (middle > high_rank), middle, low_rank)
        high_rank = tl.where(is_under, high_rank, middle)
        intervals = (intervals + 1) // 2
    return tl.min(low), tl.max(high)


@triton.jit
def _estimate_below(
    sample: tl.tensor,
    size: tl.tensor,
    spacing: tl.tensor,
    probes: tl.tensor,
    by_mass: tl.tensor,
    softmax: Softmax,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The count or mass below each of [n] keys, as float32 [n], from [BLOCK] scores at a time."""
    below = tl.full((probes.shape[0], BLOCK), 0.0, tl.float32)
    for start in range(0, size, BLOCK):
        numbers = start + tl.arange(0, BLOCK)[None, :]
        scores = tl.load(sample + numbers, mask=numbers < size, other=-INF)
        weights = weight(scores, softmax.top, softmax.scale)
        measures = tl.where(by_mass, weights, (scores > -INF).to(tl.float32))
        below += tl.where(make_key(scores, numbers * spacing) < probes[:, None], measures, 0.0)
    return spacing * tl.sum(below, 1)


@triton.jit
def _sample(row: RowScratch, numbers: tl.tensor, spacing: tl.tensor) -> tl.tensor:
    """[n] numbers of stretches of `spacing` tokens -> the score of a token in each.

    The choice changes with the row's key and step, so that no row is unlucky for good.
    """
    dice = read_dice(row)
    salt = (dice.seed + dice.step * 0x3C6EF372 + dice.stream * 0x2545F491).to(tl.uint32)
    mixed = (numbers.to(tl.uint32) + salt) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    tokens = numbers * spacing + ((mixed >> 12 ^ mixed >> 22).to(tl.int32) & (spacing - 1))
    return token_scores(row, tokens)
