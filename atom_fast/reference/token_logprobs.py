"""Each position's log-probability and entropy, and their gradient, a row at a time in float64."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast.reference.nats import IGNORED, log_softmax_rows

Row = NDArray[np.float64]


def token_logprobs(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """float64 `[...]` twice, on the CPU, for logits `[..., V]` and a temperature above 0."""
    logprobs, entropies = (torch.zeros(targets.shape, dtype=torch.float64) for _ in range(2))
    for position, target, logs, surprises in _rows(logits, targets, temperature):
        logprobs[position] = logs[target]
        entropies[position] = (np.exp(logs) * surprises).sum()
    return logprobs, entropies


def kept_logprobs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    kept: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole product in float64, and a softmax for each set. torch takes its gradients."""
    logits = (hidden.double() @ weight.double().T + (0 if bias is None else bias.double())) * scale
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    results = logits.new_zeros((2, *targets.shape))
    for position in np.ndindex(targets.shape):
        if (target := int(targets[position])) != IGNORED:
            ids = [each for each in kept[position].tolist() if each != -1]
            logs = (logits[position][ids] / temperature).log_softmax(0)
            results[0][position], results[1][position] = logs[ids.index(target)], -logs.exp() @ logs
    return results[0], results[1]


def gradient(
    logits: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
    by_logprob: torch.Tensor,
    by_entropy: torch.Tensor,
) -> torch.Tensor:
    """A loss's derivative by the logits, on the CPU, from its derivatives by the two results."""
    result = torch.zeros(logits.shape, dtype=logits.dtype)
    for position, target, logs, surprises in _rows(logits, targets, temperature):
        probabilities = np.exp(logs)
        of_logprob = torch.from_numpy((np.arange(len(logs)) == target) - probabilities)
        entropy = (probabilities * surprises).sum()
        of_entropy = torch.from_numpy(probabilities * (surprises - entropy))
        row = float(by_logprob[position]) * of_logprob + float(by_entropy[position]) * of_entropy
        result[position] = row / temperature
    return result


def _rows(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float
) -> Iterator[tuple[tuple[int, ...], int, Row, Row]]:
    """Adds each token's surprise, -log p. An impossible token gets 0, as p log p tends to 0."""
    for position, target, logs in log_softmax_rows(logits, targets, temperature):
        yield position, target, logs, np.where(logs == -np.inf, 0, -logs)
