"""A fourth launch, for `Sampler.probabilities` only: writes out what the third has found."""

import triton
import triton.language as tl

from atom_fast.kernels.draw import kept_scores
from atom_fast.kernels.ranking import weight
from atom_fast.kernels.workspace import DRAW, WORD, double_field, field, int_field, open_row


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
    if int_field(row.plan, "verdict") == DRAW:
        scores = kept_scores(row, words, words < row.words, tl.load(row.plan + field("edge")))
        top = double_field(row.plan, "top").to(tl.float32)
        shares = weight(scores, top, double_field(row.plan, "scale").to(tl.float32))
        shares /= double_field(row.plan, "total").to(tl.float32)
    else:
        shares = (tokens == int_field(row.plan, "token")).to(tl.float32)
    mine = distribution + index.to(tl.int64) * row.vocab_size
    tl.store(mine + tokens, shares, mask=tokens < row.vocab_size)
