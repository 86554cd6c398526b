"""Order and mass, in forms that do not depend on how a tensor is spread over threads.

A key is one int64 that sorts as the sampler ranks: by score, then by lower id.

    63            32 31             0
    [ ordered score ][ 2^31 - 1 - id ]
"""

from typing import NamedTuple

import triton
import triton.language as tl

_LAST_ID = tl.constexpr(2**31 - 1)

LOWEST = tl.constexpr(-0x7F800000 << 32)  # below every finite score, and above -inf
NO_KEY = tl.constexpr(LOWEST.value - 1)  # a score of -inf
HIGHEST = tl.constexpr(2**63 - 1)

# Masses are summed as integers, which is exact in any order. A weight is at most 1, and 2^20 of
# them must fit in an int64.
UNIT = tl.constexpr(2.0**42)


class Softmax(NamedTuple):
    top: tl.tensor
    scale: tl.tensor


@triton.jit
def to_ordered(score: tl.tensor) -> tl.tensor:
    bits = (score + 0.0).to(tl.int32, bitcast=True)  # Adding 0 turns -0 into +0.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_ordered(ordered: tl.tensor) -> tl.tensor:
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def make_key(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (to_ordered(score).to(tl.int64) << 32) | (token ^ _LAST_ID).to(tl.uint32).to(tl.int64)


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    return from_ordered((key >> 32).to(tl.int32))


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    return key.to(tl.int32) ^ _LAST_ID


@triton.jit
def score_floor(score: tl.tensor) -> tl.tensor:
    """The key that every finite score from `score` up reaches, whatever its id."""
    return tl.maximum(make_key(score, tl.full((), _LAST_ID, tl.int32)), LOWEST)


@triton.jit
def reaches(score: tl.tensor, token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """`make_key(score, token) >= key`, in fewer instructions."""
    return score >= tl.where(token <= key_token(key), key_score(key), key_score(key + (1 << 32)))


@triton.jit
def weight(score: tl.tensor, softmax: Softmax) -> tl.tensor:
    return tl.exp2((score - softmax.top) * softmax.scale)


@triton.jit
def fixed(mass: tl.tensor) -> tl.tensor:
    return (mass * UNIT + 0.5).to(tl.int64)


@triton.jit
def share(mass: tl.tensor, nucleus: tl.tensor) -> tl.tensor:
    """How much of a fixed-point mass the nucleus needs."""
    return tl.maximum(tl.ceil(mass.to(tl.float64) * nucleus).to(tl.int64), 1)


@triton.jit
def word_sums(weights: tl.tensor) -> tl.tensor:
    """Sums [n, 32] to [n] in pairs, so that aligned and strided rows round alike."""
    for _ in tl.static_range(5):
        weights = tl.sum(tl.reshape(weights, (weights.shape[0], weights.shape[1] // 2, 2)), 2)
    return tl.reshape(weights, (weights.shape[0],))
