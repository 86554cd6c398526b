"""Clears the allowed bits of the tokens that the history or the stop list forbids."""

import triton
import triton.language as tl

from atom_fast.kernels.workspace import Row, field, int_field


@triton.jit
def _ban(row: Row, tokens: tl.tensor, banned: tl.tensor) -> None:
    tl.atomic_and(row.allowed + (tokens >> 5), ~(1 << (tokens & 31)), mask=banned, sem="relaxed")


@triton.jit
def ban_from_history(row: Row, header: tl.tensor, history: tl.tensor, BLOCK: tl.constexpr) -> None:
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
def ban_from_entries(
    row: Row, header: tl.tensor, history: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr
) -> None:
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
