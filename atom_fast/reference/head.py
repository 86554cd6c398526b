"""An output head's logits, to the bit. `step_from_hidden` is a plain step on these."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SUMS = 16


@np.errstate(all="ignore")
def logits(
    hidden: Floats,
    weight: Floats,
    bias: Floats | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Floats:
    """`[rows, vocab]` from `[rows, width]` and `[vocab, width]`. Every operation is in float32.

    Column j goes to running sum j % 16 with one rounding, and the sums are then folded in halves.
    """
    padding = (0, 0), (0, -hidden.shape[1] % SUMS)
    states, rows = np.pad(hidden, padding)[:, None], np.pad(weight, padding)[None]
    sums = np.zeros((len(hidden), len(weight), SUMS), np.float32)
    for first in range(0, rows.shape[2], SUMS):
        sums = fused(states[..., first : first + SUMS], rows[..., first : first + SUMS], sums)
    while (half := sums.shape[2] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    scaled: Floats = (sums[..., 0] if bias is None else sums[..., 0] + bias) * np.float32(scale)
    return scaled if softcap is None else tanh(scaled / np.float32(softcap)) * np.float32(softcap)


def fused(a: Floats, b: Floats, c: Floats) -> Floats:
    """`a * b + c`, rounded once."""
    product = a.astype(np.float64) * b  # This is exact.
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    # An inexact total takes its odd neighbour, which can never pass for a tie between two floats.
    must_move = (np.abs(lost) > 0) & (total.view(np.int64) % 2 == 0)
    moved = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where(must_move, moved, total).astype(np.float32)


def tanh(x: Floats) -> Floats:
    """Within 2**-20: a Pade fit at a sixteenth of x, and then four doublings of the angle."""
    y = x.clip(-10, 10) / 16
    square = y * y
    t: Floats = y * ((square + 105) * square + 945) / ((15 * square + 420) * square + 945)
    for _ in range(4):
        t = (t + t) / (t * t + 1)
    return t
