"""Launch 3, one program per row: finds the edge, draws, and records the token.

Its lists have room for the whole vocabulary, so that no k or nucleus is too large. To bound that
memory there are at most two programs for each multiprocessor, and each takes rows in turn.
"""

import triton
import triton.language as tl

from atom_fast.kernels.draw import best_token, race_all_words, race_listed_words, race_tokens
from atom_fast.kernels.edge import Lists, best_scores, find_edge
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.noise import Dice
from atom_fast.kernels.ranking import UNIT
from atom_fast.kernels.selection import Softmax
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    HEADER_FIELDS,
    INF,
    WORD,
    RowScratch,
    double_field,
    failure,
    field,
    int_field,
    open_row,
)

_LN_2 = tl.constexpr(0.6931471805599453)


def list_size(word_room: int) -> int:
    """One program's lists, in int32 units."""
    return (1 + 2 * int(WORD.value)) * word_room


@triton.jit
def finish(
    batch: tl.tuple,
    rows: tl.tensor,
    lists_offset: tl.tensor,
    headers: tl.tensor,
    histories: tl.tensor,
    history_stride: tl.tensor,
    status: tl.tensor,
    fill_token: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,  # -1 to leave the outcome in the plan instead
    logprobs: tl.tensor,
    logprobs_stride: tl.tensor,  # -1 for none
    record: tl.tensor,  # 0 to leave the rows as they are
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Draws each row's token, and appends it to the row if `record` is set.

    Pointers: `headers` int64 [state rows + 1, HEADER_FIELDS], `histories` int32 [state rows + 1,
    history_stride], `status` int32 [state rows + 1], `out` int64 [rows], `logprobs` float32 [rows].
    """
    follow_previous_launch(OVERLAP)
    workspace, word_room = batch[4], batch[5]
    mine = workspace + lists_offset + tl.program_id(0).to(tl.int64) * (1 + 2 * WORD) * word_room
    lists = Lists(mine, (mine + word_room).to(tl.pointer_type(tl.int64)), word_room * WORD)
    for turn in tl.range(tl.cdiv(rows - tl.program_id(0), tl.num_programs(0)), disable_licm=True):
        index = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64)
        row = open_row(batch, index, ALIGNED)
        verdict, token = int_field(row.plan, "verdict"), int_field(row.plan, "token")
        state_row = tl.load(row.plan + field("state_row"))
        length, step = tl.load(row.plan + field("length")), tl.load(row.plan + field("step"))
        logprob = 0.0
        if verdict == DRAW:
            verdict, token, logprob = _draw(row, lists, TILES)
        drawn = (verdict == DRAW) | (verdict == FORCED)
        token = tl.where(drawn, token, fill_token)
        tl.debug_barrier()  # All loads of the plan and the lists come before their next stores.

        if verdict > 0:
            tl.store(status + state_row, verdict)
        if logprobs_stride >= 0:
            tl.store(logprobs + index * logprobs_stride, tl.where(verdict > 0, INF - INF, logprob))
        if out_stride < 0:
            tl.store(row.plan + field("verdict"), verdict)
            tl.store(row.plan + field("token"), token)
        else:
            tl.store(out + index * out_stride, token)
        if drawn & (record != 0):
            tl.store(histories + state_row * history_stride + length, token)
            tl.store(headers + state_row * HEADER_FIELDS + field("length"), length + 1)
            tl.store(headers + state_row * HEADER_FIELDS + field("step"), step + 1)


@triton.jit
def _draw(
    row: RowScratch, lists: Lists, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the verdict, the token and its log-probability, as scalars. Changes no state row."""
    top = tl.full((), -INF, tl.float32)
    for start in range(0, row.words, TILES.words):
        top = tl.maximum(top, tl.max(best_scores(row, start + tl.arange(0, TILES.words))))

    verdict, token, logprob = DRAW, 0, 0.0
    if top == INF:
        verdict = failure("NOT_FINITE")
    elif top == -INF:
        verdict = failure("NO_ALLOWED_TOKEN")
    elif int_field(row.plan, "top_k") == 1:
        verdict, token = FORCED, best_token(row, top, TILES.words)
    else:
        softmax = Softmax(top, double_field(row.plan, "scale").to(tl.float32))
        seed, step = tl.load(row.plan + field("seed")), tl.load(row.plan + field("step"))
        dice = Dice(seed, int_field(row.plan, "stream"), step)
        edge, listed = find_edge(row, lists, softmax, TILES)
        if listed > 0:
            word, mass = race_listed_words(
                row, lists.words, listed, edge, softmax, dice, TILES.visit
            )
        else:
            word, mass = race_all_words(row, softmax, dice, TILES.keys)
        token, score = race_tokens(row, word, edge, softmax, dice)
        total = mass.to(tl.float32) / UNIT
        logprob = (score - top) * softmax.scale * _LN_2 - tl.log(total)
        tl.store(row.plan + field("edge"), edge)
        tl.store(row.plan + field("top"), top.to(tl.float64).to(tl.int64, bitcast=True))
        tl.store(row.plan + field("total"), total.to(tl.float64).to(tl.int64, bitcast=True))
    return verdict, token, logprob
