"""A last launch, for `Sampler.probabilities` only: writes out what the others have found."""

import triton
import triton.language as tl

from atom_fast.kernels.draw import kept_scores
from atom_fast.kernels.ranking import UNIT, key_score, weight
from atom_fast.kernels.workspace import (
    DRAW,
    WIDE,
    WORD,
    double_field,
    int_field,
    long_field,
    open_row,
    word_scores,
)
from atom_fast.kernels.xtc import final_scores, has_xtc, read_mixture


@triton.jit
def probabilities(
    batch: tl.tuple,
    tiles: tl.tensor,
    distribution: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """One program per [scan_words, 32] tile. `distribution` points to float32 [rows, vocab]."""
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row = open_row(batch, index, ALIGNED)
    words = tile * TILES.scan_words + tl.arange(0, TILES.scan_words)
    tokens = words[:, None] * WORD + tl.arange(0, WORD)[None, :]
    outcome = int_field(row.plan, "outcome")
    if (outcome == DRAW) | (outcome == WIDE):
        scores = word_scores(row, words, words < row.words)
        if has_xtc(row):
            shares = tl.exp2(final_scores(words, scores, read_mixture(row)))
        else:
            scores = kept_scores(words, scores, long_field(row.plan, "edge"))
            top = key_score(long_field(row.plan, "top"))
            shares = weight(scores, top, double_field(row.plan, "scale").to(tl.float32))
            shares /= long_field(row.plan, "total").to(tl.float32) / UNIT
    else:
        shares = (tokens == int_field(row.plan, "token")).to(tl.float32)
    mine = distribution + index.to(tl.int64) * row.vocab_size
    tl.store(mine + tokens, shares, mask=tokens < row.vocab_size)
