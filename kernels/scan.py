"""Launch 2, many programs per row: the one full pass over the logits.

It leaves each word's best score, with +inf standing for NaN too. Unless a short top-k bounds the
row, it also leaves the word's mass. That is relative to the word's own best, because the row's is
not known yet.
"""

import triton
import triton.language as tl

from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.ranking import weight, word_sums
from atom_fast.kernels.workspace import (
    DRAW,
    INF,
    RowScratch,
    count_bits,
    double_field,
    int_field,
    masked_logits,
    open_row,
)

_EDITS_AT_ONCE = tl.constexpr(4)


@triton.jit
def scan(
    batch: tl.tuple,
    tiles: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per [scan_words, 32] tile. A row has `tiles` of them."""
    follow_previous_launch(OVERLAP)
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row = open_row(batch, index, ALIGNED)
    words = tile * TILES.scan_words + tl.arange(0, TILES.scan_words)
    live = words < row.word_room
    needs_mass = int_field(row.plan, "is_short") == 0
    scale = double_field(row.plan, "nucleus_scale").to(tl.float32)
    if int_field(row.plan, "verdict") == DRAW:
        allowed = tl.load(row.allowed + words, mask=live, other=0)
        edited = tl.load(row.edited + words, mask=live & row.has_edits, other=0)
        rank = tl.load(row.rank + words, mask=live & row.has_edits, other=0)
        plain = masked_logits(row, words, live, allowed & ~edited)
        best = tl.max(_nan_as_infinity(plain), 1)

        # Edits are few, so they are taken word by word and not looked for token by token.
        counts = count_bits(edited)
        most = 0
        if row.has_edits:
            most = tl.max(counts)
        for start in range(0, most, _EDITS_AT_ONCE):
            for turn in tl.static_range(_EDITS_AT_ONCE):
                scores = _nth_edits(row, rank, counts, start + turn)
                best = tl.maximum(best, _nan_as_infinity(scores))
        tl.store(row.best + words, best, mask=live)

        if needs_mass:
            origin = tl.where(best > -INF, best, 0.0)
            mass = word_sums(weight(plain, origin[:, None], scale))
            for start in range(0, most, _EDITS_AT_ONCE):
                for turn in tl.static_range(_EDITS_AT_ONCE):
                    mass += weight(_nth_edits(row, rank, counts, start + turn), origin, scale)
            tl.store(row.mass + words, mass, mask=live)
    else:
        tl.store(row.best + words, -INF, mask=live)  # `finish` loads these before it knows.


@triton.jit
def _nth_edits(row: RowScratch, rank: tl.tensor, counts: tl.tensor, n: tl.tensor) -> tl.tensor:
    """For [words] ranks and counts of edits, each word's n-th edited score or -inf: [words]."""
    return tl.load(row.scores + rank + n, mask=counts > n, other=-INF)


@triton.jit
def _nan_as_infinity(scores: tl.tensor) -> tl.tensor:
    """Element by element, for any shape."""
    return tl.where(scores < INF, scores, INF)
