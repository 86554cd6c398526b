"""Finds where a running count or mass, taken best first, reaches a target in the parts' lists.

A round measures one pivot from each two parts against all lists, and keeps what lies between the
two that enclose the target. Only a short list is ever ranked. Keys are distinct, so ties are free.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.ranking import HIGHEST, LOWEST, NO_KEY, Softmax, key_mass
from atom_fast.kernels.shortlist import put, rank


class Lists(NamedTuple):
    """One list of keys for each part, and the scalar count and mass of the keys above them all."""

    starts: tl.tensor  # [parts] pointers to int64
    sizes: tl.tensor  # int32 [parts]
    count: tl.tensor
    mass: tl.tensor


@triton.jit
def select(
    lists: Lists,
    spare: tl.tensor,
    shortlist: tl.tensor,
    by_mass: tl.tensor,
    target: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The highest key that, with those above it, measures `target`, and their mass: two scalars.

    The key is LOWEST if all together measure less. Shortened lists go to the [parts] pointers
    `spare`, which may be the lists themselves.
    """
    PARTS: tl.constexpr = TILES.parts
    floor = tl.full((), NO_KEY, tl.int64)
    while tl.sum(lists.sizes) > TILES.short_list:
        spread = (2 * tl.arange(0, PARTS) + 1) * lists.sizes // (2 * PARTS)
        offers = tl.load(lists.starts + spread, mask=lists.sizes > 0, other=NO_KEY)
        first, second = tl.split(tl.reshape(offers, (PARTS // 2, 2)))
        pivots = tl.where(first == NO_KEY, second, first)
        enough = _reach(lists, pivots, by_mass, softmax, TILES.columns) >= target
        floor = tl.maximum(floor, tl.max(tl.where(enough, pivots, NO_KEY)))
        ceiling = tl.min(tl.where(enough, HIGHEST, pivots))
        lists = _keep_between(lists, spare, floor, ceiling, softmax, 4 * TILES.columns)

    firsts = tl.cumsum(lists.sizes, 0) - lists.sizes
    for start in range(0, tl.max(lists.sizes), 2 * TILES.columns):
        columns = start + tl.arange(0, 2 * TILES.columns)
        found = _load_keys(lists, columns)
        put(shortlist, firsts[:, None] + columns[None, :], found, found >= LOWEST, softmax)
    tl.debug_barrier()  # The keys are stored before other threads load them.
    keys, counts, masses = rank(shortlist, tl.sum(lists.sizes), 1, TILES)
    reached = tl.where(by_mass, lists.mass + masses, lists.count + counts) >= target
    edge = tl.maximum(floor, tl.max(tl.where(reached, keys, NO_KEY)))
    mass = lists.mass + tl.max(tl.where(keys >= edge, masses, 0))
    return tl.maximum(edge, LOWEST), mass + tl.where(edge == floor, key_mass(floor, softmax), 0)


@triton.jit
def _load_keys(lists: Lists, columns: tl.tensor) -> tl.tensor:
    """[n] places -> the [parts, n] keys there, with the lowest of all past a list's end."""
    live = columns[None, :] < lists.sizes[:, None]
    return tl.load(lists.starts[:, None] + columns[None, :], mask=live, other=NO_KEY)


@triton.jit
def _reach(
    lists: Lists, pivots: tl.tensor, by_mass: tl.tensor, softmax: Softmax, COLUMNS: tl.constexpr
) -> tl.tensor:
    """For each of [n] pivots, the count or mass of all keys from it up: int64 [n]."""
    # A thread owns a column of one part, so that nothing crosses threads before the last sum.
    reach = tl.full((pivots.shape[0], lists.sizes.shape[0], COLUMNS), 0, tl.int64)
    keys = _load_keys(lists, tl.arange(0, COLUMNS))
    for start in range(0, tl.max(lists.sizes), COLUMNS):
        upcoming = _load_keys(lists, start + COLUMNS + tl.arange(0, COLUMNS))
        measures = tl.where(by_mass, key_mass(keys, softmax), (keys >= LOWEST).to(tl.int64))
        reach += tl.where(keys[None, :, :] >= pivots[:, None, None], measures[None, :, :], 0)
        keys = upcoming
    return tl.sum(tl.sum(reach, 2), 1) + tl.where(by_mass, lists.mass, lists.count)


@triton.jit
def _keep_between(
    lists: Lists,
    kept: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    softmax: Softmax,
    COLUMNS: tl.constexpr,
) -> Lists:
    """Writes to `kept` the keys strictly between two scalars. Keys are read as [parts, COLUMNS]."""
    sizes = tl.zeros_like(lists.sizes)
    counts, masses = tl.zeros_like(sizes), tl.zeros_like(sizes).to(tl.int64)
    for start in range(0, tl.max(lists.sizes), COLUMNS):
        keys = _load_keys(lists, start + tl.arange(0, COLUMNS))
        tl.debug_barrier()  # In place, a block is read whole before it is written over.
        above, inside = (keys >= ceiling) & (keys >= LOWEST), (keys > floor) & (keys < ceiling)
        places = sizes[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
        tl.store(kept[:, None] + places, keys, mask=inside)
        sizes += tl.sum(inside.to(tl.int32), 1)
        counts += tl.sum(above.to(tl.int32), 1)
        masses += tl.sum(tl.where(above, key_mass(keys, softmax), 0), 1)
    tl.debug_barrier()  # The shorter lists are stored before other threads load them.
    return Lists(kept, sizes, lists.count + tl.sum(counts), lists.mass + tl.sum(masses))
