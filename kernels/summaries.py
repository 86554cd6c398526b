"""What the scan's summaries tell without the logits: the best score, and floors under the edge.

A floor only chooses which words are read again. A poor one costs time and changes no result.
"""

import triton
import triton.language as tl

from atom_fast.kernels.lists import reserve, take_lowest_bit
from atom_fast.kernels.ranking import (
    UNIT,
    Softmax,
    fixed,
    from_ordered,
    key_score,
    share,
    to_ordered,
    weight,
)
from atom_fast.kernels.workspace import INF, Row

# Depths are halvings of weight below the best token's. Past this one, all tokens are candidates.
DEEPEST = tl.constexpr(32.0)
# A guess at how much of a word lies just under a floor, in weights of the floor itself.
_NEAR_MISSES = tl.constexpr(8.0)


@triton.jit
def best_scores(row: Row, words: tl.tensor) -> tl.tensor:
    return tl.load(row.best + words, mask=words < row.word_room, other=-INF)


@triton.jit
def word_masses(row: Row, words: tl.tensor, softmax: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """The weight of each word's best token, and the word's whole mass."""
    best = weight(best_scores(row, words), softmax)
    return best, best * tl.load(row.mass + words, mask=words < row.word_room, other=0.0)


@triton.jit
def deal(row: Row, HANDS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Deals the words into hands, and returns each hand's best score.

    Dealing parts neighbours, which matters because real vocabularies put likely tokens together.
    """
    bests = best_scores(row, tl.arange(0, BLOCK))
    for start in range(BLOCK, row.words, BLOCK):
        bests = tl.maximum(bests, best_scores(row, start + tl.arange(0, BLOCK)))
    return tl.max(tl.reshape(bests, (BLOCK // HANDS, HANDS)), 0)


@triton.jit
def top_k_floor(hands: tl.tensor, top_k: tl.tensor, top: tl.tensor) -> tl.tensor:
    """A score that k hands reach, and so k tokens, and few more hands if ties allow."""
    # A round tries three scores if their counts fit in one sum.
    TRIALS: tl.constexpr = 3 if hands.shape[0] < 1024 else 1
    BITS: tl.constexpr = 30 // TRIALS
    reached = tl.sum((hands > -INF).to(tl.int32))
    lowest = tl.where(reached < top_k, -INF, tl.min(tl.where(hands > -INF, hands, INF)))
    low, high = to_ordered(lowest).to(tl.int64), to_ordered(top).to(tl.int64) + 1
    while (reached > top_k + top_k // 16 + 2) & (high - low > TRIALS):
        origin, stride = low, (high - low) // (TRIALS + 1)
        tally = tl.zeros(hands.shape, tl.int32)
        for trial in tl.static_range(TRIALS):
            score = from_ordered((origin + stride * (trial + 1)).to(tl.int32))
            tally += (hands >= score).to(tl.int32) << (trial * BITS)
        tallies = tl.sum(tally)
        for trial in tl.static_range(TRIALS):
            tried = origin + stride * (trial + 1)
            found = (tallies >> (trial * BITS)) & ((1 << BITS) - 1)
            low, reached = (
                tl.where(found >= top_k, tried, low),
                tl.where(found >= top_k, found, reached),
            )
            high = tl.where(found >= top_k, high, tl.minimum(high, tried))
    return from_ordered(low.to(tl.int32))


@triton.jit(noinline=True)
def nucleus_depth(
    row: Row, nucleus: tl.tensor, softmax: Softmax, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A depth that the nucleus seems to end above, the mass it needs, and the mass it leaves."""
    bests, masses = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.full((), 0, tl.int64)
    for start in range(0, row.words, BLOCK):
        best, mass = word_masses(row, start + tl.arange(0, BLOCK), softmax)
        bests, masses = tl.maximum(bests, best), masses + mass
        total += tl.sum(fixed(mass))
    target = share(total, nucleus)
    tail = (total - target).to(tl.float32) / UNIT

    near_misses = tl.cdiv(row.words, BLOCK).to(tl.float32) * _NEAR_MISSES
    depth = tl.full((), DEEPEST, tl.float32)
    stride = depth / 2
    for _ in range(7):
        level = tl.exp2(stride - depth)
        below = tl.where(bests < level, masses, tl.minimum(masses - bests, level * near_misses))
        depth = tl.where(tl.sum(below) <= tail, depth - stride, depth)
        stride /= 2
    return depth, target, tail


@triton.jit
def list_words(row: Row, listed: tl.tensor, floor: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Lists the words whose best score reaches a key's, and returns how many there are."""
    # The words behind a mask of bits are those that one thread loads, in vectors of four.
    BLOCK: tl.constexpr = TILES.words
    MASKS: tl.constexpr = TILES.threads
    count = 0
    for start in range(0, row.words, BLOCK):
        places = tl.arange(0, BLOCK)
        marks = 1 << (places // (4 * MASKS) * 4 + places % 4)
        marks = tl.where(best_scores(row, start + places) >= key_score(floor), marks, 0)
        bits = tl.sum(tl.sum(tl.reshape(marks, (BLOCK // (4 * MASKS), MASKS, 4)), 2), 0)
        starts, longest, count = reserve(count, bits)
        for turn in range(longest):
            bit, rest = take_lowest_bit(bits)
            words = start + (bit >> 2) * (4 * MASKS) + tl.arange(0, MASKS) * 4 + (bit & 3)
            tl.store(listed + (starts + turn), words, mask=bits != 0)
            bits = rest
    tl.debug_barrier()
    return count
