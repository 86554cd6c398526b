"""One more launch, for `kept_out`: writes each row's kept set as a bitmask."""

import triton
import triton.language as tl

from atom_fast.kernels.draw import kept_scores
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.ranking import key_score
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    INF,
    WIDE,
    WORD,
    best_scores,
    int_field,
    long_field,
    open_row,
    word_scores,
)
from atom_fast.kernels.xtc import final_scores, has_xtc, read_mixture


@triton.jit
def mark_kept(
    batch: tl.tuple,
    tiles: tl.tensor,
    kept: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per [scan_words, 32] tile. `kept` points to int32 [rows, words]."""
    follow_previous_launch(OVERLAP)
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row = open_row(batch, index, ALIGNED)
    words = tile * TILES.scan_words + tl.arange(0, TILES.scan_words)
    outcome = int_field(row.plan, "outcome")
    if (outcome == DRAW) | (outcome == WIDE):
        edge = long_field(row.plan, "edge")
        live = (words < row.words) & (best_scores(row, words) >= key_score(edge))
        scores = kept_scores(words, word_scores(row, words, live), edge)
        if has_xtc(row):
            scores = final_scores(words, scores, read_mixture(row))
        bits = tl.sum((scores > -INF).to(tl.int32) << tl.arange(0, WORD)[None, :], 1)
    else:
        token = int_field(row.plan, "token")
        bits = tl.where((outcome == FORCED) & (words == token >> 5), 1 << (token & 31), 0)
    tl.store(kept + index.to(tl.int64) * row.words + words, bits, mask=words < row.words)
