"""Order and mass, in forms that do not depend on how a tensor is spread over threads.

A key is one int64 that sorts as the sampler ranks: by score, then by lower id.

    63            32 31             0
    [ ordered score ][ 2^31 - 1 - id ]
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast.kernels.workspace import WORD

_LAST_ID = tl.constexpr(2**31 - 1)

# The key below every finite score and above -inf, and the key above all.
LOWEST = tl.constexpr(-0x7F800000 << 32)
HIGHEST = tl.constexpr(2**63 - 1)
NO_KEY = tl.constexpr(LOWEST.value - 1)  # A score of -inf.

# Masses are summed as integers, which is exact in any order. A weight is at most 1, and 2^20 of
# them must fit in an int64.
UNIT = tl.constexpr(2.0**42)
LN_2 = tl.constexpr(0.6931471805599453)


class Softmax(NamedTuple):
    top: tl.tensor
    scale: tl.tensor


@triton.jit
def make_key(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """float32 scores and int32 tokens, broadcast to one shape -> int64 keys."""
    bits = (score + 0.0).to(tl.int32, bitcast=True)  # Adding 0 turns -0 into +0.
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered.to(tl.int64) << 32) | (token ^ _LAST_ID).to(tl.uint32).to(tl.int64)


@triton.jit
def token_keys(words: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """[n] words and their [n, 32] scores -> their [n, 32] keys."""
    return make_key(scores, words[:, None] * WORD + tl.arange(0, WORD)[None, :])


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    """Keys of any shape -> their float32 scores."""
    ordered = (key >> 32).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    """Keys of any shape -> their int32 tokens."""
    return key.to(tl.int32) ^ _LAST_ID


@triton.jit
def score_floor(score: tl.tensor) -> tl.tensor:
    """The scalar key that every finite score from `score` up reaches, whatever its id."""
    return tl.maximum(make_key(score, tl.full((), _LAST_ID, tl.int32)), LOWEST)


@triton.jit
def min_p_floor(top: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The lowest key whose score is at least `top + gap`. All three are scalars."""
    exact = top.to(tl.float64) + gap
    rounded = exact.to(tl.float32)
    rounded_down = (rounded.to(tl.float64) < exact) & (rounded > float("-inf"))
    return score_floor(rounded) + (rounded_down.to(tl.int64) << 32)


@triton.jit
def weight(score: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Scores of any shape -> their weights. `top` is broadcast, and `scale` is a scalar."""
    return tl.exp2((score - top) * scale)


@triton.jit
def fixed(mass: tl.tensor) -> tl.tensor:
    """float32 masses of any shape -> int64, in units of 1 / UNIT."""
    return (mass * UNIT + 0.5).to(tl.int64)


@triton.jit
def key_mass(keys: tl.tensor, softmax: Softmax) -> tl.tensor:
    """Keys of any shape -> their fixed-point masses."""
    return fixed(weight(key_score(keys), softmax.top, softmax.scale))


@triton.jit
def share(mass: tl.tensor, nucleus: tl.tensor) -> tl.tensor:
    """The fixed-point mass that the nucleus must reach. All three are scalars."""
    return tl.maximum(tl.ceil(mass.to(tl.float64) * nucleus).to(tl.int64), 1)


@triton.jit
def word_sums(weights: tl.tensor) -> tl.tensor:
    """Sums [n, 32] to [n] in pairs, so that aligned and strided rows round alike."""
    for _ in tl.static_range(5):
        weights = tl.sum(tl.reshape(weights, (weights.shape[0], weights.shape[1] // 2, 2)), 2)
    return tl.reshape(weights, (weights.shape[0],))
