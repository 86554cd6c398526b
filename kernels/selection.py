"""Finds where a running count or mass, taken best first, reaches a target.

A round measures a few pivots against the list and keeps what lies between the two that enclose
the target. Only a short list is ever put in order. Keys are distinct, so ties cost nothing.

Shortened lists go to `spare`, which may be the list itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.lists import append, by_words
from atom_fast.kernels.ranking import HIGHEST, LOWEST, fixed, key_score, weight

_NO_KEY = tl.constexpr(LOWEST.value - 1)  # A score of -inf.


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

    `keys` and `spare` point to int64 [count]. The other arguments and the result are scalars.
    """
    while count > TILES.short_list:
        spread = (2 * tl.arange(0, TILES.pivots) + 1) * count // (2 * TILES.pivots)
        pivots = tl.load(keys + spread)
        reach = _reach(keys, count, pivots, softmax, BY_MASS, TILES)
        enough = reach >= target
        floor = tl.maximum(floor, tl.max(tl.where(enough, pivots, LOWEST)))
        ceiling = tl.min(tl.where(enough, HIGHEST, pivots))
        target -= tl.max(tl.where(enough, 0, reach))
        count = _keep_between(keys, count, spare, floor, ceiling, TILES.keys)
        keys = spare
    if BY_MASS:
        short = _best_first(keys, count, TILES)
        reach = tl.cumsum(_key_mass(short, softmax), 0)
    else:
        short, above = _keys_above(keys, count, TILES)
        reach = above + 1
    return tl.maximum(floor, tl.max(tl.where(reach >= target, short, LOWEST)))


@triton.jit
def select_top_k_and_nucleus(
    keys: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    nucleus: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Both filters for the price of one, on `count` <= short_list keys. Returns a scalar key."""
    short = _best_first(keys, count, TILES)
    masses = tl.where(tl.arange(0, TILES.short_list) < top_k, _key_mass(short, softmax), 0)
    target = share(tl.sum(masses), nucleus)
    return tl.max(tl.where(tl.cumsum(masses, 0) >= target, short, LOWEST))


@triton.jit
def share(mass: tl.tensor, nucleus: tl.tensor) -> tl.tensor:
    """The fixed-point mass that the nucleus must reach. All three are scalars."""
    return tl.maximum(tl.ceil(mass.to(tl.float64) * nucleus).to(tl.int64), 1)


@triton.jit
def mass_from(
    keys: tl.tensor, count: tl.tensor, floor: tl.tensor, softmax: Softmax, BLOCK: tl.constexpr
) -> tl.tensor:
    """The fixed-point mass, a scalar, of the keys from `floor` up, read [BLOCK] at a time."""
    masses = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        found = _load_keys(keys, count, start + tl.arange(0, BLOCK))
        masses += tl.where(found >= floor, _key_mass(found, softmax), 0)
    return tl.sum(masses)


@triton.jit
def _load_keys(keys: tl.tensor, count: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Places of any shape -> their keys, with the lowest of all past the list's end."""
    return tl.load(keys + places, mask=places < count, other=_NO_KEY)


@triton.jit
def _key_mass(keys: tl.tensor, softmax: Softmax) -> tl.tensor:
    """Keys of any shape -> their fixed-point masses."""
    return fixed(weight(key_score(keys), softmax.top, softmax.scale))


@triton.jit
def _keys_above(
    keys: tl.tensor, count: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A short list, and for each of its keys how many are higher, both [short_list]."""
    short = _load_keys(keys, count, tl.arange(0, TILES.short_list))
    above = tl.zeros_like(short).to(tl.int32)
    for start in range(0, count, TILES.rivals):
        rivals = _load_keys(keys, count, start + tl.arange(0, TILES.rivals))
        above += tl.sum((rivals[:, None] > short[None, :]).to(tl.int32), 0)
    tl.debug_barrier()  # All loads of the list come before a caller stores over it.
    return short, above


@triton.jit
def _best_first(keys: tl.tensor, count: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Sorts a short list in place, and returns it as [short_list]."""
    places = tl.arange(0, TILES.short_list)
    short, above = _keys_above(keys, count, TILES)
    tl.store(keys + above, short, mask=places < count)
    tl.debug_barrier()  # Each key is stored at its rank before other threads load it.
    return _load_keys(keys, count, places)


@triton.jit
def _reach(
    keys: tl.tensor,
    count: tl.tensor,
    pivots: tl.tensor,
    softmax: Softmax,
    BY_MASS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """For each of [n] pivots, the count or mass of the keys from it up: [n]."""
    # A thread owns a column, so that nothing crosses threads before the last sum.
    COLUMNS: tl.constexpr = TILES.short_list
    block = tl.arange(0, TILES.keys // COLUMNS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    reach = tl.zeros((pivots.shape[0], COLUMNS), tl.int64 if BY_MASS else tl.int32)
    for start in range(0, count, TILES.keys):
        found = _load_keys(keys, count, start + block)
        within = found[None, :, :] >= pivots[:, None, None]
        if BY_MASS:
            reach += tl.sum(tl.where(within, _key_mass(found, softmax)[None, :, :], 0), 1)
        else:
            reach += tl.sum(within.to(tl.int32), 1)
    return tl.sum(reach, 1)


@triton.jit
def _keep_between(
    keys: tl.tensor,
    count: tl.tensor,
    kept: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Writes to `kept` the keys strictly between two scalars, and counts them.

    Keys are read as [BLOCK / 32, 32].
    """
    total = 0
    for start in range(0, count, BLOCK):
        found = _load_keys(keys, count, start + by_words(BLOCK))
        tl.debug_barrier()  # In place, a block is read whole before it is written over.
        total = append(kept, total, found, (found > floor) & (found < ceiling))
    tl.debug_barrier()  # The shorter list is stored before the next round loads it.
    return total
