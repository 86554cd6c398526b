"""XTC. Its rows count as wide, and `finish_wide` draws them here once it has found their edge.

The *pivot* is the last in rank of the kept tokens that reach the threshold, so the top choices are
the keys above it. `final_scores` gives the base-2 logarithm of each token's final probability, and
all that follows is a draw with no filter. One program reads every kept word, three times.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.draw import Leader, afresh, list_words_from, race_tile, race_tokens
from atom_fast.kernels.noise import Dice
from atom_fast.kernels.ranking import (
    LN_2,
    LOWEST,
    UNIT,
    Softmax,
    fixed,
    key_score,
    min_p_floor,
    token_keys,
    weight,
)
from atom_fast.kernels.workspace import (
    INF,
    WORD,
    RowScratch,
    double_field,
    field,
    listed_words,
    long_field,
)


class Mixture(NamedTuple):
    """Scalars. The top choices are weighed against the best, and the others against the pivot."""

    edge: tl.tensor
    pivot: tl.tensor
    softmax: Softmax
    top_lift: tl.tensor
    rest_lift: tl.tensor


@triton.jit
def has_xtc(row: RowScratch) -> tl.tensor:
    return long_field(row.plan, "xtc_probability") > 0


@triton.jit
def read_mixture(row: RowScratch) -> Mixture:
    plan = row.plan
    return Mixture(
        long_field(plan, "edge"),
        long_field(plan, "pivot"),
        Softmax(key_score(long_field(plan, "top")), double_field(plan, "scale").to(tl.float32)),
        double_field(plan, "top_lift").to(tl.float32),
        double_field(plan, "rest_lift").to(tl.float32),
    )


@triton.jit
def final_scores(words: tl.tensor, scores: tl.tensor, mixture: Mixture) -> tl.tensor:
    """[n] words and their [n, 32] scores -> [n, 32] logarithms, -inf for what is not kept."""
    keys = token_keys(words, scores)
    is_top = keys > mixture.pivot
    origins = tl.where(is_top, mixture.softmax.top, key_score(mixture.pivot))
    lifts = tl.where(is_top, mixture.top_lift, mixture.rest_lift)
    return tl.where(keys >= mixture.edge, (scores - origins) * mixture.softmax.scale + lifts, -INF)


@triton.jit
def draw_mixture(
    row: RowScratch,
    edge: tl.tensor,
    total: tl.tensor,
    judge: Softmax,
    dice: Dice,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The token and its log-probability. `total` is the kept mass, as `judge` weighs it."""
    BLOCK: tl.constexpr = TILES.visit // 4
    listed = list_words_from(row, edge, TILES)
    pivot = _find_pivot(row, listed, edge, total, judge, BLOCK)
    mixture = _mix(row, listed, edge, pivot, judge.top, BLOCK)
    tl.store(row.plan + field("edge"), edge)
    tl.store(row.plan + field("pivot"), pivot)
    tl.store(
        row.plan + field("top_lift"), mixture.top_lift.to(tl.float64).to(tl.int64, bitcast=True)
    )
    tl.store(
        row.plan + field("rest_lift"), mixture.rest_lift.to(tl.float64).to(tl.int64, bitcast=True)
    )

    as_given = Softmax(tl.full((), 0, tl.float32), tl.full((), 1, tl.float32))
    key, leading = tl.full((), 0, tl.int64), tl.full((WORD,), -INF, tl.float32)
    for start in tl.range(0, listed, BLOCK, disable_licm=True):
        words, scores = listed_words(row, listed, start, BLOCK)
        finals = final_scores(words, scores, mixture)
        rival = race_tile(words, finals, LOWEST, as_given, afresh(dice, key))
        leading = tl.where(rival.key > key, rival.scores, leading)
        key = tl.maximum(key, rival.key)
    token, score = race_tokens(Leader(key, leading), as_given, dice)
    return token, score * LN_2


@triton.jit
def _find_pivot(
    row: RowScratch,
    listed: tl.tensor,
    edge: tl.tensor,
    total: tl.tensor,
    judge: Softmax,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A scalar key. It is above every token's if not even the best reaches the threshold."""
    least = (double_field(row.plan, "xtc_threshold") * total.to(tl.float64) / UNIT).to(tl.float32)
    gap = tl.log2(least).to(tl.float64) / judge.scale.to(tl.float64)
    floor = tl.maximum(min_p_floor(judge.top, tl.minimum(gap, 0)), edge)
    pivot = min_p_floor(judge.top, 0.0) | 0xFFFFFFFF
    for start in tl.range(0, tl.where(least > 1, 0, listed), BLOCK, disable_licm=True):
        words, scores = listed_words(row, listed, start, BLOCK)
        keys = token_keys(words, scores)
        pivot = tl.min(tl.where((keys >= floor) & (keys < pivot), keys, pivot))
    return pivot


@triton.jit
def _mix(
    row: RowScratch,
    listed: tl.tensor,
    edge: tl.tensor,
    pivot: tl.tensor,
    best: tl.tensor,
    BLOCK: tl.constexpr,
) -> Mixture:
    scale = double_field(row.plan, "scale").to(tl.float32)
    tops, rests = tl.zeros((BLOCK, WORD), tl.int64), tl.zeros((BLOCK, WORD), tl.int64)
    for start in tl.range(0, listed, BLOCK, disable_licm=True):
        words, scores = listed_words(row, listed, start, BLOCK)
        keys = token_keys(words, scores)
        masses = fixed(weight(scores, tl.where(keys > pivot, best, key_score(pivot)), scale))
        tops += tl.where(keys > pivot, masses, 0)
        rests += tl.where((keys >= edge) & (keys <= pivot), masses, 0)
    top, rest = tl.sum(tops).to(tl.float32) / UNIT, tl.sum(rests).to(tl.float32) / UNIT
    chance = double_field(row.plan, "xtc_probability").to(tl.float32)
    step = weight(key_score(pivot), best, scale)
    each = (1 - chance) / (top + step * rest)
    return Mixture(
        edge, pivot, Softmax(best, scale), tl.log2(each), tl.log2(each * step + chance / rest)
    )
