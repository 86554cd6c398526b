"""Finds a row's edge: the lowest key that top-k, top-p and min-p keep.

The words' summaries give a floor under the edge. Only words whose best score reaches the floor
are read again, and their tokens above it become the candidates among which the edge is selected.
A poor floor costs time and never changes the edge.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.lists import append, append_indices, by_words
from atom_fast.kernels.ranking import LOWEST, UNIT, fixed, key_score, make_key, score_floor, weight
from atom_fast.kernels.selection import Softmax, mass_from, select, select_top_k_and_nucleus, share
from atom_fast.kernels.workspace import INF, WORD, RowScratch, double_field, int_field, word_scores

# A guess at how many of a word's tokens lie just under the floor, in weights of the floor itself.
_NEAR_MISSES = tl.constexpr(8.0)
# Depths are halvings of weight below the best token's. Past this one, all tokens are candidates.
_DEEPEST = tl.constexpr(32.0)


class Lists(NamedTuple):
    words: tl.tensor  # points to int32 [word_room]
    keys: tl.tensor  # points to int64 [key_room]
    key_room: tl.tensor


@triton.jit
def find_edge(
    row: RowScratch, lists: Lists, softmax: Softmax, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns two scalars: the edge, and how many words `lists.words` holds.

    Those are all words with a kept token, or more. A row with no filter lists none.
    """
    top_k, nucleus = int_field(row.plan, "top_k"), double_field(row.plan, "nucleus")
    cutoff = _min_p_floor(softmax.top, double_field(row.plan, "min_gap"))
    edge = tl.full((), LOWEST, tl.int64)
    listed = 0
    if (top_k > 0) | (nucleus < 1):
        target = tl.full((), 0, tl.int64)
        depth = 0.0
        if top_k > 0:
            edge = _top_k_floor(row, lists, top_k, softmax, TILES)
        else:
            total = _total_mass(row, softmax, TILES.words)
            target = share(total, nucleus)
            depth = _nucleus_depth(
                row, softmax, (total - target).to(tl.float32) / UNIT, TILES.words
            )

        # One round is usual. Another follows if the floor was too high for the nucleus, or if
        # top-k had to shorten the candidates in place.
        wants_top_k, wants_nucleus = top_k > 0, nucleus < 1
        while wants_top_k | wants_nucleus:
            if top_k == 0:
                level = tl.where(depth > _DEEPEST, -INF, softmax.top - depth / softmax.scale)
                edge = score_floor(level)
                depth += tl.maximum(1.0, depth / 4)
            listed = list_words(row, lists.words, edge, TILES.words)
            count = _collect(row, lists, listed, edge, TILES.visit)
            intact = 2 * count <= lists.key_room
            spare = lists.keys + tl.where(intact, count, 0)
            if wants_top_k & wants_nucleus & (count <= TILES.short_list):
                edge = select_top_k_and_nucleus(lists.keys, count, top_k, nucleus, softmax, TILES)
                wants_nucleus = False
            elif wants_top_k:
                edge = select(lists.keys, count, spare, edge, top_k, softmax, False, TILES)
            if wants_nucleus & (intact | ~wants_top_k):
                mass = mass_from(lists.keys, count, edge, softmax, TILES.keys)
                if top_k > 0:
                    target = share(mass, nucleus)
                if (mass >= target) | (edge == LOWEST):
                    edge = select(lists.keys, count, spare, edge, target, softmax, True, TILES)
                    wants_nucleus = False
            wants_top_k = False
    elif cutoff > LOWEST:
        listed = list_words(row, lists.words, cutoff, TILES.words)
    return tl.maximum(edge, cutoff), listed


@triton.jit
def list_words(
    row: RowScratch, listed: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lists the words whose best reaches `floor`, [BLOCK] at a time, and counts them."""
    count = 0
    for start in range(0, row.words, BLOCK):
        best = best_scores(row, start + by_words(BLOCK))
        count = append_indices(listed, count, start, best >= key_score(floor))
    tl.debug_barrier()  # The words are stored before other threads load them.
    return count


@triton.jit
def best_scores(row: RowScratch, words: tl.tensor) -> tl.tensor:
    """Words of any shape -> their best scores, in that shape."""
    return tl.load(row.best + words, mask=words < row.word_room, other=-INF)


@triton.jit
def word_masses(row: RowScratch, words: tl.tensor, softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """[n] words -> the weight of each one's best token, and its whole mass, both float32 [n]."""
    best = weight(best_scores(row, words), softmax.top, softmax.scale)
    return best, best * tl.load(row.mass + words, mask=words < row.word_room, other=0.0)


@triton.jit
def _collect(
    row: RowScratch, lists: Lists, listed: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Writes to `lists.keys` the listed words' keys from `floor` up, and counts them.

    Words are read as [BLOCK, 32].
    """
    count = 0
    for start in range(0, listed, BLOCK):
        places = start + tl.arange(0, BLOCK)
        words = tl.load(lists.words + places, mask=places < listed, other=0)
        scores = word_scores(row, words, places < listed)
        keys = make_key(scores, words[:, None] * WORD + tl.arange(0, WORD)[None, :])
        count = append(lists.keys, count, keys, keys >= floor)
    tl.debug_barrier()  # The keys are stored before other threads load them.
    return count


@triton.jit
def _top_k_floor(
    row: RowScratch, lists: Lists, top_k: tl.tensor, softmax: Softmax, TILES: tl.constexpr
) -> tl.tensor:
    """Deals the words into about 2k hands. At least k tokens reach the k-th best hand's best.

    Dealing parts neighbours, which matters because real vocabularies put likely tokens together.
    A deck is [CARDS, HANDS] words, and the floor is a scalar key.
    """
    HANDS: tl.constexpr = TILES.hands
    CARDS: tl.constexpr = TILES.words // HANDS
    floor = tl.full((), LOWEST, tl.int64)
    if top_k <= row.words:
        decks = tl.cdiv(tl.minimum(2 * top_k, row.words), HANDS)
        for deck in range(decks):
            hands = deck * HANDS + tl.arange(0, HANDS)
            bests = tl.full((CARDS, HANDS), -INF, tl.float32)
            for start in range(0, row.words, CARDS * decks * HANDS):
                words = start + tl.arange(0, CARDS)[:, None] * (decks * HANDS) + hands[None, :]
                bests = tl.maximum(bests, best_scores(row, words))
            tl.store(lists.keys + hands, make_key(tl.max(bests, 0), hands))
        tl.debug_barrier()  # The hands' keys are stored before `select` loads them.
        kth = select(lists.keys, decks * HANDS, lists.keys, floor, top_k, softmax, False, TILES)
        floor = score_floor(key_score(kth))
    return floor


@triton.jit
def _total_mass(row: RowScratch, softmax: Softmax, BLOCK: tl.constexpr) -> tl.tensor:
    """The row's mass as a fixed-point scalar, from [BLOCK] summaries at a time."""
    total = tl.full((), 0, tl.int64)
    for start in range(0, row.words, BLOCK):
        _, masses = word_masses(row, start + tl.arange(0, BLOCK), softmax)
        total += tl.sum(fixed(masses))
    return total


@triton.jit
def _nucleus_depth(
    row: RowScratch, softmax: Softmax, tail: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisects for a scalar depth below which at most the mass `tail` seems to lie.

    Each round reads the summaries, [BLOCK] at a time.
    """
    depth = tl.full((), _DEEPEST, tl.float32)
    stride = depth / 2
    for _ in range(6):
        level = tl.exp2(stride - depth)
        below = 0.0
        for start in range(0, row.words, BLOCK):
            best, masses = word_masses(row, start + tl.arange(0, BLOCK), softmax)
            rest = tl.minimum(masses - best, level * _NEAR_MISSES)
            below += tl.sum(tl.where(best < level, masses, rest))
        depth = tl.where(below <= tail, depth - stride, depth)
        stride /= 2
    return depth


@triton.jit
def _min_p_floor(top: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The lowest key whose score is at least `top + gap`. All three are scalars."""
    exact = top.to(tl.float64) + gap
    rounded = exact.to(tl.float32)
    rounded_down = (rounded.to(tl.float64) < exact) & (rounded > -INF)
    return score_floor(rounded) + (rounded_down.to(tl.int64) << 32)
