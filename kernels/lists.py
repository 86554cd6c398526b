"""A program's own lists in global memory. Their order never matters.

Whatever is scattered or gathered here is one-dimensional: given two dimensions and no contiguous
one, Triton 3.6 lays threads along the wrong one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.ranking import NO_KEY
from atom_fast.kernels.workspace import WORD, count_bits

# This many NO_KEY follow a list of keys, so that a short one can be read without masks.
PADDING = tl.constexpr(32)


class Lists(NamedTuple):
    words: tl.tensor
    keys: tl.tensor


def list_size(word_room: int) -> int:
    """One program's lists, in int32 units."""
    return (1 + 2 * int(WORD.value)) * word_room + 2 * int(PADDING.value)


@triton.jit
def open_lists(start: tl.tensor, word_room: tl.tensor) -> Lists:
    mine = start + tl.program_id(0).to(tl.int64) * (word_room * (1 + 2 * WORD) + 2 * PADDING)
    return Lists(mine, (mine + word_room).to(tl.pointer_type(tl.int64)))


@triton.jit
def append(items: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Adds the chosen values, and returns the list's new length."""
    ones = chosen.to(tl.int32)
    tl.store(items + (count + tl.cumsum(ones, 0) - 1), values, mask=chosen)
    return count + tl.sum(ones)


@triton.jit
def reserve(count: tl.tensor, bits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Room for an item for each set bit: where each word's run starts, the longest, the length."""
    sizes = count_bits(bits)
    return count + tl.cumsum(sizes, 0) - sizes, tl.max(sizes), count + tl.sum(sizes)


@triton.jit
def take_lowest_bit(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its position, and the other bits."""
    return count_bits(~bits & (bits - 1)), bits & (bits - 1)


@triton.jit
def close_keys(keys: tl.tensor, count: tl.tensor) -> None:
    tl.store(keys + count + tl.arange(0, PADDING), NO_KEY)
    tl.debug_barrier()


@triton.jit
def load_keys(keys: tl.tensor, count: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.load(keys + places, mask=places < count, other=NO_KEY)
