"""Decides how much of a draft is worth sending, from how such guesses have fared."""

import collections
import itertools
import operator
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

LONGEST_DRAFT = 24

_MEMORY = 0.9  # What is left of a kind's record after each new guess of that kind.
_PRIOR_GUESSES = 2
_TIMED_PASSES = 32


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


class PassCosts:
    """What a forward pass on so many tokens in all costs, in passes on one.

    It is a rule of thumb until passes are timed. Only an invariant model's are: on any other, the
    clock would choose the passes, and through their rounding the tokens.
    """

    def __init__(self, device: torch.device) -> None:
        # Reading the weights takes as long as tens of tokens on a CPU, and hundreds on a GPU.
        self._guessed = self._per_token = 1 / 32 if device.type == "cpu" else 1 / 256
        # On a CPU, torch leaves its matrix-vector product at the second token.
        self._step = 0.4 if device.type == "cpu" else 0.0
        self._timed: collections.deque[tuple[int, float]] = collections.deque(maxlen=_TIMED_PASSES)

    def __call__(self, tokens: int) -> float:
        return 1 + self._step * (tokens > 1) + self._per_token * (tokens - 1)

    def record(self, tokens: int, seconds: float) -> None:
        """Fits a line through the smallest passes. Medians ignore a pass that was interrupted, and
        as long passes are forgotten the guess returns, so that drafts get another try.
        """
        self._timed.append((tokens, seconds))
        least = min(self._timed)[0]
        base = statistics.median_low(time for count, time in self._timed if count == least)
        slopes = [(time / base - 1) / (n - least) for n, time in self._timed if n > least]
        slope = statistics.median_low([*slopes, self._guessed / (1 + self._guessed * (least - 1))])
        # A pass costs no less for more tokens, and no more than one pass for each.
        slope = min(max(slope, 0), 1 / least)
        self._step, self._per_token = 0, slope / (1 - slope * (least - 1))


def best_length(
    chances: Sequence[Sequence[float]], pass_cost: PassCosts, cost_per_guess: float = 0
) -> int:
    """The draft length that gives most tokens for its cost, given each row's guesses' chances."""
    rows = len(chances)
    reached = [itertools.accumulate(row, operator.mul) for row in chances]
    gains = list(map(sum, itertools.zip_longest(*reached, fillvalue=0.0)))
    plain = pass_cost(rows)
    best, best_rate, tokens = 0, rows / plain, float(rows)
    for length, gain in enumerate(gains, 1):
        tokens += gain
        cost = pass_cost(rows * (length + 1)) + length * cost_per_guess
        # The guesses after a doubtful first one can as well be sent with the next pass.
        can_wait = gains[0] / rows < 1 - plain / cost
        if tokens / cost > best_rate and not can_wait:
            best, best_rate = length, tokens / cost
    return best
