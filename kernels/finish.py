"""Launch 3, one program per row: draws and records the token, unless the row is wide.

A row is wide if it has XTC, or a filter but no short top-k. Its edge is only bracketed here.
"""

import triton
import triton.language as tl

from atom_fast.kernels.bracket import bracket, whole_mass
from atom_fast.kernels.draw import race_all_words, race_tokens, race_word
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.noise import Dice
from atom_fast.kernels.outcome import Filters, deliver, keep_distribution, read_position
from atom_fast.kernels.ranking import (
    HIGHEST,
    LOWEST,
    Softmax,
    key_score,
    key_token,
    min_p_floor,
    share,
    token_keys,
)
from atom_fast.kernels.top_k import Hands, deal, race_top_k
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    INF,
    WIDE,
    WORD,
    RowScratch,
    double_field,
    failure,
    field,
    int_field,
    open_row,
    word_scores,
)
from atom_fast.kernels.xtc import has_xtc


@triton.jit
def finish(
    batch: tl.tuple,
    outputs: tl.tuple,
    tables: tl.tuple,
    part_room: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`deliver` describes the tables and outputs."""
    follow_previous_launch(OVERLAP)
    row = open_row(batch, tl.program_id(0), ALIGNED)
    position = read_position(row)
    outcome, token = int_field(row.plan, "verdict"), int_field(row.plan, "forced")
    top_k, nucleus = int_field(row.plan, "top_k"), double_field(row.plan, "nucleus")
    scale, gap = double_field(row.plan, "scale").to(tl.float32), double_field(row.plan, "min_gap")
    nucleus_scale = double_field(row.plan, "nucleus_scale").to(tl.float32)
    min_p_first = int_field(row.plan, "min_p_first") != 0
    is_short, is_mixed = int_field(row.plan, "is_short") != 0, has_xtc(row)
    hands = deal(row, TILES)
    logprob = 0.0
    if outcome == DRAW:
        best = tl.max(hands.keys)
        tl.store(row.plan + field("top"), best)
        softmax = Softmax(key_score(best), scale)
        cutoff = min_p_floor(softmax.top, gap)
        filters = Filters(top_k, nucleus, cutoff, min_p_first, Softmax(softmax.top, nucleus_scale))
        if softmax.top == INF:
            outcome = failure("NOT_FINITE")
        elif softmax.top == -INF:
            outcome = failure("NO_ALLOWED_TOKEN")
        elif top_k == 1:
            outcome, token = FORCED, _best_token(row, key_token(best) // WORD)
        elif is_short | ((top_k == 0) & (nucleus == 1) & (cutoff == LOWEST) & ~is_mixed):
            token, logprob = _draw(row, hands, filters, softmax, position.dice, TILES)
        else:
            outcome = WIDE
            _plan_split(row, filters, part_room, TILES)
    tl.store(row.plan + field("outcome"), outcome)
    if outcome != WIDE:
        deliver(row, tables, outputs, position, outcome, token, logprob)


@triton.jit
def _best_token(row: RowScratch, word: tl.tensor) -> tl.tensor:
    """The lowest id with the word's best score. Both are scalars."""
    words = word + tl.zeros((1,), tl.int32)
    return key_token(tl.max(token_keys(words, word_scores(row, words, words >= 0))))


@triton.jit
def _draw(
    row: RowScratch,
    hands: Hands,
    filters: Filters,
    softmax: Softmax,
    dice: Dice,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The token and its log-probability, as scalars, with a short top-k or no filter."""
    if filters.top_k > 0:
        leader, edge, total = race_top_k(row, hands, filters, softmax, dice, TILES)
    else:
        edge = tl.full((), LOWEST, tl.int64)
        word, total = race_all_words(row, softmax, dice, TILES.runners)
        leader = race_word(row, word, edge, softmax, dice)
    token, score = race_tokens(leader, softmax, dice)
    return token, keep_distribution(row, edge, total, score, softmax)


@triton.jit
def _plan_split(
    row: RowScratch, filters: Filters, part_room: tl.tensor, TILES: tl.constexpr
) -> None:
    """Leaves the first filter's target and bracket in the plan."""
    whole = whole_mass(row, filters.softmax, TILES.words)
    by_mass = filters.top_k == 0
    target = tl.where(by_mass, share(whole, filters.nucleus), filters.top_k)
    floor, ceiling = filters.cutoff, filters.cutoff
    if by_mass & (filters.nucleus < 1) & filters.min_p_first & (filters.cutoff > LOWEST):
        ceiling = tl.full((), HIGHEST, tl.int64)  # The target is not known until these are weighed.
    elif ~by_mass | (filters.nucleus < 1):
        floor, ceiling = bracket(row, by_mass, target, whole, filters.softmax, TILES)
        # With all k keys listed, the nucleus is found among them too.
        if ~by_mass & (filters.nucleus < 1) & (4 * filters.top_k <= TILES.parts * part_room):
            ceiling = tl.full((), HIGHEST, tl.int64)
    tl.store(row.plan + field("whole"), whole)
    tl.store(row.plan + field("target"), target)
    tl.store(row.plan + field("floor"), floor)
    tl.store(row.plan + field("ceiling"), ceiling)
