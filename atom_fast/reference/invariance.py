"""The operations of `invariant`, to the bit. They take and give float32, and a narrower type is
that result rounded to nearest. All but the products work in float64.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from atom_fast.reference import head
from atom_fast.reference.head import SUMS, Floats

Doubles = NDArray[np.float64]

MASKED = -8192
RUN_OF_KEYS = 32

_TAYLOR = [1 / math.factorial(power) for power in range(13)]
_TAIL_FIT = [
    *(-0.008941883464233, 0.04657111713511, -0.08210847145186, 0.03906180031448),
    *(0.01655408339, -0.007102637719401, 0.0656874042744, 0.05422879215776),
    *(0.08342440411182, 0.09312113069416, 0.09977004485156, 0.09973421557146),
]
_PARTS_OF_QUARTER_TURN = "0x1.921fb54p0", "0x1.10b461p-30", "0x1.a62633145c06ep-58"


def linear(hidden: Floats, weight: Floats, bias: Floats | None = None) -> Floats:
    """The output head's product. `Conv1D` is the same with its weight transposed."""
    return head.logits(hidden, weight, bias)


def attend(
    query: Floats,
    keys: Floats,
    values: Floats,
    mask: Floats | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Floats:
    """One query `[size]` over `[keys, size]`. The mask is added, and hides a key at `MASKED`."""
    shifts = np.zeros(len(keys), np.float32) if mask is None else mask
    seen = ~(shifts <= MASKED)
    keys, values, shifts = keys[seen], values[seen], shifts[seen]
    if not len(keys):
        return np.zeros(values.shape[1], np.float32)
    scores = linear(query[None], keys)[0].astype(np.float64) * scale
    if softcap is not None:
        scores = (1 - 2 / (1 + _exp(2 * (scores / softcap)))) * softcap
    scores += shifts
    weights = _exp(np.maximum(scores - scores.max(), -60)).astype(np.float32)
    total = np.zeros(values.shape[1])
    for start in range(0, len(keys), RUN_OF_KEYS):
        sums = np.zeros(values.shape[1], np.float32)
        for key in range(start, min(start + RUN_OF_KEYS, len(keys))):
            sums = head.fused(values[key], weights[key], sums)
        total += sums
    return (total * (1 / _sum(weights.astype(np.float64)))).astype(np.float32)


def normalize(
    row: Floats,
    weight: Floats | None,
    bias: Floats | None,
    epsilon: float,
    offset: float = 0.0,
    centres: bool = False,
) -> Floats:
    """RMS norm, or layer norm if it centres. Gemma's offset is 1."""
    x = row.astype(np.float64)
    mean = _sum(x) / len(x) if centres else 0.0
    padded = np.pad(x, (0, -len(x) % SUMS), constant_values=float(np.float32(mean)))
    unit = (x - mean) * (1 / np.sqrt(_sum((padded - mean) ** 2) / len(x) + epsilon))
    unit *= (1 if weight is None else weight.astype(np.float64)) + offset
    return np.asarray(unit if bias is None else unit + bias, np.float32)


def rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Along the last axis. Items beyond the width of the angles stay."""
    turned = cos.shape[-1]
    low, high = np.split(x[..., :turned].astype(np.float64), 2, axis=-1)
    mixed = np.concatenate([low, high], -1) * cos + np.concatenate([-high, low], -1) * sin
    return np.concatenate([mixed.astype(np.float32), x[..., turned:]], -1)


def _in_float64(function: Callable[[Doubles], Doubles]) -> Callable[[Floats], Floats]:
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


@_in_float64
def silu(x: Doubles) -> Doubles:
    return x / (1 + _exp(-x))


@_in_float64
def gelu(x: Doubles) -> Doubles:
    t = 4 / (4 + abs(x))
    tail = _exp(x * x * -0.5) * t * _polynomial(_TAIL_FIT, t)
    return x * np.where(x < 0, tail, 1 - tail)


@_in_float64
def tanh_gelu(x: Doubles) -> Doubles:
    return x / (1 + _exp(-(x + x * x * x * 0.044715) * 1.5957691216057308))


@_in_float64
def quick_gelu(x: Doubles) -> Doubles:
    return x / (1 + _exp(-x * 1.702))


@_in_float64
def cos(x: Doubles) -> Doubles:
    return _sine(x, 1)


@_in_float64
def sin(x: Doubles) -> Doubles:
    return _sine(x, 0)


def _sine(x: Doubles, quarters: int) -> Doubles:
    turns = np.rint(x * (2 / math.pi))
    for part in _PARTS_OF_QUARTER_TURN:
        x = x - turns * float.fromhex(part)
    terms = [each * (-1) ** (power // 2) for power, each in enumerate(_TAYLOR)]
    quarter = (turns + quarters) % 4
    even, odd = _polynomial(terms[::-2], x * x), _polynomial(terms[-2::-2], x * x) * x
    return np.where(quarter % 2, even, odd) * np.where(quarter < 2, 1, -1)


def _exp(x: Doubles) -> Doubles:
    x = x.clip(-700, 700)
    whole = np.rint(x * 1.4426950408889634)
    series = _polynomial(_TAYLOR[9::-1], x - whole * 0.6931471805599453)
    return np.ldexp(series, np.nan_to_num(whole).astype(np.int32))


def _polynomial(terms: Sequence[float], x: Doubles) -> Doubles:
    return np.asarray(np.polyval(terms, x), np.float64)


def _sum(terms: Doubles) -> float:
    """Sixteen running sums by position, folded in halves."""
    sums = np.pad(terms, (0, -len(terms) % SUMS)).reshape(-1, SUMS).cumsum(0)[-1]
    while half := len(sums) // 2:
        sums = sums[:half] + sums[half:]
    return float(sums[0])
