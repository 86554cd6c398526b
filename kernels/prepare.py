"""Launch 1, one program per row: turns masks and history into bit sets and a short list of scores.

It reads the history and a few bits per token, and of the logits only the edited ones, unless the
row has top-n-sigma. Its stages talk through global memory with a barrier between them, and reload
past the L1 cache, because atomic operations land in L2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.edits import edit_scores, load_mentions, read_edits
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.sigma import mask_below_floor
from atom_fast.kernels.thinking import closing_token
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    HEADER_FIELDS,
    PLAN_FIELDS,
    SKIP,
    WORD,
    RowScratch,
    double_field,
    failure,
    field,
    int_field,
    long_field,
    open_row,
)

STAGED_SLOT = tl.constexpr(3)


class _Bans(NamedTuple):
    """Scalars. Entries from `first_entry` on are stop tokens up to `stop_end`, then bad words."""

    length: tl.tensor
    window: tl.tensor
    ngram: tl.tensor
    first_entry: tl.tensor
    stop_end: tl.tensor
    entries_end: tl.tensor
    longest_word: tl.tensor  # that what the row has seen could complete


@triton.jit
def prepare(
    batch: tl.tuple,
    inputs: tl.tuple,
    headers: tl.tensor,
    histories: tl.tensor,
    history_stride: tl.tensor,
    entry_table: tl.tensor,
    entry_stride: tl.tensor,
    permitted: tl.tensor,
    state_rows: tl.tensor,
    history_limit: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes the row's plan, bit sets and edited scores.

    Pointers, with s = state_rows + 1: `headers` int64 [s, HEADER_FIELDS], `histories` int32
    [s, history_stride], `entry_table` int32 [s, entry_stride / 2, 2], `permitted` int32 [s, words],
    `bitmask` int32 [rows, bitmask_words], `slots` int64 [slot_count]. `bitmask_words` is -1 for no
    bitmask, and `slot_count` 0 for no slots. A `slot_count` of -1 means that `headers` and
    `slots` are staged, with a row for each program: see `speculation`.

    Below, `header`, `history` and `entries` point to one row of those tables.
    """
    follow_previous_launch(OVERLAP)
    bitmask, bitmask_stride, bitmask_words, slots, slot_count = inputs
    index = tl.program_id(0)
    row = open_row(batch, index, ALIGNED, PLANNED=False)
    state_row, verdict = index.to(tl.int64), DRAW
    if slot_count > 0:
        state_row, verdict = find_state_row(slots, slot_count, state_rows, TILES.history)
    header, status_row = headers + state_row * HEADER_FIELDS, state_row
    if slot_count < 0:
        staged = slots + state_row * STAGED_SLOT
        state_row, verdict = tl.load(staged), tl.load(staged + 1).to(tl.int32)
        status_row = tl.load(staged + 2)
    history = histories + state_row * history_stride
    entries = entry_table + state_row * entry_stride

    # All of the header is asked for at once, since no load can be moved across a barrier.
    fields = tl.arange(0, PLAN_FIELDS)
    copied = tl.load(header + fields, mask=fields < HEADER_FIELDS)
    bans, edits = _read_bans(header), read_edits(row, header, history, entries)
    top_k, has_xtc = int_field(header, "top_k"), long_field(header, "xtc_probability") > 0
    is_short = (top_k > 0) & (top_k <= TILES.short_top_k) & ~has_xtc
    copied = tl.where(fields == field("is_short"), is_short.to(tl.int64), copied)
    has_fixed = int_field(header, "has_permitted") != 0
    thinks, sigmas = int_field(header, "thinking_budget") >= 0, double_field(header, "top_n_sigma")
    token = _forced_token(header, entries, TILES.history)
    if verdict == DRAW:
        full = bans.length >= history_limit
        if thinks & (token < 0) & ~full:
            token = closing_token(header, history, entries, TILES.history)
        verdict = tl.where(full, failure("HISTORY_FULL"), tl.where(token >= 0, FORCED, DRAW))

    edited = 0
    if verdict == DRAW:
        first = load_mentions(row, edits, tl.arange(0, TILES.history))
        fixed_mask = permitted + state_row * row.words
        given_mask = bitmask + index.to(tl.int64) * bitmask_stride
        _start_bit_sets(row, fixed_mask, has_fixed, given_mask, bitmask_words, TILES.bit_words)
        tl.debug_barrier()  # Both bit sets are stored before atomic operations change them.
        _ban_from_history(row, bans, history, TILES.history)
        _ban_from_entries(row, bans, history, entries, TILES.history)
        if edits.mentions > 0:
            edited = edit_scores(row, edits, first, TILES)
        if sigmas > 0:
            mask_below_floor(row, sigmas, edited, TILES)

    copied = tl.where(fields == field("state_row"), status_row, copied)
    copied = tl.where(fields == field("verdict"), verdict, copied)
    copied = tl.where(fields == field("forced"), token, copied)
    tl.store(row.plan + fields, tl.where(fields == field("edits"), edited, copied))


@triton.jit
def _read_bans(header: tl.tensor) -> _Bans:
    step, length = tl.load(header + field("step")), int_field(header, "length")
    too_early = step < tl.load(header + field("min_tokens"))
    stop_end = int_field(header, "stop_end")
    seen = tl.where(int_field(header, "sees_new_only") != 0, tl.minimum(step, length), length)
    return _Bans(
        length,
        int_field(header, "ban_window"),
        int_field(header, "no_repeat_ngram"),
        tl.where(too_early, int_field(header, "forced_end"), stop_end),
        stop_end,
        int_field(header, "bad_words_end"),
        tl.minimum(int_field(header, "longest_bad_word"), seen.to(tl.int32) + 1),
    )


@triton.jit
def find_state_row(
    slots: tl.tensor, slot_count: tl.tensor, state_rows: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's state row and verdict, as scalars, from [BLOCK] slots at a time.

    Slots that name no row go to the spare one, past the last.
    """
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
    """The token forced at this step or -1, as a scalar, from [BLOCK] entries at a time."""
    step, end = tl.load(header + field("step")), int_field(header, "forced_end")
    token = -1
    for start in range(int_field(header, "bias_end"), end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        due = tl.load(entries + 2 * places, mask=places < end, other=-1) == step
        token = tl.maximum(token, tl.max(tl.load(entries + 2 * places + 1, mask=due, other=-1)))
    return token


@triton.jit
def _start_bit_sets(
    row: RowScratch,
    fixed_mask: tl.tensor,
    has_fixed: tl.tensor,
    given_mask: tl.tensor,
    given_words: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes `row.allowed` from two masks of int32 [words], and clears `row.edited`."""
    whole_words, last_word_bits = row.vocab_size // WORD, ~(-1 << row.vocab_size % WORD)
    for start in range(0, row.word_room, BLOCK):
        words = start + tl.arange(0, BLOCK)
        live = words < row.words
        given = tl.load(given_mask + words, mask=live & (words < given_words), other=0)
        allowed = tl.load(fixed_mask + words, mask=live & has_fixed, other=-1)
        allowed &= tl.where(given_words < 0, -1, given)
        allowed &= tl.where(words < whole_words, -1, tl.where(live, last_word_bits, 0))
        tl.store(row.allowed + words, allowed, mask=words < row.word_room)
        tl.store(row.edited + words, 0, mask=words < row.word_room)


@triton.jit
def _ban(row: RowScratch, tokens: tl.tensor, banned: tl.tensor) -> None:
    """Clears the bits of those [n] tokens whose [n] flag is set."""
    tl.atomic_and(row.allowed + (tokens >> 5), ~(1 << (tokens & 31)), mask=banned, sem="relaxed")


@triton.jit
def _ban_from_history(
    row: RowScratch, bans: _Bans, history: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Applies `ban_window` and `no_repeat_ngram`, [BLOCK] history tokens at a time."""
    length, ngram = bans.length, bans.ngram
    for start in range(tl.maximum(length - bans.window, 0), length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        _ban(row, tl.load(history + places, mask=places < length, other=0), places < length)

    for start in range(tl.where(ngram > 0, ngram - 1, length), length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        live = places < length
        repeats = live
        for back in range(1, ngram):
            earlier = tl.load(history + places - back, mask=live, other=0)
            repeats &= earlier == tl.load(history + length - back)
        _ban(row, tl.load(history + places, mask=live, other=0), repeats)


@triton.jit
def _ban_from_entries(
    row: RowScratch, bans: _Bans, history: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Applies `stop_tokens` and `bad_words`, [BLOCK] entries at a time."""
    length, stop_end, end = bans.length, bans.stop_end, bans.entries_end
    for start in range(bans.first_entry, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        sizes = tl.load(entries + 2 * places + 1, mask=places < end, other=0)
        sizes = tl.where(places < stop_end, 1, sizes)  # A stop token is a bad word of one token.
        completes = (sizes > 0) & (sizes <= tl.maximum(bans.longest_word, 1))
        for back in range(1, bans.longest_word):
            earlier = tl.load(entries + 2 * (places - back), mask=back < sizes, other=0)
            completes &= (back >= sizes) | (earlier == tl.load(history + length - back))
        _ban(row, tl.load(entries + 2 * places, mask=completes, other=0), completes)
