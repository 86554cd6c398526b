"""DRY: a token that would extend a repeat loses more, the longer that repeat is."""

import numpy as np

from atom_fast._contract.packing import MOST_DRY_LOSS
from atom_fast._contract.params import SamplingParams


def losses(params: SamplingParams, history: list[int]) -> dict[int, np.float32]:
    if not np.float32(params.dry_multiplier):
        return {}
    window, breakers = history[-params.dry_window :], set(params.dry_breakers or ())
    backwards = window[::-1]
    unbroken = next((at for at, token in enumerate(backwards) if token in breakers), len(window))
    longest: dict[int, int] = {}
    for distance in range(1, len(window)):
        length, most = 0, min(unbroken, len(window) - distance)
        while length < most and backwards[length] == backwards[distance + length]:
            length += 1
        follower = backwards[distance - 1]
        if length >= params.dry_allowed_length and follower not in breakers:
            longest[follower] = max(length, longest.get(follower, 0))
    return {token: _loss(params, length) for token, length in longest.items()}


def _loss(params: SamplingParams, length: int) -> np.float32:
    """By repeated squaring in float64, which unlike `pow` has the same bits everywhere."""
    loss, square = float(np.float32(params.dry_multiplier)), float(np.float32(params.dry_base))
    power = length - params.dry_allowed_length
    while power:
        loss *= square if power % 2 else 1
        square, power = square * square, power // 2
    return np.float32(min(loss, MOST_DRY_LOSS))
