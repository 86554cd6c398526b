"""Narrows a row down to its edge, the lowest key that the filters keep, or to a short list."""

import triton
import triton.language as tl

from atom_fast.kernels.candidates import bracket_by_sample, collect
from atom_fast.kernels.launch import condition
from atom_fast.kernels.lists import Lists
from atom_fast.kernels.ranking import HIGHEST, LOWEST, Softmax, score_floor, share
from atom_fast.kernels.selection import select, total_mass
from atom_fast.kernels.summaries import DEEPEST, deal, list_words, nucleus_depth, top_k_floor
from atom_fast.kernels.workspace import INF, Row


@triton.jit
def narrow(
    row: Row,
    lists: Lists,
    hands: tl.tensor,
    top_k: tl.tensor,
    nucleus: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a row with top-k or top-p, returns (edge, listed, short, target).

    `lists.words` then holds `listed` words, among them all that have a kept token. If `short` is
    not 0, the filters are still to be applied: `lists.keys` holds that many keys, among them all
    that are kept, and without top-k the nucleus needs the mass `target`.
    """
    target, ceiling = tl.full((), 0, tl.int64), tl.full((), HIGHEST, tl.int64)
    depth, tail = 0.0, 0.0
    if top_k == 0:
        depth, target, tail = nucleus_depth(row, nucleus, softmax, TILES.words)
        edge = _floor_at(depth, softmax)
    elif top_k <= TILES.hands // 2:
        edge = score_floor(top_k_floor(hands, top_k, softmax.top))
    else:
        edge = score_floor(_large_k_floor(row, top_k, softmax.top, TILES.words))

    # One round is usual. Another follows if the nucleus lay outside its bounds, or to list just
    # the top k after finding them among too many.
    listed, count, short = 0, 0, 0
    above = tl.full((), 0, tl.int64)
    may_sample = top_k == 0
    wants_nucleus = nucleus < 1
    again = True
    while condition(again, disable_licm=True):
        listed = list_words(row, lists.words, edge, TILES)
        if may_sample & (listed > TILES.many_words):
            edge, ceiling = bracket_by_sample(row, lists, listed, depth, tail, softmax, TILES)
            edge = tl.maximum(edge, _floor_at(depth, softmax))
        may_sample = False
        count, above = collect(row, lists, listed, edge, ceiling, softmax, TILES)
        again = False
        if top_k == 0:
            if above >= target:
                edge, ceiling, again = ceiling, tl.full((), HIGHEST, tl.int64), True
            elif (above + total_mass(lists.keys, count, softmax, TILES.keys) < target) & (
                edge > LOWEST
            ):
                depth += tl.maximum(1.0, depth / 4)
                ceiling = tl.where(ceiling < HIGHEST, edge, ceiling)
                edge, again = _floor_at(depth, softmax), True
        elif count > tl.maximum(top_k, TILES.short_list):
            edge = select(lists.keys, count, edge, top_k, softmax, False, TILES)
            again = wants_nucleus | (top_k <= TILES.short_list)

    if (count <= TILES.short_list) & (ceiling == HIGHEST):
        short = count
    elif wants_nucleus:
        if top_k > 0:
            target = share(total_mass(lists.keys, count, softmax, TILES.keys), nucleus)
        edge = select(lists.keys, count, edge, target - above, softmax, True, TILES)
    return edge, listed, short, target


@triton.jit
def min_p_floor(top: tl.tensor, gap: tl.tensor) -> tl.tensor:
    exact = top.to(tl.float64) + gap
    rounded = exact.to(tl.float32)
    rounded_down = (rounded.to(tl.float64) < exact) & (rounded > -INF)
    return score_floor(rounded) + (rounded_down.to(tl.int64) << 32)


@triton.jit(noinline=True)
def _large_k_floor(row: Row, top_k: tl.tensor, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return top_k_floor(deal(row, BLOCK, BLOCK), top_k, top)


@triton.jit
def _floor_at(depth: tl.tensor, softmax: Softmax) -> tl.tensor:
    return score_floor(tl.where(depth > DEEPEST, -INF, softmax.top - depth / softmax.scale))
