"""DRY, for `edits`. Every token of its window counts as edited, and so has a place in the lists.

`longest` points to an int32 for each edit, zero at first: one more than the token's longest repeat.
"""

import triton
import triton.language as tl

from atom_fast.kernels.workspace import RowScratch, double_field, edit_places, int_field

_BREAKER = tl.constexpr(2**31 - 1)  # In `longest`.
_STEPS_AT_ONCE = tl.constexpr(4)


@triton.jit
def measure_repeats(
    row: RowScratch,
    header: tl.tensor,
    entries: tl.tensor,
    end: tl.tensor,
    size: tl.tensor,
    longest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The window is the `size` tokens before the pointer `end`. [BLOCK] are matched at a time."""
    last = int_field(header, "breakers_end")
    for start in range(int_field(header, "end_tag_end"), last, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        tokens = tl.load(entries + 2 * numbers, mask=numbers < last, other=0)
        places, _, is_edited = edit_places(row, tokens, numbers < last)
        tl.store(longest + places, _BREAKER, mask=is_edited)
    tl.debug_barrier()  # The breakers are marked before other threads look for them.

    most = tl.minimum(int_field(header, "dry_longest"), size)
    for start in range(0, most, BLOCK):
        backs = start + tl.arange(0, BLOCK)
        live = backs < most
        places, _, _ = edit_places(row, tl.load(end - 1 - backs, mask=live, other=0), live)
        breaks = tl.load(longest + places, mask=live, other=0) == _BREAKER
        most = tl.min(tl.where(breaks, backs, most))
    tl.debug_barrier()  # The marks are loaded before lengths land among them.

    least = int_field(header, "dry_allowed_length")
    for start in range(1, tl.where(most >= least, size, 0), BLOCK):
        distances = start + tl.arange(0, BLOCK)
        lengths = _match_lengths(end, distances, tl.minimum(most, size - distances))
        repeats = (distances < size) & (lengths >= least)
        places, _, _ = edit_places(row, tl.load(end - distances, mask=repeats, other=0), repeats)
        tl.atomic_max(longest + places, lengths + 1, mask=repeats, sem="relaxed")


@triton.jit
def _match_lengths(end: tl.tensor, distances: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """[n] distances -> how many of the last tokens were the same that far back, up to a limit."""
    lengths, back = tl.zeros_like(distances), 0
    while tl.max(((lengths == back) & (back < limits)).to(tl.int32)) > 0:
        for _ in tl.static_range(_STEPS_AT_ONCE):
            live = back < limits
            own = tl.load(end - 1 - back + 0 * distances, mask=live, other=0)
            earlier = tl.load(end - 1 - back - distances, mask=live, other=-1)
            lengths += ((lengths == back) & (earlier == own)).to(tl.int32)
            back += 1
    return lengths


@triton.jit
def lowered(header: tl.tensor, scores: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """[n] scores and their values of `longest` -> the scores, less the reference's losses."""
    repeats = (longest > 0) & (longest != _BREAKER)
    powers = tl.where(repeats, longest - 1 - int_field(header, "dry_allowed_length"), 0)
    losses = tl.zeros(scores.shape, tl.float64) + double_field(header, "dry_multiplier")
    square, highest = double_field(header, "dry_base"), tl.max(powers)
    while highest > 0:
        losses = tl.where(powers % 2 == 1, losses * square, losses)
        square, powers, highest = square * square, powers >> 1, highest >> 1
    # Rounding keeps the order, so the cap may come after it.
    return tl.where(repeats, scores - tl.minimum(losses.to(tl.float32), 1e38), scores)
