"""Lists the scores of a row's edited tokens, for `prepare`.

A token may be mentioned many times: in the window of the penalties or of DRY, as part of a ragged
last word, and by a bias. Its rank in the bit set of edited tokens gives all its mentions one place
in the lists.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels import dry
from atom_fast.kernels.workspace import (
    INF,
    WORD,
    RowScratch,
    count_bits,
    double_field,
    edit_places,
    int_field,
    load_logits,
    long_field,
)

_UNCOUNTED = tl.constexpr(1 << 30)  # In a count: the token was seen before counting began.


class Edits(NamedTuple):
    """Scalars and pointers. Mentions are numbered in the order window, last word, biases."""

    header: tl.tensor
    window: tl.tensor
    entries: tl.tensor
    dry_size: tl.tensor
    first_seen: tl.tensor  # Earlier mentions are only DRY's.
    first_counted: tl.tensor  # Earlier mentions take only the repetition penalty.
    window_end: tl.tensor
    unbiased_end: tl.tensor
    mentions: tl.tensor
    repetition: tl.tensor
    frequency: tl.tensor
    presence: tl.tensor


class Mentions(NamedTuple):
    tokens: tl.tensor  # int32 [block]
    logits: tl.tensor  # float32 [block]


@triton.jit
def read_edits(row: RowScratch, header: tl.tensor, history: tl.tensor, entries: tl.tensor) -> Edits:
    """The three pointers are to one state row."""
    length = int_field(header, "length")
    seen = tl.minimum(int_field(header, "penalty_window"), length)
    new = tl.minimum(long_field(header, "step"), seen).to(tl.int32)
    dry_size = tl.minimum(int_field(header, "dry_window"), length)
    size = tl.maximum(seen, dry_size)
    unbiased = size + row.vocab_size % WORD
    return Edits(
        header,
        history + length - size,
        entries,
        dry_size,
        size - seen,
        tl.where(int_field(header, "sees_new_only") != 0, size - new, 0),
        size,
        unbiased,
        unbiased + int_field(header, "bias_end"),
        double_field(header, "repetition_penalty").to(tl.float32),
        double_field(header, "frequency_penalty").to(tl.float32),
        double_field(header, "presence_penalty").to(tl.float32),
    )


@triton.jit
def load_mentions(row: RowScratch, edits: Edits, numbers: tl.tensor) -> Mentions:
    """[n] numbers of mentions -> their tokens and logits."""
    in_window, biases = numbers < edits.window_end, numbers - edits.unbiased_end
    live = numbers < edits.mentions
    sources = tl.where(in_window, edits.window + numbers, edits.entries + 2 * biases)
    in_last_word = row.vocab_size + tl.minimum(biases, -1)
    tokens = tl.load(sources, mask=in_window | (live & (biases >= 0)), other=in_last_word)
    return Mentions(tokens, load_logits(row, tokens, live))


@triton.jit
def edit_scores(row: RowScratch, edits: Edits, first: Mentions, TILES: tl.constexpr) -> tl.tensor:
    """Writes `row.edited`, `row.rank` and `row.scores`, and returns the number of edits, a scalar.

    `first` is the first block of mentions, which is all of them in most rows.
    """
    BLOCK: tl.constexpr = TILES.history
    counts, unpenalized = row.lists.to(tl.pointer_type(tl.int32)), row.scores + 2 * row.edit_room
    longest = counts + 2 * row.edit_room
    for start in range(0, edits.mentions, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        tokens = _block(row, edits, first, start).tokens
        live = numbers < edits.mentions
        tl.atomic_or(row.edited + (tokens >> 5), 1 << (tokens & 31), mask=live, sem="relaxed")
        tl.store(counts + numbers, 0, mask=live & (numbers < row.vocab_size))
        tl.store(
            longest + numbers, 0, mask=live & (numbers < row.vocab_size) & (edits.dry_size > 0)
        )
    tl.debug_barrier()  # All bans, marks and zeros land before they are loaded or added to.
    edited = _rank_words(row, TILES.bit_words)
    tl.debug_barrier()  # The ranks are stored before other threads load them.

    for start in range(0, edits.unbiased_end, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        tokens, logits = _block(row, edits, first, start)
        live = numbers < edits.unbiased_end
        places, is_open, _ = edit_places(row, tokens, live)
        # A masked token is not counted, so no penalty can turn its -inf into NaN.
        seen = is_open & (numbers >= edits.first_seen) & (numbers < edits.window_end)
        is_early = numbers < edits.first_counted
        tl.atomic_add(counts + places, 1, mask=seen & ~is_early, sem="relaxed")
        tl.atomic_or(counts + places, _UNCOUNTED, mask=seen & is_early, sem="relaxed")
        tl.store(unpenalized + places, tl.where(is_open, logits, -INF), mask=live)
    if edits.mentions > edits.unbiased_end:
        tl.debug_barrier()  # A biased score is stored over the plain logit.
        for start in range(edits.unbiased_end, edits.mentions, BLOCK):
            numbers = start + tl.arange(0, BLOCK)
            tokens, logits = load_mentions(row, edits, numbers)
            live = numbers < edits.mentions
            places, is_open, _ = edit_places(row, tokens, live)
            bits = tl.load(edits.entries + 2 * (numbers - edits.unbiased_end) + 1, mask=live)
            biased = logits + bits.to(tl.float32, bitcast=True)
            tl.store(unpenalized + places, tl.where(is_open, biased, -INF), mask=live)
    if edits.dry_size > 0:
        end = edits.window + edits.window_end
        dry.measure_repeats(row, edits.header, edits.entries, end, edits.dry_size, longest, BLOCK)
    tl.debug_barrier()  # Counts and scores land before other threads load them.

    for start in range(0, edited, BLOCK):
        places = start + tl.arange(0, BLOCK)
        times = tl.load(counts + places, mask=places < edited, other=0, cache_modifier=".cg")
        scores = tl.load(unpenalized + places, mask=places < edited, other=0.0)
        divided = tl.div_rn(scores, edits.repetition)
        lowered = tl.where(scores > 0, divided, scores * edits.repetition)
        counted = times & (_UNCOUNTED - 1)
        penalized = lowered - edits.frequency * counted.to(tl.float32) - edits.presence
        lowered = tl.where(counted > 0, penalized, lowered)
        scores = tl.where(times > 0, lowered, scores)
        if edits.dry_size > 0:
            lengths = tl.load(longest + places, mask=places < edited, other=0, cache_modifier=".cg")
            scores = dry.lowered(edits.header, scores, lengths)
        tl.store(row.scores + places, scores, mask=places < edited)
    return edited


@triton.jit
def _block(row: RowScratch, edits: Edits, first: Mentions, start: tl.tensor) -> Mentions:
    """The block of mentions from the scalar `start` on."""
    tokens, logits = first
    if start > 0:
        tokens, logits = load_mentions(row, edits, start + tl.arange(0, tokens.shape[0]))
    return Mentions(tokens, logits)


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
