"""Counts where the fast paths give what the references give."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from atom_fast.sampling import Sampler

# These features go through logarithms, sines or roots, whose last bit varies with the library.
_ROUNDED_COLUMNS = [294, 298, 299, 301]
_ROUNDING = 5e-7


def matching_packets(found: Iterable[Any], expected: Sequence[Any]) -> tuple[int, int]:
    """Returns how many packets match, and how many there are in the longer list."""
    packets = list(found)
    same = sum(map(_same_packet, packets, expected))
    return same, max(len(packets), len(expected))


def _same_packet(found: Any, expected: Any) -> bool:
    fields = ("payload", "start", "end", "boundary", "level")
    if any(getattr(found, name) != getattr(expected, name) for name in fields):
        return False
    difference = (found.features - expected.features).abs()
    difference[_ROUNDED_COLUMNS] -= _ROUNDING
    return bool((difference <= 0).all())


def matching_tokens(
    reference: Sampler,
    logits: Sequence[torch.Tensor],
    tokens: Sequence[torch.Tensor],
    bitmask: torch.Tensor | None = None,
) -> tuple[int, int]:
    """Replays the steps on `reference`. It follows `tokens`, so one slip counts only once."""
    same = total = 0
    for step_logits, drawn in zip(logits, tokens, strict=True):
        same += int((reference.step(step_logits.cpu(), bitmask) == drawn.cpu()).sum())
        total += len(drawn)
        reference.rollback(1)
        reference.accept(drawn.cpu())
    return same, total
