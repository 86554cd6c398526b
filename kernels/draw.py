"""The two races of atom_fast.reference.sampler.draw, among the tokens from the edge up."""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.noise import Dice, waits
from atom_fast.kernels.ranking import (
    LOWEST,
    Softmax,
    fixed,
    key_score,
    key_token,
    make_key,
    token_keys,
    weight,
    word_sums,
)
from atom_fast.kernels.workspace import (
    INF,
    WORD,
    RowScratch,
    best_scores,
    dealt_words,
    list_words,
    listed_words,
    word_scores,
)

# A word's whole mass and its kept mass are rounded differently, by far less than this.
_SAFETY = tl.constexpr(1 + 2.0**-10)


class Leader(NamedTuple):
    key: tl.tensor  # of a word's speed and number, a scalar
    scores: tl.tensor  # float32 [32], the word's kept scores


@triton.jit
def kept_scores(words: tl.tensor, scores: tl.tensor, edge: tl.tensor) -> tl.tensor:
    """[n] words and their [n, 32] scores -> the scores, with -inf below the scalar `edge`."""
    return tl.where(token_keys(words, scores) >= edge, scores, -INF)


@triton.jit
def list_words_from(row: RowScratch, floor: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Lists the words that may hold a key from `floor` up, and counts them."""
    listed = 0
    for start in tl.range(0, row.words, TILES.words, disable_licm=True):
        words = dealt_words(row, start, TILES)
        chosen = make_key(best_scores(row, words), words * WORD) >= floor
        listed = list_words(row, listed, start, chosen)
    tl.debug_barrier()  # The words are stored before other threads load them.
    return listed


@triton.jit
def word_masses(row: RowScratch, words: tl.tensor, softmax: Softmax) -> tl.tensor:
    """Words of any shape -> the float32 mass of all their tokens, kept or not."""
    best = weight(best_scores(row, words), softmax.top, softmax.scale)
    return best * tl.load(row.mass + words, mask=words < row.word_room, other=0.0)


@triton.jit
def race_tile(
    words: tl.tensor, scores: tl.tensor, edge: tl.tensor, softmax: Softmax, dice: Dice
) -> Leader:
    """The fastest of [n] words with [n, 32] scores."""
    kept = kept_scores(words, scores, edge)
    masses = word_sums(weight(kept, softmax.top, softmax.scale))
    keys = make_key(masses / waits(2 * words, dice), words)
    fastest = tl.max(keys)
    return Leader(fastest, tl.max(tl.where(keys[:, None] == fastest, kept, -INF), 0))


@triton.jit
def race_word(
    row: RowScratch, word: tl.tensor, edge: tl.tensor, softmax: Softmax, dice: Dice
) -> Leader:
    """The scalar `word` alone."""
    words = word + tl.zeros((1,), tl.int32)
    leader: Leader = race_tile(words, word_scores(row, words, words >= 0), edge, softmax, dice)
    return leader


@triton.jit
def race_listed_words(
    row: RowScratch,
    count: tl.tensor,
    leader: Leader,
    edge: tl.tensor,
    softmax: Softmax,
    dice: Dice,
    BLOCK: tl.constexpr,
) -> Leader:
    """The fastest of `leader` and the first `count` listed words, read as [BLOCK, 32]."""
    key, leading = leader
    for start in tl.range(0, count, BLOCK, disable_licm=True):
        words, scores = listed_words(row, count, start, BLOCK)
        rival = race_tile(words, scores, edge, softmax, afresh(dice, key))
        leading = tl.where(rival.key > key, rival.scores, leading)
        key = tl.maximum(key, rival.key)
    return Leader(key, leading)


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
        masses = word_masses(row, words, softmax)
        leaders = tl.maximum(leaders, make_key(masses / waits(2 * words, dice), words))
        totals += fixed(masses)
    return key_token(tl.max(leaders)), tl.sum(totals)


@triton.jit
def speed_limits(
    row: RowScratch, words: tl.tensor, scanned_scale: tl.tensor, softmax: Softmax, dice: Dice
) -> tl.tensor:
    """[n] words -> [n] speeds that they do not pass, wherever the edge lies.

    `row.mass` was taken at `scanned_scale`, and is no limit at a higher temperature.
    """
    masses = tl.load(row.mass + words, mask=words < row.word_room, other=0.0)
    masses = tl.where(softmax.scale >= scanned_scale, masses, WORD)
    best = weight(best_scores(row, words), softmax.top, softmax.scale)
    return best * masses / waits(2 * words, dice) * _SAFETY


@triton.jit
def race_limited_words(
    row: RowScratch, edge: tl.tensor, softmax: Softmax, dice: Dice, TILES: tl.constexpr
) -> Leader:
    """Weighs the word with the highest speed limit, and then only those that could beat it.

    `row.mass` holds the limits. A word that is in the race keeps its best token, so at least 1/32
    of its mass, and on any row fewer than 32 others are weighed on average.
    """
    highest = tl.full((), LOWEST, tl.int64)
    for start in tl.range(0, row.words, TILES.words, disable_licm=True):
        words = dealt_words(row, start, TILES)
        highest = tl.maximum(highest, tl.max(make_key(_limits_in_race(row, words, edge), words)))
    favourite = key_token(highest)
    leader = race_word(row, favourite, edge, softmax, dice)

    count = 0
    for start in tl.range(0, row.words, TILES.words, disable_licm=True):
        words = dealt_words(row, start, TILES)
        could_win = _limits_in_race(row, words, edge) >= key_score(leader.key)
        count = list_words(row, count, start, could_win & (words != favourite))
    tl.debug_barrier()  # The words are stored before other threads load them.
    winner: Leader = race_listed_words(row, count, leader, edge, softmax, dice, TILES.visit // 4)
    return winner


@triton.jit
def _limits_in_race(row: RowScratch, words: tl.tensor, edge: tl.tensor) -> tl.tensor:
    """Words of any shape -> their speed limits, and 0 for those that keep no token."""
    limits = tl.load(row.mass + words, mask=words < row.word_room, other=0.0)
    return tl.where(make_key(best_scores(row, words), words * WORD) >= edge, limits, 0.0)


@triton.jit
def race_tokens(leader: Leader, softmax: Softmax, dice: Dice) -> tuple[tl.tensor, tl.tensor]:
    """The winner among the leading word's tokens, and its score, both scalars."""
    tokens = key_token(leader.key) * WORD + tl.arange(0, WORD)
    weights = weight(leader.scores, softmax.top, softmax.scale)
    speeds = weights / waits(2 * tokens + 1, afresh(dice, leader.key))
    token = key_token(tl.max(make_key(speeds, tokens)))
    return token, tl.max(tl.where(tokens == token, leader.scores, -INF))


@triton.jit
def afresh(dice: Dice, leading_key: tl.tensor) -> Dice:
    """The same dice, as no speed is negative. The compiler cannot tell, and so does not hold
    Philox's twenty round keys in registers from one race to the next.
    """
    return Dice(dice.seed + (leading_key >> 63), dice.stream, dice.step)
