"""The twin of atom_fast.reference.noise."""

from typing import NamedTuple

import triton
import triton.language as tl


class Dice(NamedTuple):
    seed: tl.tensor
    stream: tl.tensor
    step: tl.tensor


@triton.jit
def waits_from_bits(coarse: tl.tensor, fine: tl.tensor) -> tl.tensor:
    """Two uint32 tensors of one shape -> float32 waits of that shape."""
    high = (coarse >> 1).to(tl.int32).to(tl.float32)
    low = (fine >> 1).to(tl.int32).to(tl.float32)
    uniform = tl.minimum(high * 2.0**-31 + (low + 0.5) * 2.0**-62, 1 - 2.0**-24)
    # 1 - u would lose a small u, and Triton has no portable log1p.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def waits(runners: tl.tensor, dice: Dice) -> tl.tensor:
    """int32 runners of any shape -> their float32 waits. `dice` holds scalars."""
    step_low, step_high = dice.step.to(tl.int32), (dice.step >> 32).to(tl.int32)
    coarse, fine, _, _ = tl.philox(dice.seed, runners, step_low, step_high, dice.stream)
    return waits_from_bits(coarse, fine)
