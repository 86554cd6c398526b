"""Lists the scores of the tokens that have a bias or a penalty.

A token may be mentioned many times: in the history, by a bias, and as part of the last word. Its
rank in the bit set of edited tokens gives all its mentions one place in the lists.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.workspace import (
    INF,
    WORD,
    Row,
    bits_below,
    double_field,
    has_bit,
    int_field,
    load_logits,
)


class Mentions(NamedTuple):
    """Numbered in this order: the penalty window, the biases, and an unfilled last word."""

    window: tl.tensor
    seen: tl.tensor
    biases: tl.tensor
    biased: tl.tensor
    total: tl.tensor


@triton.jit
def find_mentions(row: Row, header: tl.tensor, history: tl.tensor, entries: tl.tensor) -> Mentions:
    length, biased = int_field(header, "length"), int_field(header, "bias_end")
    seen = tl.minimum(int_field(header, "penalty_window"), length)
    return Mentions(
        history + length - seen, seen, entries, biased, seen + biased + row.vocab_size % WORD
    )


@triton.jit
def mark_edits(row: Row, mentions: Mentions, BLOCK: tl.constexpr) -> None:
    for start in range(0, mentions.total, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        live = numbers < mentions.total
        tokens = _mentioned_tokens(row, mentions, numbers)
        tl.atomic_or(row.edited + (tokens >> 5), 1 << (tokens & 31), mask=live, sem="relaxed")
        tl.store(row.counts + numbers, 0, mask=live & (numbers < row.vocab_size))
        tl.store(row.biases + numbers, 0.0, mask=live & (numbers < row.vocab_size))


@triton.jit
def list_edits(row: Row, mentions: Mentions, BLOCK: tl.constexpr) -> None:
    for start in range(0, mentions.total, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        live, is_seen = numbers < mentions.total, numbers < mentions.seen
        tokens = _mentioned_tokens(row, mentions, numbers)
        words, lanes = tokens >> 5, tokens & 31
        raw = load_logits(row, tokens, live)
        allowed = tl.load(row.allowed + words, mask=live, other=0, cache_modifier=".cg")
        edited = tl.load(row.edited + words, mask=live, other=0, cache_modifier=".cg")
        places = tl.load(row.rank + words, mask=live, other=0) + bits_below(edited, lanes)
        is_bias = ~is_seen & (numbers < mentions.seen + mentions.biased)
        bias = tl.load(mentions.biases + 2 * (numbers - mentions.seen) + 1, mask=is_bias, other=0)
        # A masked token is not counted, so no penalty can turn its -inf into NaN.
        is_open = has_bit(allowed, lanes)
        tl.atomic_add(row.counts + places, 1, mask=is_open & is_seen, sem="relaxed")
        tl.store(row.biases + places, bias.to(tl.float32, bitcast=True), mask=is_bias)
        tl.store(row.tokens + places, tokens, mask=live)
        tl.store(row.scores + places, tl.where(is_open, raw, -INF), mask=live)


@triton.jit
def penalize(row: Row, header: tl.tensor, edits: tl.tensor, BLOCK: tl.constexpr) -> None:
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


@triton.jit
def _mentioned_tokens(row: Row, mentions: Mentions, numbers: tl.tensor) -> tl.tensor:
    bias_entries = mentions.biases + 2 * (numbers - mentions.seen)
    sources = tl.where(numbers < mentions.seen, mentions.window + numbers, bias_entries)
    in_last_word = row.vocab_size - tl.maximum(mentions.total - numbers, 1)
    return tl.load(sources, mask=numbers < mentions.seen + mentions.biased, other=in_last_word)
