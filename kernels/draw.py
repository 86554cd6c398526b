"""The two races of atom_fast.reference.sampler.draw, among the tokens from the edge up."""

import triton
import triton.language as tl

from atom_fast.kernels.edge import best_scores, word_masses
from atom_fast.kernels.noise import Dice, waits
from atom_fast.kernels.ranking import LOWEST, fixed, key_token, make_key, weight, word_sums
from atom_fast.kernels.selection import Softmax
from atom_fast.kernels.workspace import INF, WORD, RowScratch, word_scores


@triton.jit
def kept_scores(row: RowScratch, words: tl.tensor, live: tl.tensor, edge: tl.tensor) -> tl.tensor:
    """[n] words -> their float32 [n, 32] scores, with -inf below the scalar `edge`."""
    scores = word_scores(row, words, live)
    keys = make_key(scores, words[:, None] * WORD + tl.arange(0, WORD)[None, :])
    return tl.where(keys >= edge, scores, -INF)


@triton.jit
def race_all_words(
    row: RowScratch, softmax: Softmax, dice: Dice, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The winning word and the total mass, both scalars, of a row with no filter.

    It reads only the summaries, [BLOCK] words at a time.
    """
    leaders, totals = tl.full((BLOCK,), LOWEST, tl.int64), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, row.words, BLOCK):
        words = start + tl.arange(0, BLOCK)
        _, masses = word_masses(row, words, softmax)
        leaders = tl.maximum(leaders, make_key(masses / waits(2 * words, dice), words))
        totals += fixed(masses)
    return key_token(tl.max(leaders)), tl.sum(totals)


@triton.jit
def race_listed_words(
    row: RowScratch,
    listed: tl.tensor,
    count: tl.tensor,
    edge: tl.tensor,
    softmax: Softmax,
    dice: Dice,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `race_all_words`, among the int32 [count] words at `listed`, read as [BLOCK, 32]."""
    leaders, totals = tl.full((BLOCK,), LOWEST, tl.int64), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        words = tl.load(listed + places, mask=places < count, other=0)
        scores = kept_scores(row, words, places < count, edge)
        masses = word_sums(weight(scores, softmax.top, softmax.scale))
        leaders = tl.maximum(leaders, make_key(masses / waits(2 * words, dice), words))
        totals += fixed(masses)
    return key_token(tl.max(leaders)), tl.sum(totals)


@triton.jit
def race_tokens(
    row: RowScratch, word: tl.tensor, edge: tl.tensor, softmax: Softmax, dice: Dice
) -> tuple[tl.tensor, tl.tensor]:
    """The winner among a word's [1, 32] tokens, and its score, both scalars."""
    words = word + tl.zeros((1,), tl.int32)
    scores = kept_scores(row, words, words >= 0, edge)
    tokens = word * WORD + tl.arange(0, WORD)[None, :]
    speeds = weight(scores, softmax.top, softmax.scale) / waits(2 * tokens + 1, dice)
    token = key_token(tl.max(make_key(speeds, tokens)))
    return token, tl.max(tl.where(tokens == token, scores, -INF))


@triton.jit
def best_token(row: RowScratch, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The lowest id whose score is `top`, as a scalar. Reads [BLOCK] summaries at a time."""
    word = row.words
    for start in range(0, row.words, BLOCK):
        block = start + tl.arange(0, BLOCK)
        word = tl.minimum(word, tl.min(tl.where(best_scores(row, block) == top, block, word)))
    words = word + tl.zeros((1,), tl.int32)
    tokens = word * WORD + tl.arange(0, WORD)[None, :]
    return key_token(tl.max(make_key(word_scores(row, words, words >= 0), tokens)))
