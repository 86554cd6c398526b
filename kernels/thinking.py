"""The thinking budget, for `prepare`. It reads the history backwards, as far as the last tag."""

import triton
import triton.language as tl

from atom_fast.kernels.workspace import int_field, long_field


@triton.jit
def closing_token(
    header: tl.tensor, history: tl.tensor, entries: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """What the row must give or -1, as a scalar. The pointers are to one state row."""
    length, before = int_field(header, "length"), int_field(header, "bad_words_end")
    between = int_field(header, "start_tag_end")
    start_tag, start_size = entries + 2 * before, between - before
    end_tag, end_size = entries + 2 * between, int_field(header, "end_tag_end") - between
    at_step_0 = length - tl.minimum(long_field(header, "step"), length).to(tl.int32)
    # The place just past the last start tag, and that at which the last end tag begins.
    opened, closed, unread = tl.where(start_size > 0, -1, at_step_0), -1, length
    while unread > tl.maximum(tl.maximum(opened, closed), 0):
        ends = unread - tl.arange(0, BLOCK)
        opens = _ends_with(history, ends, start_tag, start_size) & (start_size > 0)
        closes = _ends_with(history, ends, end_tag, end_size)
        opened = tl.maximum(opened, tl.max(tl.where(opens, ends, -1)))
        closed = tl.maximum(closed, tl.max(tl.where(closes, ends - end_size, -1)))
        unread -= BLOCK

    given = length - opened - int_field(header, "thinking_budget")
    is_due = (opened > closed) & (given >= 0)
    if is_due & (given >= end_size):  # Other tokens were accepted meanwhile.
        given = 0
        for size in range(1, end_size):
            given = tl.where(_ends_with(history, length, end_tag, size), size, given)
    return tl.load(end_tag + 2 * given, mask=is_due, other=-1)


@triton.jit
def _ends_with(history: tl.tensor, ends: tl.tensor, tag: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Places of any shape -> whether the tag's first `size` tokens lie just before each."""
    matches = ends >= size
    for back in range(1, size + 1):
        tokens = tl.load(history + ends - back, mask=ends >= size, other=0)
        matches &= tokens == tl.load(tag + 2 * (size - back))
    return matches
