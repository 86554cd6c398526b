"""Launch 1, one program a row: turns masks and history into bit sets and a short list of scores.

It reads the history and a few bits a token, and of the logits only the edited ones. Its stages
talk through global memory with a barrier between them, and reload past the L1 cache, because
atomic operations land in L2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.bans import ban_from_entries, ban_from_history
from atom_fast.kernels.edits import find_mentions, list_edits, mark_edits, penalize
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    HEADER_FIELDS,
    PLAN_FIELDS,
    SKIP,
    WORD,
    Row,
    count_bits,
    failure,
    field,
    int_field,
    open_row,
)


class Mask(NamedTuple):
    bits: tl.tensor
    words: tl.tensor  # -1 for a mask that allows everything


@triton.jit
def prepare(
    batch: tl.tuple,
    headers: tl.tensor,
    histories: tl.tensor,
    history_stride: tl.tensor,
    entry_table: tl.tensor,
    entry_stride: tl.tensor,
    permitted: tl.tensor,
    state_rows: tl.tensor,
    bitmask: tl.tensor,
    bitmask_stride: tl.tensor,
    bitmask_words: tl.tensor,  # -1 for no bitmask
    slots: tl.tensor,
    slot_count: tl.tensor,  # 0 for no slots
    history_limit: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_launch(OVERLAP)
    index = tl.program_id(0)
    row = open_row(batch, index, ALIGNED)
    state_row, verdict = index.to(tl.int64), DRAW
    if slot_count > 0:
        state_row, verdict = _find_state_row(slots, slot_count, state_rows, TILES.history)
    header = headers + state_row * HEADER_FIELDS
    history = histories + state_row * history_stride
    entries = entry_table + state_row * entry_stride

    fields = tl.arange(0, PLAN_FIELDS)
    copied = tl.load(header + fields, mask=fields < HEADER_FIELDS)
    token = _forced_token(header, entries, TILES.history)
    if verdict == DRAW:
        full = int_field(header, "length") >= history_limit
        verdict = tl.where(full, failure("HISTORY_FULL"), tl.where(token >= 0, FORCED, DRAW))

    edits = 0
    if verdict == DRAW:
        has_bans = (int_field(header, "ban_window") | int_field(header, "no_repeat_ngram")) > 0
        has_bans |= int_field(header, "bad_words_end") > int_field(header, "forced_end")
        mentions = find_mentions(row, header, history, entries)
        has_edits = mentions.total > 0
        if has_bans | has_edits:
            for start in range(0, row.word_room, TILES.bit_words):
                words = start + tl.arange(0, TILES.bit_words)
                tl.store(row.allowed + words, -1, mask=has_bans & (words < row.word_room))
                tl.store(row.edited + words, 0, mask=has_edits & (words < row.word_room))
            tl.debug_barrier()
            mark_edits(row, mentions, TILES.history)
            if has_bans:
                ban_from_history(row, header, history, TILES.history)
                ban_from_entries(row, header, history, entries, TILES.history)
            tl.debug_barrier()

        fixed_words = tl.where(int_field(header, "has_permitted") != 0, row.words, -1)
        fixed = Mask(permitted + state_row * row.words, fixed_words)
        given = Mask(bitmask + index.to(tl.int64) * bitmask_stride, bitmask_words)
        edits = _finish_bit_sets(row, fixed, given, has_bans, has_edits, TILES.bit_words)
        if has_edits:
            tl.debug_barrier()
            list_edits(row, mentions, TILES.history)
            tl.debug_barrier()
            penalize(row, header, edits, TILES.history)

    copied = tl.where(fields == field("state_row"), state_row, copied)
    copied = tl.where(fields == field("verdict"), verdict, copied)
    copied = tl.where(fields == field("token"), token, copied)
    tl.store(row.plan + fields, tl.where(fields == field("edits"), edits, copied))


@triton.jit
def _find_state_row(
    slots: tl.tensor, slot_count: tl.tensor, state_rows: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Slots that name no row go to the spare one, past the last."""
    slot = tl.load(slots + tl.program_id(0))
    uses = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slot_count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        uses += (tl.load(slots + places, mask=places < slot_count, other=-1) == slot).to(tl.int32)
    named = (slot >= 0) & (slot < state_rows)
    verdict = tl.where(tl.sum(uses) > 1, failure("REPEATED_SLOT"), DRAW)
    verdict = tl.where(named, verdict, tl.where(slot == -1, SKIP, failure("BAD_SLOT")))
    return tl.where(named, slot, state_rows), verdict


@triton.jit
def _forced_token(header: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    step, end = tl.load(header + field("step")), int_field(header, "forced_end")
    token = -1
    for start in range(int_field(header, "bias_end"), end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        due = tl.load(entries + 2 * places, mask=places < end, other=-1) == step
        token = tl.maximum(token, tl.max(tl.load(entries + 2 * places + 1, mask=due, other=-1)))
    return token


@triton.jit
def _finish_bit_sets(
    row: Row,
    fixed: Mask,
    given: Mask,
    has_bans: tl.tensor,
    has_edits: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Joins the masks to the bans, ranks the edited tokens, and returns how many those are."""
    whole_words, last_word_bits = row.vocab_size // WORD, ~(-1 << row.vocab_size % WORD)
    edits = 0
    for start in range(0, row.word_room, BLOCK):
        words = start + tl.arange(0, BLOCK)
        live = words < row.word_room
        edited = tl.load(row.edited + words, mask=live & has_edits, other=0, cache_modifier=".cg")
        allowed = tl.load(row.allowed + words, mask=live & has_bans, other=-1, cache_modifier=".cg")
        allowed &= _mask_words(row, fixed, words) & _mask_words(row, given, words)
        allowed &= tl.where(
            words < whole_words, -1, tl.where(words == whole_words, last_word_bits, 0)
        )
        tl.store(row.allowed + words, allowed, mask=live)
        if has_edits:
            counts = count_bits(edited)
            tl.store(row.rank + words, edits + tl.cumsum(counts, 0) - counts, mask=live)
            edits += tl.sum(counts)
    return edits


@triton.jit
def _mask_words(row: Row, mask: Mask, words: tl.tensor) -> tl.tensor:
    present = words < tl.minimum(mask.words, row.words)
    return tl.load(mask.bits + words, mask=present, other=tl.where(mask.words < 0, -1, 0))
