"""Draws from a row with a short top-k, in one program.

The words are dealt into hands. At least k tokens reach the k-th best hand, so that is a floor
under the edge. Only words that reach it are read again, and their tokens above it are ranked.
A poor floor costs time and never changes the edge.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.draw import Leader, race_listed_words, race_tile
from atom_fast.kernels.noise import Dice
from atom_fast.kernels.outcome import Filters
from atom_fast.kernels.ranking import LOWEST, NO_KEY, Softmax, key_mass, make_key, share, token_keys
from atom_fast.kernels.shortlist import append, rank
from atom_fast.kernels.workspace import (
    INF,
    WORD,
    RowScratch,
    best_scores,
    dealt_words,
    list_words,
    listed_words,
)


class Hands(NamedTuple):
    keys: tl.tensor  # int64 [hands], each the highest of its words' keys
    first_bests: tl.tensor  # float32 [cards, hands], of the first deal. Most rows have no other.


@triton.jit
def deal(row: RowScratch, TILES: tl.constexpr) -> Hands:
    first_bests = best_scores(row, dealt_words(row, 0, TILES))
    keys = tl.max(_word_keys(dealt_words(row, 0, TILES), first_bests), 0)
    for start in tl.range(TILES.words, row.words, TILES.words, disable_licm=True):
        words = dealt_words(row, start, TILES)
        keys = tl.maximum(keys, tl.max(_word_keys(words, best_scores(row, words)), 0))
    return Hands(keys, first_bests)


@triton.jit
def _word_keys(words: tl.tensor, bests: tl.tensor) -> tl.tensor:
    """Keys that the words' best tokens reach, in any shape. Of tied words the first is highest."""
    return make_key(bests, words * WORD + (WORD - 1))


@triton.jit
def race_top_k(
    row: RowScratch,
    hands: Hands,
    filters: Filters,
    softmax: Softmax,
    dice: Dice,
    TILES: tl.constexpr,
) -> tuple[Leader, tl.tensor, tl.tensor]:
    """Returns the winning word, and the edge and the kept mass as scalars."""
    VISIT: tl.constexpr = TILES.visit
    floor = floor_of_hands(hands.keys, filters.top_k)
    listed = 0
    for start in tl.range(0, row.words, TILES.words, disable_licm=True):
        dealt, bests = dealt_words(row, start, TILES), hands.first_bests
        if start > 0:
            bests = best_scores(row, dealt)
        listed = list_words(row, listed, start, _word_keys(dealt, bests) >= floor)
    tl.debug_barrier()  # The words are stored before other threads load them.

    words, scores = tl.zeros((VISIT,), tl.int32), tl.full((VISIT, WORD), -INF, tl.float32)
    count = 0
    for start in tl.range(0, listed, VISIT, disable_licm=True):
        words, scores = listed_words(row, listed, start, VISIT)
        count = append(row.lists, count, token_keys(words, scores), floor, filters.softmax)
        tl.debug_barrier()  # The keys are stored before other threads load them.
        while count > TILES.short_list:
            floor, count = shorten(row.lists, count, filters.top_k, filters.softmax, TILES)

    keys, counts, masses = rank(row.lists, count, 1, TILES)
    reached = counts >= filters.top_k
    if filters.nucleus < 1:
        judged = (counts <= filters.top_k) & ((keys >= filters.cutoff) | ~filters.min_p_first)
        mass = tl.max(tl.where(judged, masses, 0))
        reached |= masses >= share(mass, filters.nucleus)
    edge = tl.maximum(tl.max(tl.where(reached, keys, NO_KEY)), filters.cutoff)
    total = tl.sum(tl.where(keys >= edge, key_mass(keys, softmax), 0))

    # The last tile of words is still in registers, and usually there is no other.
    leader = race_tile(words, scores, edge, softmax, dice)
    earlier = (listed - 1) // VISIT * VISIT
    return race_listed_words(row, earlier, leader, edge, softmax, dice, VISIT), edge, total


@triton.jit
def floor_of_hands(hands: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A scalar key that `top_k` hands reach, and few more.

    Only the best of each four hands is tried. If there are fewer fours than `top_k`, all of those
    may lie too high, so every other four offers its worst instead.
    """
    HANDS: tl.constexpr = hands.shape[0]
    fours = tl.reshape(hands, (4, HANDS // 4))
    takes_worst = (4 * top_k > HANDS) & (tl.arange(0, HANDS // 4) % 2 == 0)
    tried = tl.where(takes_worst, tl.min(fours, 0), tl.max(fours, 0))
    # In halves, or a thread would hold more hands than it has registers.
    even, odd = tl.split(tl.reshape(hands, (HANDS // 2, 2)))
    counts = tl.sum((even[:, None] >= tried[None, :]).to(tl.int32), 0)
    counts += tl.sum((odd[:, None] >= tried[None, :]).to(tl.int32), 0)
    return tl.maximum(tl.max(tl.where(counts >= top_k, tried, LOWEST)), LOWEST)


@triton.jit
def shorten(
    shortlist: tl.tensor, count: tl.tensor, top_k: tl.tensor, softmax: Softmax, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Raises the floor to the k-th best of an even sample. Returns it and the new length."""
    keys, counts, _ = rank(shortlist, TILES.short_list, count // TILES.short_list, TILES)
    floor = tl.max(tl.where(counts >= top_k, keys, LOWEST))
    block = tl.arange(0, TILES.short_list // WORD)[:, None] * WORD + tl.arange(0, WORD)[None, :]
    kept = 0
    for start in range(0, count, TILES.short_list):
        found = tl.load(shortlist + 2 * (start + block), mask=start + block < count, other=NO_KEY)
        tl.debug_barrier()  # A block is read whole before it is written over.
        kept = append(shortlist, kept, found, floor, softmax)
    tl.debug_barrier()  # The shorter list is stored before other threads load it.
    return floor, kept
