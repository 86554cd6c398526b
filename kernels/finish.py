"""Launch 3, one program a row at a time: finds the edge, draws, and records the token.

Its lists have room for the whole vocabulary, so that no k or nucleus is too large. To bound that
memory there are only as many programs as the GPU runs at once, and each takes rows in turn.

The stages off the shortest path are `noinline`. Inlined into the loop over rows, their addresses
and scratch values would all be kept in registers from start to end, and would spill.
"""

import triton
import triton.language as tl

from atom_fast.kernels.draw import best_token, draw_from_short_list, race_tokens, race_words
from atom_fast.kernels.edge import min_p_floor, narrow
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.lists import Lists, open_lists
from atom_fast.kernels.noise import Dice
from atom_fast.kernels.ranking import LOWEST, UNIT, Softmax, key_score, key_token
from atom_fast.kernels.summaries import deal, list_words
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    HEADER_FIELDS,
    INF,
    Row,
    double_field,
    failure,
    field,
    int_field,
    open_row,
)

_LN_2 = tl.constexpr(0.6931471805599453)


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
    out_stride: tl.tensor,  # -1 to leave the outcome in the plan and record nothing
    logprobs: tl.tensor,
    logprobs_stride: tl.tensor,  # -1 for none
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_launch(OVERLAP)
    workspace, word_room = batch[4], batch[5]
    lists = open_lists(workspace + lists_offset, word_room)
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
        tl.debug_barrier()  # Every thread is done with the plan and the lists.

        if verdict > 0:
            tl.store(status + state_row, verdict)
        if logprobs_stride >= 0:
            tl.store(logprobs + index * logprobs_stride, tl.where(verdict > 0, INF - INF, logprob))
        if out_stride < 0:
            tl.store(row.plan + field("verdict"), verdict)
            tl.store(row.plan + field("token"), token)
        else:
            tl.store(out + index * out_stride, token)
            if drawn:
                tl.store(histories + state_row * history_stride + length, token)
                tl.store(headers + state_row * HEADER_FIELDS + field("length"), length + 1)
                tl.store(headers + state_row * HEADER_FIELDS + field("step"), step + 1)


@triton.jit
def _draw(row: Row, lists: Lists, TILES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the verdict, the token and its log-probability."""
    top_k, nucleus = int_field(row.plan, "top_k"), double_field(row.plan, "nucleus")
    hands = deal(row, TILES.hands, TILES.words)
    top = tl.max(hands)

    verdict, token, logprob = DRAW, 0, 0.0
    if top == INF:
        verdict = failure("NOT_FINITE")
    elif top == -INF:
        verdict = failure("NO_ALLOWED_TOKEN")
    elif top_k == 1:
        verdict, token = FORCED, best_token(row, top, TILES.words)
    else:
        softmax = Softmax(top, double_field(row.plan, "scale").to(tl.float32))
        seed, step = tl.load(row.plan + field("seed")), tl.load(row.plan + field("step"))
        dice = Dice(seed, int_field(row.plan, "stream"), step)
        cutoff = min_p_floor(top, double_field(row.plan, "min_gap"))
        edge, listed, short, target = cutoff, 0, 0, tl.full((), 0, tl.int64)
        if (top_k > 0) | (nucleus < 1):
            edge, listed, short, target = narrow(row, lists, hands, top_k, nucleus, softmax, TILES)
        elif cutoff > LOWEST:
            listed = list_words(row, lists.words, cutoff, TILES)
        if short > 0:
            winner, edge, mass = draw_from_short_list(
                lists.keys, short, top_k, nucleus, target, cutoff, softmax, dice, TILES
            )
        else:
            edge = tl.maximum(edge, cutoff)
            word, mass = race_words(row, lists, listed, edge, softmax, dice, TILES)
            winner = race_tokens(row, word, edge, softmax, dice)
        token = key_token(winner)
        total = mass.to(tl.float32) / UNIT
        logprob = (key_score(winner) - top) * softmax.scale * _LN_2 - tl.log(total)
        tl.store(row.plan + field("edge"), edge)
        tl.store(row.plan + field("top"), top.to(tl.float64).to(tl.int64, bitcast=True))
        tl.store(row.plan + field("total"), total.to(tl.float64).to(tl.int64, bitcast=True))
    return verdict, token, logprob
