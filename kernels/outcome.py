"""What `finish` and `finish_wide` read from a plan, and how they hand over a row's token."""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.noise import Dice
from atom_fast.kernels.ranking import LN_2, UNIT, Softmax
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    HEADER_FIELDS,
    INF,
    RowScratch,
    field,
    int_field,
    long_field,
)


class Filters(NamedTuple):
    top_k: tl.tensor  # 0 for none
    nucleus: tl.tensor  # 1 for none
    cutoff: tl.tensor  # the lowest key that min-p keeps
    min_p_first: tl.tensor
    softmax: Softmax  # by which top-p weighs tokens


class Position(NamedTuple):
    """Where the token is recorded, and the noise that draws it. All are scalars."""

    state_row: tl.tensor
    length: tl.tensor
    dice: Dice


@triton.jit
def read_dice(row: RowScratch) -> Dice:
    plan = row.plan
    return Dice(long_field(plan, "seed"), int_field(plan, "stream"), long_field(plan, "step"))


@triton.jit
def read_position(row: RowScratch) -> Position:
    plan = row.plan
    return Position(long_field(plan, "state_row"), long_field(plan, "length"), read_dice(row))


@triton.jit
def keep_distribution(
    row: RowScratch, edge: tl.tensor, total: tl.tensor, score: tl.tensor, softmax: Softmax
) -> tl.tensor:
    """Leaves the edge and the kept mass in the plan. Returns the log-probability of `score`."""
    tl.store(row.plan + field("edge"), edge)
    tl.store(row.plan + field("total"), total)
    return (score - softmax.top) * softmax.scale * LN_2 - tl.log(total.to(tl.float32) / UNIT)


@triton.jit
def needs_total(outputs: tl.tuple) -> tl.tensor:
    """Whether the kept mass is used: for a log-probability, or for `probabilities`."""
    out_stride, logprobs_stride = outputs[1], outputs[3]
    return (logprobs_stride >= 0) | (out_stride < 0)


@triton.jit
def fail(status: tl.tensor, alarm: tl.tensor, code: tl.tensor) -> None:
    """Atomic, as all programs share the alarm, and bad or repeated slots share a status."""
    tl.atomic_xchg(status, code, sem="relaxed")
    tl.atomic_xchg(alarm, 1, sem="relaxed")


@triton.jit
def deliver(
    row: RowScratch,
    tables: tl.tuple,
    outputs: tl.tuple,
    position: Position,
    outcome: tl.tensor,
    token: tl.tensor,
    logprob: tl.tensor,
) -> None:
    """Writes this program's outputs, and appends the token to its row if `record` is set.

    Pointers, with s = state rows + 1: `headers` int64 [s, HEADER_FIELDS], `histories` int32
    [s, history_stride], `status` int32 [s], `alarm` one int32, `out` and `counts` int64 [rows],
    `logprobs` float32 [rows]. A stride of -1 stands for an output that is not wanted.
    """
    headers, histories, history_stride, status, alarm, fill_token, record = tables
    out, out_stride, logprobs, logprobs_stride, counts, counts_stride = outputs
    index = tl.program_id(0).to(tl.int64)
    drawn = (outcome == DRAW) | (outcome == FORCED)
    token = tl.where(drawn, token, fill_token)
    tl.store(row.plan + field("token"), token)
    if outcome > 0:
        fail(status + position.state_row, alarm, outcome)
    if out_stride >= 0:
        tl.store(out + index * out_stride, token)
    if logprobs_stride >= 0:
        tl.store(logprobs + index * logprobs_stride, tl.where(outcome > 0, INF - INF, logprob))
    if counts_stride >= 0:
        tl.store(counts + index * counts_stride, drawn.to(tl.int64))
    if drawn & (record != 0):
        header = headers + position.state_row * HEADER_FIELDS
        tl.store(histories + position.state_row * history_stride + position.length, token)
        tl.store(header + field("length"), position.length + 1)
        tl.store(header + field("step"), position.dice.step + 1)
