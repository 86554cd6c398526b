"""Finds where a running count or mass, taken best first, reaches a target. Nothing is sorted.

A round measures a few pivots against the list and keeps what lies between the two that enclose
the target. Once the list is short, every key is a pivot. Keys are distinct, so ties cost nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.ranking import HIGHEST, LOWEST, fixed, key_score, weight
from atom_fast.kernels.workspace import WORD, bits_below, count_bits


class Softmax(NamedTuple):
    top: tl.tensor
    scale: tl.tensor


@triton.jit
def select(
    keys: tl.tensor,
    count: tl.tensor,
    spare: tl.tensor,
    floor: tl.tensor,
    target: tl.tensor,
    softmax: Softmax,
    BY_MASS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The highest key that, with those above it, measures `target`; `floor` if that is higher.

    Shortened lists go to `spare`, which may be `keys` itself.
    """
    while count > TILES.short_list:
        spread = (2 * tl.arange(0, TILES.pivots) + 1) * count // (2 * TILES.pivots)
        pivots = tl.load(keys + spread)
        reach = _reach(keys, count, pivots, softmax, BY_MASS, TILES.pairs // TILES.pivots)
        enough = reach >= target
        floor = tl.maximum(floor, tl.max(tl.where(enough, pivots, LOWEST)))
        ceiling = tl.min(tl.where(enough, HIGHEST, pivots))
        target -= tl.max(tl.where(enough, 0, reach))
        count = _keep_between(keys, count, spare, floor, ceiling, TILES.keys)
        keys = spare
    places = tl.arange(0, TILES.short_list)
    pivots = tl.load(keys + places, mask=places < count, other=LOWEST)
    reach = _reach(keys, count, pivots, softmax, BY_MASS, TILES.pairs // TILES.short_list)
    floor = tl.maximum(floor, tl.max(tl.where(reach >= target, pivots, LOWEST)))
    tl.debug_barrier()  # The caller may reuse the lists.
    return floor


@triton.jit
def mass_from(
    keys: tl.tensor, count: tl.tensor, floor: tl.tensor, softmax: Softmax, BLOCK: tl.constexpr
) -> tl.tensor:
    masses = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        found = tl.load(keys + places, mask=places < count, other=LOWEST - 1)
        masses += tl.where(found >= floor, _key_mass(found, softmax), 0)
    return tl.sum(masses)


@triton.jit
def _key_mass(keys: tl.tensor, softmax: Softmax) -> tl.tensor:
    return fixed(weight(key_score(keys), softmax.top, softmax.scale))


@triton.jit
def _reach(
    keys: tl.tensor,
    count: tl.tensor,
    pivots: tl.tensor,
    softmax: Softmax,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """For each pivot, the count or mass of the keys from it up."""
    reach = tl.zeros((BLOCK, pivots.shape[0]), tl.int64 if BY_MASS else tl.int32)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        found = tl.load(keys + places, mask=places < count, other=LOWEST - 1)
        within = found[:, None] >= pivots[None, :]
        if BY_MASS:
            reach += tl.where(within, _key_mass(found, softmax)[:, None], 0)
        else:
            reach += within.to(tl.int32)
    return tl.sum(reach, 0)


@triton.jit
def _keep_between(
    keys: tl.tensor,
    count: tl.tensor,
    kept: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = 0
    for start in range(0, count, BLOCK):
        places = start + by_words(BLOCK)
        found = tl.load(keys + places, mask=places < count, other=LOWEST)
        tl.debug_barrier()  # In place, a block is read whole before it is written over.
        total = append(kept, total, found, (found > floor) & (found < ceiling))
    tl.debug_barrier()
    return total


@triton.jit
def by_words(COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1 in the shape that `append` takes."""
    return tl.arange(0, COUNT // WORD)[:, None] * WORD + tl.arange(0, WORD)[None, :]


@triton.jit
def append(items: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Adds the chosen of [n, 32] values to a list, in order, and returns its new length.

    Going through one word of bits for each 32 keeps the scan across threads short.
    """
    lanes = tl.arange(0, WORD)[None, :]
    bits = tl.sum(tl.where(chosen, 1 << lanes, 0), 1)
    sizes = count_bits(bits)
    starts = count + tl.cumsum(sizes, 0) - sizes
    places = starts[:, None] + bits_below(bits[:, None], lanes)
    tl.store(items + places, values, mask=(bits[:, None] & (1 << lanes)) != 0)
    return count + tl.sum(sizes)
