"""Finds where a running count or mass, taken best first, reaches a target.

A round measures a few pivots against the list and keeps what lies between the two that enclose
the target. Only a short list is ever put in order. Keys are distinct, so ties cost nothing.
"""

import triton
import triton.language as tl

from atom_fast.kernels.lists import append, close_keys, load_keys
from atom_fast.kernels.ranking import HIGHEST, LOWEST, Softmax, fixed, key_score, weight


@triton.jit(noinline=True)
def select(
    keys: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    target: tl.tensor,
    softmax: Softmax,
    BY_MASS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The highest key that, with those above it, measures `target`, or else `floor`.

    The list is used up.
    """
    while count > TILES.short_list:
        spread = (2 * tl.arange(0, TILES.pivots) + 1) * count // (2 * TILES.pivots)
        pivots = tl.load(keys + spread)
        reach = _reach(keys, count, pivots, softmax, BY_MASS, TILES)
        enough = reach >= target
        floor = tl.maximum(floor, tl.max(tl.where(enough, pivots, LOWEST)))
        ceiling = tl.min(tl.where(enough, HIGHEST, pivots))
        target -= tl.max(tl.where(enough, 0, reach))
        count = _keep_between(keys, count, floor, ceiling, TILES.keys)
    if BY_MASS:
        short = best_first(keys, count, TILES)
        reach = tl.cumsum(key_mass(short, softmax), 0)
    else:
        short, above = _keys_above(keys, count, TILES)
        reach = above + 1
    return tl.maximum(floor, tl.max(tl.where(reach >= target, short, LOWEST)))


@triton.jit
def total_mass(
    keys: tl.tensor, count: tl.tensor, softmax: Softmax, BLOCK: tl.constexpr
) -> tl.tensor:
    masses = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        masses += key_mass(load_keys(keys, count, start + tl.arange(0, BLOCK)), softmax)
    return tl.sum(masses)


@triton.jit
def key_mass(keys: tl.tensor, softmax: Softmax) -> tl.tensor:
    return fixed(weight(key_score(keys), softmax))


@triton.jit
def best_first(keys: tl.tensor, count: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Puts a short list in order, and returns it."""
    places = tl.arange(0, TILES.short_list)
    short, above = _keys_above(keys, count, TILES)
    tl.store(keys + above, short, mask=places < count)
    tl.debug_barrier()
    return load_keys(keys, count, places)


@triton.jit
def _keys_above(
    keys: tl.tensor, count: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A short list, and for each of its keys how many are higher."""
    short = load_keys(keys, count, tl.arange(0, TILES.short_list))
    above = tl.zeros_like(short).to(tl.int32)
    for start in range(0, count, TILES.rivals):
        rivals = tl.load(keys + start + tl.arange(0, TILES.rivals))
        above += tl.sum((rivals[:, None] > short[None, :]).to(tl.int32), 0)
    tl.debug_barrier()  # The list may now be written over.
    return short, above


@triton.jit
def _reach(
    keys: tl.tensor,
    count: tl.tensor,
    pivots: tl.tensor,
    softmax: Softmax,
    BY_MASS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """For each pivot, the count or mass of the keys from it up."""
    # A thread owns a column, so that nothing crosses threads before the last sum.
    COLUMNS: tl.constexpr = TILES.threads
    block = tl.arange(0, TILES.keys // COLUMNS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    reach = tl.zeros((pivots.shape[0], COLUMNS), tl.int64 if BY_MASS else tl.int32)
    for start in range(0, count, TILES.keys):
        found = load_keys(keys, count, start + block)
        within = found[None, :, :] >= pivots[:, None, None]
        if BY_MASS:
            reach += tl.sum(tl.where(within, key_mass(found, softmax)[None, :, :], 0), 1)
        else:
            reach += tl.sum(within.to(tl.int32), 1)
    return tl.sum(reach, 1)


@triton.jit
def _keep_between(
    keys: tl.tensor, count: tl.tensor, floor: tl.tensor, ceiling: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    kept = 0
    for start in range(0, count, BLOCK):
        found = load_keys(keys, count, start + tl.arange(0, BLOCK))
        tl.debug_barrier()  # A block is read whole before it is written over.
        kept = append(keys, kept, found, (found > floor) & (found < ceiling))
    close_keys(keys, kept)
    return kept
