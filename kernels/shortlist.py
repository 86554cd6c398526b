"""A list of keys that is short enough to compare each with all the others.

It is made of int64 pairs, a key and its measure. One sum of measures gives a count and a mass:

    63      53 52                 0
    [ count  ][ fixed-point mass  ]
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.ranking import NO_KEY, Softmax, key_mass
from atom_fast.kernels.workspace import WORD, bits_below, count_bits

_MASS_BITS = tl.constexpr(53)
_ONE_KEY = tl.constexpr(1 << _MASS_BITS.value)


class Ranked(NamedTuple):
    """Keys in no order, and for each the count and the mass of the keys from it up."""

    keys: tl.tensor
    counts: tl.tensor
    masses: tl.tensor


@triton.jit
def put(
    shortlist: tl.tensor, places: tl.tensor, keys: tl.tensor, live: tl.tensor, softmax: Softmax
) -> None:
    """Places, keys and flags have one shape."""
    pointers = shortlist + 2 * places
    tl.store(pointers, keys, mask=live)
    tl.store(pointers + 1, key_mass(keys, softmax) + _ONE_KEY, mask=live)


@triton.jit
def places_after(count: tl.tensor, chosen: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[n, 32] flags -> their [n, 32] places at the end of a list, and its new scalar length."""
    lanes = tl.arange(0, WORD)[None, :]
    bits = tl.sum(tl.where(chosen, 1 << (lanes & 3), 0) << (lanes & 28), 1)
    sizes = count_bits(bits)
    starts = count + tl.cumsum(sizes, 0) - sizes
    return starts[:, None] + bits_below(bits[:, None], lanes), count + tl.sum(sizes)


@triton.jit
def append(
    shortlist: tl.tensor, count: tl.tensor, keys: tl.tensor, floor: tl.tensor, softmax: Softmax
) -> tl.tensor:
    """Adds those of [n, 32] keys that reach `floor`, and returns the new length, a scalar."""
    places, count = places_after(count, keys >= floor)
    put(shortlist, places, keys, keys >= floor, softmax)
    return count


@triton.jit
def rank(shortlist: tl.tensor, count: tl.tensor, stride: tl.tensor, TILES: tl.constexpr) -> Ranked:
    """Ranks `count` <= short_list keys that lie `stride` apart. The results are [short_list]."""
    places = tl.arange(0, TILES.short_list)
    keys = tl.load(shortlist + 2 * places * stride, mask=places < count, other=NO_KEY)
    reach = tl.zeros_like(keys)
    for start in range(0, count, TILES.rivals):
        others = start + tl.arange(0, TILES.rivals)
        rivals = tl.load(shortlist + 2 * others * stride, mask=others < count, other=NO_KEY)
        measures = tl.load(shortlist + 2 * others * stride + 1, mask=others < count, other=0)
        reach += tl.sum(tl.where(rivals[:, None] >= keys[None, :], measures[:, None], 0), 0)
    return Ranked(keys, (reach >> _MASS_BITS).to(tl.int32), reach & (_ONE_KEY - 1))
