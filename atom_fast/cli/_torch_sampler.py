"""The demo's stages as a careful user would write them in torch calls: what it is timed against."""

import torch

from atom_fast.sampling import SamplingParams


class TorchSampler:
    """One row, with a frequency penalty, a ban window, top-k and a temperature."""

    def __init__(self, params: SamplingParams, vocab_size: int, device: torch.device) -> None:
        self._params = params
        self._counts = torch.zeros(vocab_size, device=device)
        self._one = torch.ones(1, device=device)
        self._recent = torch.zeros(0, dtype=torch.int64, device=device)

    def candidates(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The k best tokens and their probabilities. Top-k goes first, so the softmax is short."""
        params = self._params
        scores = torch.sub(logits[0], self._counts, alpha=params.frequency_penalty)
        if params.ban_window:
            scores.index_fill_(0, self._recent, -torch.inf)
        best, tokens = scores.topk(params.top_k, sorted=False)
        return tokens, torch.softmax(best / params.temperature, 0)

    def step(self, logits: torch.Tensor) -> torch.Tensor:
        tokens, probabilities = self.candidates(logits)
        token = tokens[torch.multinomial(probabilities, 1)]
        self._counts.index_add_(0, token, self._one)
        if window := self._params.ban_window:
            self._recent = torch.cat([self._recent, token])[-window:]
        return token
