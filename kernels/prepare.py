"""Launch 1, one program per row: turns masks and history into bit sets and a short list of scores.

It reads the history and a few bits per token, and of the logits only the edited ones. Its stages
talk through global memory with a barrier between them, and reload past the L1 cache, because
atomic operations land in L2.
"""

import triton
import triton.language as tl

from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    HEADER_FIELDS,
    INF,
    PLAN_FIELDS,
    SKIP,
    WORD,
    RowScratch,
    bits_below,
    count_bits,
    double_field,
    failure,
    field,
    has_bit,
    int_field,
    load_logits,
    open_row,
)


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
    """Writes the row's plan, bit sets and edited scores.

    Pointers, with s = state_rows + 1: `headers` int64 [s, HEADER_FIELDS], `histories` int32
    [s, history_stride], `entry_table` int32 [s, entry_stride / 2, 2], `permitted` int32 [s, words],
    `bitmask` int32 [rows, bitmask_words], `slots` int64 [slot_count].

    Below, `header`, `history` and `entries` point to one row of those tables.
    """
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
        fixed_mask = permitted + state_row * row.words
        given_mask = bitmask + index.to(tl.int64) * bitmask_stride
        _start_bit_sets(row, header, fixed_mask, given_mask, bitmask_words, TILES.bit_words)
        tl.debug_barrier()  # Both bit sets are stored before atomic operations change them.
        _ban_from_history(row, header, history, TILES.history)
        _ban_from_entries(row, header, history, entries, TILES.history)
        edits = _edit_scores(row, header, history, entries, TILES)

    copied = tl.where(fields == field("state_row"), state_row, copied)
    copied = tl.where(fields == field("verdict"), verdict, copied)
    copied = tl.where(fields == field("token"), token, copied)
    tl.store(row.plan + fields, tl.where(fields == field("edits"), edits, copied))


@triton.jit
def _find_state_row(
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
    header: tl.tensor,
    fixed_mask: tl.tensor,
    given_mask: tl.tensor,
    given_words: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes `row.allowed` from two masks of int32 [words], and clears `row.edited`.

    Only the tokens of a ragged last word start out as edited.
    """
    has_fixed = int_field(header, "has_permitted") != 0
    whole_words, last_word_bits = row.vocab_size // WORD, ~(-1 << row.vocab_size % WORD)
    for start in range(0, row.word_room, BLOCK):
        words = start + tl.arange(0, BLOCK)
        live = words < row.words
        given = tl.load(given_mask + words, mask=live & (words < given_words), other=0)
        allowed = tl.load(fixed_mask + words, mask=live & has_fixed, other=-1)
        allowed &= tl.where(given_words < 0, -1, given)
        ragged = tl.where(words == whole_words, last_word_bits, 0)
        allowed &= tl.where(words < whole_words, -1, ragged)
        tl.store(row.allowed + words, allowed, mask=words < row.word_room)
        tl.store(row.edited + words, ragged, mask=words < row.word_room)


@triton.jit
def _ban(row: RowScratch, tokens: tl.tensor, banned: tl.tensor) -> None:
    """Clears the bits of those [n] tokens whose [n] flag is set."""
    tl.atomic_and(row.allowed + (tokens >> 5), ~(1 << (tokens & 31)), mask=banned, sem="relaxed")


@triton.jit
def _ban_from_history(
    row: RowScratch, header: tl.tensor, history: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Applies `ban_window` and `no_repeat_ngram`, [BLOCK] history tokens at a time."""
    length, ngram = int_field(header, "length"), int_field(header, "no_repeat_ngram")
    for start in range(tl.maximum(length - int_field(header, "ban_window"), 0), length, BLOCK):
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
    row: RowScratch, header: tl.tensor, history: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Applies `stop_tokens` and `bad_words`, [BLOCK] entries at a time."""
    length, stop_end = int_field(header, "length"), int_field(header, "stop_end")
    too_early = tl.load(header + field("step")) < tl.load(header + field("min_tokens"))
    first = tl.where(too_early, int_field(header, "forced_end"), stop_end)
    end = int_field(header, "bad_words_end")
    longest = tl.minimum(int_field(header, "longest_bad_word"), length + 1)
    for start in range(first, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        sizes = tl.load(entries + 2 * places + 1, mask=places < end, other=0)
        sizes = tl.where(places < stop_end, 1, sizes)  # A stop token is a bad word of one token.
        completes = (sizes > 0) & (sizes <= length + 1)
        for back in range(1, longest):
            earlier = tl.load(entries + 2 * (places - back), mask=back < sizes, other=0)
            completes &= (back >= sizes) | (earlier == tl.load(history + length - back))
        _ban(row, tl.load(entries + 2 * places, mask=completes, other=0), completes)


@triton.jit
def _edit_scores(
    row: RowScratch, header: tl.tensor, history: tl.tensor, entries: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Lists the edited tokens' scores, and returns how many there are, as a scalar.

    A token may be mentioned many times: in the history, by a bias, and as part of the last word.
    Its rank in the bit set of edited tokens gives all its mentions one place in the lists.
    Mentions are taken [BLOCK] at a time.
    """
    BLOCK: tl.constexpr = TILES.history
    length, biased = int_field(header, "length"), int_field(header, "bias_end")
    seen = tl.minimum(int_field(header, "penalty_window"), length)
    window = history + length - seen
    mentions = seen + biased + row.vocab_size % WORD
    edits = 0
    if mentions > 0:
        for start in range(0, mentions, BLOCK):
            numbers = start + tl.arange(0, BLOCK)
            tokens = _mentioned_tokens(row, numbers, window, seen, entries, biased, mentions)
            marks = 1 << (tokens & 31)
            tl.atomic_or(row.edited + (tokens >> 5), marks, mask=numbers < mentions, sem="relaxed")
            unused = numbers < tl.minimum(mentions, row.vocab_size)
            tl.store(row.counts + numbers, 0, mask=unused)
            tl.store(row.biases + numbers, 0.0, mask=unused)
        tl.debug_barrier()  # All bans, marks and zeros land before they are loaded or added to.
        edits = _rank_words(row, TILES.bit_words)
        tl.debug_barrier()  # The ranks are stored before other threads load them.
        for start in range(0, mentions, BLOCK):
            numbers = start + tl.arange(0, BLOCK)
            live = numbers < mentions
            tokens = _mentioned_tokens(row, numbers, window, seen, entries, biased, mentions)
            raw = load_logits(row, tokens, live)
            words = tokens >> 5
            allowed = tl.load(row.allowed + words, mask=live, other=0, cache_modifier=".cg")
            edited = tl.load(row.edited + words, mask=live, other=0, cache_modifier=".cg")
            rank = tl.load(row.rank + words, mask=live, other=0)
            places = rank + bits_below(edited, (tokens & 31))
            is_bias = (numbers >= seen) & (numbers < seen + biased)
            bias = tl.load(entries + 2 * (numbers - seen) + 1, mask=is_bias, other=0)
            # A masked token is not counted, so no penalty can turn its -inf into NaN.
            is_open = has_bit(allowed, tokens & 31)
            tl.atomic_add(row.counts + places, 1, mask=is_open & (numbers < seen), sem="relaxed")
            tl.store(row.biases + places, bias.to(tl.float32, bitcast=True), mask=is_bias)
            tl.store(row.scores + places, tl.where(is_open, raw, -INF), mask=live)
        tl.debug_barrier()  # Counts, biases and scores land before `_penalize` loads them.
        _penalize(row, header, edits, BLOCK)
    return edits


@triton.jit
def _mentioned_tokens(
    row: RowScratch,
    numbers: tl.tensor,
    window: tl.tensor,
    seen: tl.tensor,
    entries: tl.tensor,
    biased: tl.tensor,
    mentions: tl.tensor,
) -> tl.tensor:
    """[n] numbers of mentions -> their [n] tokens: the window, the biased, then the last word's."""
    sources = tl.where(numbers < seen, window + numbers, entries + 2 * (numbers - seen))
    in_last_word = tl.minimum(row.vocab_size - (mentions - numbers), row.vocab_size - 1)
    return tl.load(sources, mask=numbers < seen + biased, other=in_last_word)


@triton.jit
def _rank_words(row: RowScratch, BLOCK: tl.constexpr) -> tl.tensor:
    """Writes `row.rank`, [BLOCK] words at a time, and returns the number of edits, a scalar."""
    edits = 0
    for start in range(0, row.word_room, BLOCK):
        words = start + tl.arange(0, BLOCK)
        live = words < row.word_room
        counts = count_bits(tl.load(row.edited + words, mask=live, other=0, cache_modifier=".cg"))
        tl.store(row.rank + words, edits + tl.cumsum(counts, 0) - counts, mask=live)
        edits += tl.sum(counts)
    return edits


@triton.jit
def _penalize(row: RowScratch, header: tl.tensor, edits: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Applies biases and penalties to `row.scores` in place, [BLOCK] edits at a time."""
    repetition = double_field(header, "repetition_penalty").to(tl.float32)
    frequency = double_field(header, "frequency_penalty").to(tl.float32)
    presence = double_field(header, "presence_penalty").to(tl.float32)
    for start in range(0, edits, BLOCK):
        places = start + tl.arange(0, BLOCK)
        live = places < edits
        counts = tl.load(row.counts + places, mask=live, other=0, cache_modifier=".cg")
        scores = tl.load(row.scores + places, mask=live, other=0.0)
        scores += tl.load(row.biases + places, mask=live, other=0.0)
        lowered = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
        lowered = lowered - frequency * counts.to(tl.float32) - presence
        tl.debug_barrier()  # Threads may share an element, and all must read it before it changes.
        tl.store(row.scores + places, tl.where(counts > 0, lowered, scores), mask=live)
