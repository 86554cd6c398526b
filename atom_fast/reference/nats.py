"""Each position's negative log-likelihood, a row at a time in float64."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

IGNORED = -100


def token_nats(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """float32 `-log softmax(logits)[target]` for logits `[..., V]` and targets `[...]`."""
    nats = torch.zeros(targets.shape, dtype=torch.float64)
    for position, target, logs in log_softmax_rows(logits, targets):
        nats[position] -= logs[target]
    return nats.float().to(logits.device)


def log_softmax_rows(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1.0
) -> Iterator[tuple[tuple[int, ...], int, NDArray[np.float64]]]:
    """Each position that is not ignored, its target, and every token's log-probability there."""
    for position in np.ndindex(*targets.shape):
        target = int(targets[position])
        if target == IGNORED:
            continue
        row = logits[position].detach().cpu().double().numpy()
        if not 0 <= target < len(row):
            raise ValueError(f"target {target} is outside a vocabulary of {len(row)}")
        # A NaN, a +inf, or nothing but -inf leaves no distribution, and the gaps then hold a NaN.
        with np.errstate(all="ignore"):
            gaps = row - row.max()
            gaps /= temperature
            gaps -= np.log(np.exp(gaps).sum())
        yield position, target, gaps
