"""A trainer's forward and backward pass over its logits: ours, and torch's."""

import torch

from atom_fast import token_logprobs

TEMPERATURE, ENTROPY_BONUS = 0.7, 0.01


def fused(
    logits: torch.Tensor, targets: torch.Tensor, with_entropy: bool, backend: str = "auto"
) -> torch.Tensor:
    logprobs, entropy = token_logprobs(logits, targets, temperature=TEMPERATURE, backend=backend)
    return _gradient(logits, logprobs + ENTROPY_BONUS * entropy if with_entropy else logprobs)


def by_log_softmax(logits: torch.Tensor, targets: torch.Tensor, with_entropy: bool) -> torch.Tensor:
    logs = (logits.float() / TEMPERATURE).log_softmax(-1)
    gains = logs.gather(-1, targets[..., None])[..., 0]
    if with_entropy:
        gains = gains - ENTROPY_BONUS * (logs.exp() * logs).sum(-1)
    return _gradient(logits, gains)


def _gradient(logits: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(-gains.sum(), logits)[0]
