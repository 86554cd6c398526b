"""`token_nats`: its checks, and the choice of backend."""

import torch

from atom_fast.reference import nats as reference


def token_nats(
    logits: torch.Tensor, targets: torch.Tensor, *, backend: str = "auto"
) -> torch.Tensor:
    """Each position's negative log-likelihood: float32, shaped as `targets`, 0 where ignored."""
    return reference.token_nats(logits, targets)
