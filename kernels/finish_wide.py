"""Launch 5, one program per wide row: selects the edge inside the bracket, draws, and records."""

import triton
import triton.language as tl

from atom_fast.kernels.bracket import above_all, bracket
from atom_fast.kernels.draw import kept_scores, list_words_from, race_limited_words, race_tokens
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.outcome import deliver, keep_distribution, needs_total, read_position
from atom_fast.kernels.ranking import LOWEST, Softmax, fixed, share, weight
from atom_fast.kernels.selection import Lists, select
from atom_fast.kernels.split import (
    Bounds,
    Parts,
    measure_part,
    open_parts,
    read_bounds,
    read_softmax,
)
from atom_fast.kernels.workspace import (
    DRAW,
    WIDE,
    RowScratch,
    double_field,
    int_field,
    listed_words,
    long_field,
    open_row,
)
from atom_fast.kernels.xtc import draw_mixture, has_xtc

_MOST_TURNS = tl.constexpr(44)  # For each filter. 41 thirds leave one of 2^64 keys.


@triton.jit
def finish_wide(
    batch: tl.tuple,
    outputs: tl.tuple,
    tables: tl.tuple,
    part_room: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`deliver` describes the tables and outputs."""
    follow_previous_launch(OVERLAP)
    row = open_row(batch, tl.program_id(0), ALIGNED)
    if int_field(row.plan, "outcome") == WIDE:
        parts = open_parts(row, part_room, TILES)
        edge, total = _find_edge(row, parts, read_softmax(row, "nucleus_scale"), TILES)
        cutoff, softmax = read_bounds(row).cutoff, read_softmax(row, "scale")
        if cutoff > edge:
            edge, total = cutoff, _tally(parts.min_p_mass, TILES)
        position = read_position(row)
        if has_xtc(row):
            total = tl.where(edge > LOWEST, total, long_field(row.plan, "whole"))
            judge = read_softmax(row, "nucleus_scale")
            token, logprob = draw_mixture(row, edge, total, judge, position.dice, TILES)
        else:
            if needs_total(outputs) & (softmax.scale != read_softmax(row, "nucleus_scale").scale):
                total = _mass_from(row, edge, softmax, TILES)
            leader = race_limited_words(row, edge, softmax, position.dice, TILES)
            token, score = race_tokens(leader, softmax, position.dice)
            logprob = keep_distribution(row, edge, total, score, softmax)
        deliver(row, tables, outputs, position, tl.full((), DRAW, tl.int32), token, logprob)


@triton.jit
def _find_edge(
    row: RowScratch, parts: Parts, softmax: Softmax, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest key that top-k and then top-p keep, and the mass from it up: two scalars.

    One turn of the loop for each filter is usual. If the bracket misses the edge or holds too
    many keys, this program measures the row again by itself: against a new guess for the second
    filter, and otherwise against the middle third of the keys from `low` to `high`, where the
    edge is known to lie. That ends after at most 37 passes for each filter.
    """
    target = long_field(row.plan, "target")
    by_mass = int_field(row.plan, "top_k") == 0
    floor, ceiling = long_field(row.plan, "floor"), long_field(row.plan, "ceiling")
    low, high = tl.full((), LOWEST, tl.int64), above_all(softmax)
    total = tl.full((), 0, tl.int64)
    searching = ~by_mass | (double_field(row.plan, "nucleus") < 1)
    guessed = True
    intact = True
    if by_mass & _is_cut_first(row, low):
        target = share(_tally(parts.min_p_mass, TILES), double_field(row.plan, "nucleus"))
        guessed = False
    # Out of a `while`, Triton 3.6 hoists more than the registers hold.
    for _ in tl.range(2 * _MOST_TURNS, disable_licm=True):
        if searching:
            sizes = tl.load(parts.sizes + tl.arange(0, TILES.parts)).to(tl.int32)
            count, mass = _tally(parts.count_above, TILES), _tally(parts.mass_above, TILES)
            above = tl.where(by_mass, mass, count)
            inside = tl.where(by_mass, _tally(parts.mass_inside, TILES), tl.sum(sizes))
            is_over, is_under = above >= target, (above + inside < target) & (floor > LOWEST)
            if intact & ~is_over & ~is_under & (tl.max(sizes) <= parts.room):
                intact = 2 * tl.max(sizes) <= parts.room
                starts = parts.keys + tl.arange(0, TILES.parts) * parts.room
                spare = starts + tl.where(intact, parts.room // 2, 0)
                lists = Lists(starts, sizes, count, mass)
                low, total = select(lists, spare, row.lists, by_mass, target, softmax, TILES)
                if ~by_mass & _is_cut_first(row, low):
                    total = _tally(parts.min_p_mass, TILES)
                nucleus = double_field(row.plan, "nucleus")
                searching = ~by_mass & (nucleus < 1)
                by_mass = True
                target = share(total, nucleus)
                guessed = False
                high = above_all(softmax)
            else:
                if guessed:
                    low = tl.maximum(
                        low, tl.where(is_over, ceiling, tl.where(is_under, low, floor))
                    )
                    high = tl.minimum(
                        high, tl.where(is_under, floor, tl.where(is_over, high, ceiling))
                    )
                    floor, ceiling = _middle_third(low, high, parts.room)
                else:
                    tl.debug_barrier()  # The sample is stored over the tallies, once loaded.
                    whole = long_field(row.plan, "whole")
                    floor, ceiling = bracket(row, by_mass, target, whole, softmax, TILES)
                guessed = True
                intact = True
                trial = Bounds(floor, ceiling, read_bounds(row).cutoff)
                for part in tl.range(TILES.parts, disable_licm=True):
                    measure_part(row, parts, part, trial, softmax, False, TILES)
            tl.debug_barrier()  # A turn's loads and stores all come before the next one's.
    return low, total


@triton.jit
def _is_cut_first(row: RowScratch, edge: tl.tensor) -> tl.tensor:
    """Whether top-p takes its share of what min-p leaves, and that is less than from `edge` up."""
    return (int_field(row.plan, "min_p_first") != 0) & (read_bounds(row).cutoff > edge)


@triton.jit
def _mass_from(
    row: RowScratch, edge: tl.tensor, softmax: Softmax, TILES: tl.constexpr
) -> tl.tensor:
    """The fixed-point mass of the keys from `edge` up. This program reads their words by itself."""
    listed, total = list_words_from(row, edge, TILES), tl.full((), 0, tl.int64)
    for start in tl.range(0, listed, TILES.visit // 2, disable_licm=True):
        words, scores = listed_words(row, listed, start, TILES.visit // 2)
        total += tl.sum(fixed(weight(kept_scores(words, scores, edge), softmax.top, softmax.scale)))
    tl.debug_barrier()  # The words are loaded before the race lists its own.
    return total


@triton.jit
def _tally(by_part: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(by_part + tl.arange(0, TILES.parts)))


@triton.jit
def _middle_third(low: tl.tensor, high: tl.tensor, room: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a range of keys, or all of it once it must fit a list. All are scalars."""
    half = (high >> 1) - (low >> 1)  # The whole width may not fit an int64.
    third = tl.where(half < room // 2, 0, half // 3 * 2)
    return low + third, high - third
