"""The launches before and after a step's own that take in its drafts.

Each position of a row is drawn as a row of its own, all at once, and none is recorded. The drafts
lie past the end of the row's history, where each position's staged header takes in those before it.

For p positions in all, with n drafts per row, the launches talk through:

    headers    int64 [p, HEADER_FIELDS]   what `prepare` reads in place of the table's header
    slots      int64 [p, STAGED_SLOT]     the state row, the verdict so far, and the status to set
    failures   int32 [p]                  for `verify`, a status per position
    drawn      int64 [p]                  for `verify`, a token per position

The other pointers are as for `prepare` and `deliver`, and `drafts` is int64 [rows, n].
"""

import triton
import triton.language as tl

from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.outcome import fail
from atom_fast.kernels.prepare import STAGED_SLOT, find_state_row
from atom_fast.kernels.workspace import (
    DRAW,
    HEADER_FIELDS,
    PLAN_FIELDS,
    SKIP,
    failure,
    field,
    long_field,
)


@triton.jit
def stage_drafts(
    staging: tl.tuple,
    tables: tl.tuple,
    slots: tl.tensor,
    slot_count: tl.tensor,
    state_rows: tl.tensor,
    vocab_size: tl.tensor,
    peeking: tl.tensor,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row. It stages n + 1 positions, or for `peek` the one after its drafts."""
    follow_previous_launch(OVERLAP)
    drafts, draft_count, staged_headers, staged_slots, failures, _ = staging
    headers, histories, history_stride = tables[0], tables[1], tables[2]
    index = tl.program_id(0).to(tl.int64)
    state_row, verdict = index, DRAW
    if slot_count > 0:
        state_row, verdict = find_state_row(slots, slot_count, state_rows, TILES.history)
    header, fields = headers + state_row * HEADER_FIELDS, tl.arange(0, PLAN_FIELDS)
    copied = tl.load(header + fields, mask=fields < HEADER_FIELDS)
    length = long_field(header, "length")

    drafts += index * draft_count
    usable = _count_usable(drafts, draft_count, vocab_size, TILES.history)
    # `prepare` fails a position past the room as full, without reading its history.
    stored = tl.where(verdict == DRAW, tl.minimum(usable, history_stride - 1 - length), 0)
    for start in range(0, stored.to(tl.int32), TILES.history):
        places = start + tl.arange(0, TILES.history)
        tokens = tl.load(drafts + places, mask=places < stored).to(tl.int32)
        tl.store(histories + state_row * history_stride + length + places, tokens, places < stored)

    is_peek = peeking != 0
    ending = tl.load(drafts + usable, mask=usable < draft_count, other=-1)
    verdict = tl.where(is_peek & (verdict == DRAW) & (ending != -1), failure("BAD_TOKEN"), verdict)
    moves = (fields == field("length")) | (fields == field("step"))
    positions = tl.where(is_peek, 1, draft_count + 1)
    for position in range(positions):
        at, ahead = index * positions + position, tl.where(is_peek, usable, position)
        moved = copied + tl.where(moves, ahead, 0)
        tl.store(staged_headers + at * HEADER_FIELDS + fields, moved, mask=fields < HEADER_FIELDS)
        tl.store(staged_slots + at * STAGED_SLOT, state_row)
        tl.store(staged_slots + at * STAGED_SLOT + 1, tl.where(ahead > usable, SKIP, verdict))
        tl.store(staged_slots + at * STAGED_SLOT + 2, tl.where(is_peek, state_row, at))
        tl.store(failures + at, 0)


@triton.jit
def _count_usable(
    drafts: tl.tensor, count: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """How many of a row's drafts come before the first that is no token, as a scalar."""
    usable = count
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tokens = tl.load(drafts + places, mask=places < count, other=-1)
        is_token = (tokens >= 0) & (tokens < vocab_size)
        usable = tl.minimum(usable, tl.min(tl.where(is_token, count, places)))
    return usable


@triton.jit
def record_verified(
    staging: tl.tuple,
    tables: tl.tuple,
    out: tl.tensor,
    counts: tl.tensor,
    workspace: tl.tensor,
    row_size: tl.tensor,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row: records its tokens up to the first miss or failure.

    `out` is int64 [rows, n + 1], and `counts` int64 [rows]. The later positions are marked as
    skipped in their plans, for a report to read.
    """
    follow_previous_launch(OVERLAP)
    drafts, draft_count, staged_headers, staged_slots, failures, drawn = staging
    headers, histories, history_stride, status, alarm, fill_token, _ = tables
    index = tl.program_id(0).to(tl.int64)
    first = index * (draft_count + 1)
    state_row = tl.load(staged_slots + first * STAGED_SLOT)
    is_skipped = tl.load(staged_slots + first * STAGED_SLOT + 1) == SKIP
    staged = staged_headers + first * HEADER_FIELDS
    length, step = long_field(staged, "length"), long_field(staged, "step")

    last = draft_count  # The last position that is reached.
    for start in range(0, draft_count, TILES.history):
        places = start + tl.arange(0, TILES.history)
        live = places < draft_count
        wanted = tl.load(drafts + index * draft_count + places, mask=live, other=-1)
        matches = tl.load(drawn + first + places, mask=live, other=0) == wanted
        matches &= tl.load(failures + first + places, mask=live, other=0) == 0
        last = tl.minimum(last, tl.min(tl.where(matches, draft_count, places)))
    code = tl.load(failures + first + last)
    count = tl.where(is_skipped, 0, tl.where(code == 0, last + 1, last))

    for start in range(0, draft_count + 1, TILES.history):
        places = start + tl.arange(0, TILES.history)
        tokens = tl.load(drawn + first + places, mask=places < count, other=0).to(tl.int32)
        padded = tl.where(places < count, tokens, fill_token)
        tl.store(out + first + places, padded, mask=places <= draft_count)
        tl.store(histories + state_row * history_stride + length + places, tokens, places < count)
        plans = (workspace + (first + places) * row_size).to(tl.pointer_type(tl.int64))
        tl.store(plans + field("outcome"), SKIP, mask=(places > last) & (places <= draft_count))
    tl.store(counts + index, count)
    if code != 0:
        fail(status + state_row, alarm, code)
    if count > 0:
        tl.store(headers + state_row * HEADER_FIELDS + field("length"), length + count)
        tl.store(headers + state_row * HEADER_FIELDS + field("step"), step + count)
