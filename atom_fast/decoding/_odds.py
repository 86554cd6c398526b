"""Decides how much of a draft is worth sending, from how such guesses have fared.

It counts passes and never reads a clock, so that the same call makes the same passes each time.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

LONGEST_DRAFT = 24

_MEMORY = 0.9  # What is left of a kind's record after each new guess of that kind.
_PRIOR_GUESSES = 2


class Kind(NamedTuple):
    """Guesses that fare alike, and the chance of one being right before any was seen."""

    name: Hashable
    prior: float


class Guess(NamedTuple):
    token: int
    kind: Kind


class Odds:
    """One row's record."""

    def __init__(self) -> None:
        self._records: dict[Kind, tuple[float, float]] = {}

    def chance(self, kind: Kind) -> float:
        right, made = self._records.get(kind, (0, 0))
        return (right + _PRIOR_GUESSES * kind.prior) / (made + _PRIOR_GUESSES)

    def learn(self, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """The first guess is judged even if it was never sent, so learning takes no pass."""
        for (guess, kind), token in zip(guesses, tokens, strict=False):
            right, made = self._records.get(kind, (0, 0))
            self._records[kind] = _MEMORY * right + (guess == token), _MEMORY * made + 1
            if guess != token:
                return


def pass_cost(tokens: int, device: torch.device) -> float:
    """Of a forward pass on so many tokens in all, in passes on one."""
    if device.type != "cpu":
        return 1 + tokens / 200  # Reading the weights takes as long as some hundreds of tokens.
    # A second token turns each matrix-vector product into a slower matrix product. The figures
    # are SmolLM2-135M's on two cores of an AMD EPYC.
    return 1 if tokens == 1 else 1.45 + 0.025 * max(tokens - 4, 0)


def best_length(
    chances: Sequence[Sequence[float]], device: torch.device, cost_per_guess: float = 0
) -> int:
    """The draft length that gives most tokens for its cost, given each row's guesses' chances."""
    rows = len(chances)
    reached = [itertools.accumulate(row, operator.mul) for row in chances]
    gains = list(map(sum, itertools.zip_longest(*reached, fillvalue=0.0)))
    plain = pass_cost(rows, device)
    best, best_rate, tokens = 0, rows / plain, float(rows)
    for length, gain in enumerate(gains, 1):
        tokens += gain
        cost = pass_cost(rows * (length + 1), device) + length * cost_per_guess
        # The guesses after a doubtful first one can as well be sent with the next pass.
        can_wait = gains[0] / rows < 1 - plain / cost
        if tokens / cost > best_rate and not can_wait:
            best, best_rate = length, tokens / cost
    return best
