"""What `step_with_logprobs` reports, as a loop would compute it in torch."""

import torch

from atom_fast import Draws


def torch_logprobs(
    logits: torch.Tensor, tokens: torch.Tensor, top: int, temperature: float = 1
) -> Draws:
    scaled = logits if temperature == 1 else logits.float() / temperature
    logprobs = scaled.log_softmax(1, dtype=torch.float32)
    best = logprobs.topk(top)
    entropy = -(logprobs.exp() * logprobs).sum(1)
    return Draws(tokens, logprobs.gather(1, tokens[:, None])[:, 0], entropy, *best[::-1])
