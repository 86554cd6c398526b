"""Top-n-sigma, for `prepare`. The program reads its row twice, and masks what lies below the floor.

A float32's square is exact in float64, so the sums need no centre.
"""

import triton
import triton.language as tl

from atom_fast.kernels.ranking import key_score, min_p_floor
from atom_fast.kernels.workspace import INF, WORD, RowScratch, masked_logits


@triton.jit
def mask_below_floor(
    row: RowScratch, sigmas: tl.tensor, edits: tl.tensor, TILES: tl.constexpr
) -> None:
    """`edits` is the length of `row.scores`. A NaN or +inf is left for `scan` to find."""
    WORDS: tl.constexpr = TILES.visit
    tl.debug_barrier()  # All bans and scores land before other threads load them.
    zeros = tl.zeros((WORDS, WORD), tl.float64)
    moments = tl.full((WORDS, WORD), -INF, tl.float32), zeros.to(tl.int32), zeros, zeros
    for start in tl.range(0, row.words, WORDS, disable_licm=True):
        words = start + tl.arange(0, WORDS)
        live = words < row.words
        allowed = tl.load(row.allowed + words, mask=live, other=0, cache_modifier=".cg")
        edited = tl.load(row.edited + words, mask=live, other=0, cache_modifier=".cg")
        moments = _with(moments, masked_logits(row, words, live, allowed & ~edited))
    block = tl.arange(0, WORDS)[:, None] * WORD + tl.arange(0, WORD)[None, :]
    for start in tl.range(0, edits, WORDS * WORD, disable_licm=True):
        places = start + block
        moments = _with(moments, tl.load(row.scores + places, mask=places < edits, other=-INF))
    bests, counts, sums, squares = moments
    count = tl.sum(counts).to(tl.float64)
    mean = tl.sum(sums) / count
    variance = tl.sum(squares) / count - mean * mean

    if variance < INF:
        floor = key_score(min_p_floor(tl.max(bests), -sigmas * tl.sqrt(tl.maximum(variance, 0))))
        tl.debug_barrier()  # All is loaded before any of it is masked.
        for start in tl.range(0, row.words, WORDS, disable_licm=True):
            words = start + tl.arange(0, WORDS)
            logits = masked_logits(row, words, words < row.words, tl.full((WORDS,), -1, tl.int32))
            kept = tl.sum((logits >= floor).to(tl.int32) << tl.arange(0, WORD)[None, :], 1)
            tl.atomic_and(row.allowed + words, kept, mask=words < row.words, sem="relaxed")
        for start in tl.range(0, edits, WORDS * WORD, disable_licm=True):
            places = start + block
            scores = tl.load(row.scores + places, mask=places < edits, other=INF)
            tl.debug_barrier()  # Threads may share a score, and all must load it first.
            tl.store(row.scores + places, -INF, mask=scores < floor)


@triton.jit
def _with(moments: tl.tuple, scores: tl.tensor) -> tl.tuple:
    """The running bests, counts, sums and sums of squares, each in the shape of `scores`."""
    bests, counts, sums, squares = moments
    wide = tl.where(scores == -INF, 0.0, scores).to(tl.float64)
    counts += (scores != -INF).to(tl.int32)
    return tl.maximum(bests, scores), counts, sums + wide, squares + wide * wide
