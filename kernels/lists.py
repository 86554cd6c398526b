"""Appending to a program's own lists in global memory, in order."""

import triton
import triton.language as tl

from atom_fast.kernels.workspace import WORD, bits_below, count_bits, has_bit


@triton.jit
def by_words(COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1, as [COUNT / 32, 32]."""
    return tl.arange(0, COUNT // WORD)[:, None] * WORD + tl.arange(0, WORD)[None, :]


@triton.jit
def append(items: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Adds the chosen of [n, 32] values to `items`, and returns the list's new length, a scalar."""
    lanes = tl.arange(0, WORD)[None, :]
    bits = _as_bits(chosen)
    sizes = count_bits(bits)
    starts = count + tl.cumsum(sizes, 0) - sizes
    places = starts[:, None] + bits_below(bits[:, None], lanes)
    tl.store(items + places, values, mask=has_bit(bits[:, None], lanes))
    return count + tl.sum(sizes)


@triton.jit
def append_indices(
    items: tl.tensor, count: tl.tensor, first: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    """As `append` of `first + by_words(...)` for [n, 32] flags.

    Few are chosen, so one thread serves each 32.
    """
    bits = _as_bits(chosen)
    sizes = count_bits(bits)
    starts = count + tl.cumsum(sizes, 0) - sizes
    firsts = first + tl.arange(0, chosen.shape[0]) * WORD
    for turn in range(tl.max(sizes)):
        lowest = bits & -bits
        tl.store(items + starts + turn, firsts + count_bits(lowest - 1), mask=bits != 0)
        bits ^= lowest
    return count + tl.sum(sizes)


@triton.jit
def _as_bits(chosen: tl.tensor) -> tl.tensor:
    """[n, 32] flags -> int32 [n]."""
    lanes = tl.arange(0, WORD)[None, :]
    return tl.sum(tl.where(chosen, 1 << (lanes & 3), 0) << (lanes & 28), 1)
