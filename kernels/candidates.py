"""Reads the listed words again, and lists the keys among which the edge lies."""

import triton
import triton.language as tl

from atom_fast.kernels.lists import Lists, append, close_keys, reserve, take_lowest_bit
from atom_fast.kernels.ranking import (
    HIGHEST,
    UNIT,
    Softmax,
    fixed,
    make_key,
    reaches,
    score_floor,
    weight,
    word_sums,
)
from atom_fast.kernels.summaries import word_masses
from atom_fast.kernels.workspace import INF, WORD, Row, int_field, load_logits, masked_logits

# How far a sample's estimate of the tail is taken to be off, as a share of it.
_SAMPLING_ERROR = tl.constexpr(0.06)


@triton.jit
def plain_logits(row: Row, words: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The [n, 32] logits of the allowed tokens that are not edited, and all the ids."""
    allowed = tl.load(row.allowed + words, mask=live, other=0)
    edited = tl.load(row.edited + words, mask=live & (int_field(row.plan, "edits") > 0), other=0)
    tokens = words[:, None] * WORD + tl.arange(0, WORD)[None, :]
    return masked_logits(row, words, live, allowed & ~edited, 16), tokens


@triton.jit
def collect(
    row: Row,
    lists: Lists,
    listed: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the keys from `floor` to below `ceiling`. Returns their count and the mass above."""
    count = 0
    above = tl.full((), 0, tl.int64)
    lanes = tl.arange(0, WORD)[None, :]
    for start in range(0, listed, TILES.visit):
        places = start + tl.arange(0, TILES.visit)
        words = tl.load(lists.words + places, mask=places < listed, other=0)
        scores, tokens = plain_logits(row, words, places < listed)
        if ceiling < HIGHEST:
            higher = reaches(scores, tokens, ceiling)
            above += tl.sum(fixed(word_sums(tl.where(higher, weight(scores, softmax), 0.0))))
            scores = tl.where(higher, -INF, scores)
        marks = tl.where(reaches(scores, tokens, floor), 1 << (lanes & 3), 0) << (lanes & 28)
        bits = tl.sum(marks, 1)
        starts, longest, count = reserve(count, bits)
        for turn in range(0, longest, 2):
            for extra in tl.static_range(2):
                lane, rest = take_lowest_bit(bits)
                chosen = words * WORD + lane
                keys = make_key(load_logits(row, chosen, bits != 0), chosen)
                tl.store(lists.keys + (starts + turn + extra), keys, mask=bits != 0)
                bits = rest

    edits = int_field(row.plan, "edits")
    for start in range(0, edits, TILES.edits):
        numbers = start + tl.arange(0, TILES.edits)
        edited = tl.load(row.scores + numbers, mask=numbers < edits, other=-INF)
        found = make_key(edited, tl.load(row.tokens + numbers, mask=numbers < edits, other=0))
        count = append(lists.keys, count, found, (found >= floor) & (found < ceiling))
        if ceiling < HIGHEST:
            above += tl.sum(tl.where(found >= ceiling, fixed(weight(edited, softmax)), 0))
    close_keys(lists.keys, count)
    return count, above


@triton.jit(noinline=True)
def bracket_by_sample(
    row: Row,
    lists: Lists,
    listed: tl.tensor,
    depth: tl.tensor,
    tail: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A floor and a ceiling that probably enclose the edge of a large nucleus.

    Listing most of a flat row would cost far more than reading it. But the tail is many light
    tokens, so evenly spaced words show well how much of it lies under each depth.
    """
    level = tl.exp2(-depth)
    unlisted = tl.full((), 0, tl.int64)
    for start in range(0, row.words, TILES.words):
        best, mass = word_masses(row, start + tl.arange(0, TILES.words), softmax)
        unlisted += tl.sum(fixed(tl.where(best < level, mass, 0.0)))
    wanted = (tail - unlisted.to(tl.float32) / UNIT) * TILES.visit / listed.to(tl.float32)

    places = tl.arange(0, TILES.visit) * listed // TILES.visit
    scores, _ = plain_logits(row, tl.load(lists.words + places), places < listed)
    weights = weight(scores, softmax)
    floor, ceiling = HIGHEST, HIGHEST
    for side in tl.static_range(2):
        goal = fixed(wanted * (1 + (2 * side - 1) * _SAMPLING_ERROR))
        found = depth
        stride = depth / 2
        for _ in range(9):
            lighter = tl.where(weights < tl.exp2(stride - found), weights, 0.0)
            found = tl.where(tl.sum(fixed(word_sums(lighter))) <= goal, found - stride, found)
            stride /= 2
        if side == 0:
            floor = score_floor(softmax.top - found / softmax.scale)
        else:
            ceiling = score_floor(softmax.top - (found - 2 * stride) / softmax.scale) + (1 << 32)
    return floor, ceiling
