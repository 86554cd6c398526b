"""Launch 4, several programs per wide row: each measures its part of the row against the bracket.

A part is every n-th stretch of 8 words, so that the keys inside the bracket fall evenly among the
parts, on a sorted row too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.draw import speed_limits
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.outcome import read_dice
from atom_fast.kernels.ranking import (
    LOWEST,
    Softmax,
    fixed,
    key_score,
    make_key,
    min_p_floor,
    token_keys,
    weight,
)
from atom_fast.kernels.shortlist import places_after
from atom_fast.kernels.workspace import (
    WIDE,
    WORD,
    RowScratch,
    best_scores,
    double_field,
    int_field,
    long_field,
    open_row,
    word_scores,
)

STRETCH = tl.constexpr(8)
TALLIES = tl.constexpr(5)


class Parts(NamedTuple):
    """Pointers to int64 in `row.lists`, past a shortlist. The first five are [parts] tallies."""

    sizes: tl.tensor  # keys inside the bracket, listed or not
    count_above: tl.tensor
    mass_above: tl.tensor
    mass_inside: tl.tensor
    min_p_mass: tl.tensor  # from the cutoff up, if that is above the floor
    keys: tl.tensor  # [parts, room]
    room: tl.tensor  # a scalar


class Bounds(NamedTuple):
    """Scalar keys. The bracket holds its floor and not its ceiling."""

    floor: tl.tensor
    ceiling: tl.tensor
    cutoff: tl.tensor


@triton.jit
def open_parts(row: RowScratch, room: tl.tensor, TILES: tl.constexpr) -> Parts:
    first = row.lists + 2 * TILES.short_list
    N: tl.constexpr = TILES.parts
    return Parts(first, first + N, first + 2 * N, first + 3 * N, first + 4 * N, first + 5 * N, room)


@triton.jit
def read_softmax(row: RowScratch, SCALE: tl.constexpr) -> Softmax:
    scale = double_field(row.plan, SCALE).to(tl.float32)
    return Softmax(key_score(long_field(row.plan, "top")), scale)


@triton.jit
def read_bounds(row: RowScratch) -> Bounds:
    cutoff = min_p_floor(key_score(long_field(row.plan, "top")), double_field(row.plan, "min_gap"))
    return Bounds(long_field(row.plan, "floor"), long_field(row.plan, "ceiling"), cutoff)


@triton.jit
def split(
    batch: tl.tuple,
    part_room: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes a part's tallies and keys, and turns its words' `row.mass` into speed limits."""
    follow_previous_launch(OVERLAP)
    index, part = tl.program_id(0) // TILES.parts, tl.program_id(0) % TILES.parts
    row = open_row(batch, index, ALIGNED)
    if int_field(row.plan, "outcome") == WIDE:
        bounds, dice = read_bounds(row), read_dice(row)
        softmax, drawing = read_softmax(row, "nucleus_scale"), read_softmax(row, "scale")
        for start in range(0, _part_size(row, TILES), TILES.part_words):
            words = _part_words(part, start + tl.arange(0, TILES.part_words), TILES)
            limits = speed_limits(row, words, softmax.scale, drawing, dice)
            tl.debug_barrier()  # Threads may share a word, and all must load its mass first.
            tl.store(row.mass + words, limits, mask=words < row.words)
        measure_part(row, open_parts(row, part_room, TILES), part, bounds, softmax, ALIGNED, TILES)


@triton.jit
def measure_part(
    row: RowScratch,
    parts: Parts,
    part: tl.tensor,
    bounds: Bounds,
    softmax: Softmax,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Writes the scalar `part`'s tallies, and its keys inside the bracket as far as they fit.

    Only words that reach the floor are read, as [VISIT, 32]. The part lists them in its own
    words' places of `row.listed`.
    """
    # Without vector loads a thread holds a tally for each of its tokens.
    VISIT: tl.constexpr = TILES.visit if ALIGNED else TILES.visit // 2
    listed = 0
    for start in range(0, _part_size(row, TILES), TILES.part_words):
        words = _part_words(part, start + tl.arange(0, TILES.part_words), TILES)
        chosen = make_key(best_scores(row, words), words * WORD) >= bounds.floor
        places = listed + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(row.listed + _part_words(part, places, TILES), words, mask=chosen)
        listed += tl.sum(chosen.to(tl.int32))
    tl.debug_barrier()  # The words are stored before other threads load them.

    size = 0
    count_above = 0
    mass_above = _own_sums(tl.full((VISIT, WORD), 0, tl.int64), ALIGNED)
    mass_inside, min_p_mass = tl.zeros_like(mass_above), tl.full((), 0, tl.int64)
    for start in tl.range(0, listed, VISIT, disable_licm=True):
        numbers = start + tl.arange(0, VISIT)
        live = numbers < listed
        visited = tl.load(row.listed + _part_words(part, numbers, TILES), mask=live, other=0)
        scores = word_scores(row, visited, live)
        keys = token_keys(visited, scores)
        masses = fixed(weight(scores, softmax.top, softmax.scale))
        above = keys >= bounds.ceiling
        inside = (keys >= bounds.floor) & ~above
        count_above += tl.sum(above.to(tl.int32))
        mass_above += _own_sums(tl.where(above, masses, 0), ALIGNED)
        mass_inside += _own_sums(tl.where(inside, masses, 0), ALIGNED)
        if bounds.cutoff > LOWEST:
            min_p_mass += tl.sum(tl.where(keys >= bounds.cutoff, masses, 0))
        ends, new_size = places_after(size, inside)
        tl.store(parts.keys + part * parts.room + ends, keys, mask=inside & (ends < parts.room))
        size = new_size
    tl.store(parts.sizes + part, size)
    tl.store(parts.count_above + part, count_above)
    tl.store(parts.mass_above + part, tl.sum(mass_above))
    tl.store(parts.mass_inside + part, tl.sum(mass_inside))
    tl.store(parts.min_p_mass + part, min_p_mass)


@triton.jit
def _own_sums(values: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Sums [n, 32] values to [n] if aligned, where a few threads hold a word. Else they stay."""
    if ALIGNED:
        values = tl.sum(values, 1)
    return values


@triton.jit
def _part_size(row: RowScratch, TILES: tl.constexpr) -> tl.tensor:
    """The most words that a part has."""
    return tl.cdiv(row.words, STRETCH * TILES.parts) * STRETCH


@triton.jit
def _part_words(part: tl.tensor, numbers: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """[n] numbers -> the part's [n] words. The parts' order rotates, in case the row repeats."""
    turns = numbers >> 3
    return (turns * TILES.parts + ((part + turns) & (TILES.parts - 1))) * STRETCH + (numbers & 7)
