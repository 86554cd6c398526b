"""The sampler's random numbers. Seeded tokens depend on every bit of this file."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


def philox(counter: list[ArrayLike], seed: int) -> list[NDArray[np.uint64]]:
    """Philox4x32-10 (Salmon et al., 2011): four 32-bit words from a counter of four."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    key_low, key_high = np.uint64(seed) & _LOW, np.uint64(seed) >> _HALF
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (right >> _HALF) ^ b ^ key_low, (left >> _HALF) ^ d ^ key_high
        b, d = right & _LOW, left & _LOW
        key_low = (key_low + np.uint64(0x9E3779B9)) & _LOW
        key_high = (key_high + np.uint64(0xBB67AE85)) & _LOW
    return [a, b, c, d]


def waits_from_bits(coarse: ArrayLike, fine: ArrayLike) -> NDArray[np.float64]:
    """Exponential waiting times from two random 32-bit words each. Never 0, inf or NaN.

    Short waits decide whether a rare token wins, so they come from the uniform's small end, where
    a float32 has room for 62 random bits. The uniform is the same float32 on every backend.
    """
    high, low = ((np.asarray(bits) >> 1).astype(np.float32) for bits in (coarse, fine))
    uniform = high * np.float32(2.0**-31) + (low + np.float32(0.5)) * np.float32(2.0**-62)
    below_one = np.minimum(uniform, np.float32(1 - 2.0**-24))
    return np.asarray(-np.log1p(-below_one.astype(np.float64)))


def waits(runners: ArrayLike, seed: int, stream: int, step: int) -> NDArray[np.float64]:
    """One wait for each runner: word w runs as number 2w, and token t as number 2t + 1."""
    coarse, fine, _, _ = philox([runners, step & 0xFFFFFFFF, step >> 32, stream], seed)
    return waits_from_bits(coarse, fine)
