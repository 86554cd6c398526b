"""Each position's negative log-likelihood, a row at a time in float64."""

import numpy as np
import torch

IGNORED = -100


def token_nats(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """float32 `-log softmax(logits)[target]` for logits `[..., V]` and targets `[...]`."""
    nats = torch.zeros(targets.shape, dtype=torch.float32)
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
            nats[position] = float(np.float32(np.log(np.exp(gaps).sum()) - gaps[target]))
    return nats.to(logits.device)
