"""Reinforcement learning in small: sample groups of rollouts, then take clipped policy steps.

The policy is a small recurrent model. It is rewarded for counting upwards from its prompt.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from atom_fast import Sampler, SamplingParams, token_logprobs

VOCAB_SIZE, EOS, WIDTH = 9, 8, 32
PROMPTS, GROUP, LENGTH = 8, 8, 6
TEMPERATURE, CLIP, ENTROPY_BONUS = 0.8, 0.2, 0.01
IGNORED = -100  # The target that `token_logprobs` skips.


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.recur = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE)

    def forward(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden, new_state = self.recur(self.embed(tokens), state)
        return self.head(hidden), new_state


class Rollouts(NamedTuple):
    """Each is `[PROMPTS * GROUP, LENGTH]`. After a row's EOS its targets are `IGNORED`."""

    inputs: Tensor
    targets: Tensor
    logprobs: Tensor


@torch.no_grad()
def roll_out(policy: Policy, seed: int) -> Rollouts:
    tokens = torch.arange(PROMPTS).repeat_interleave(GROUP)
    # One SamplingParams for all rows gives each its own stream, so a group's rollouts differ.
    params = SamplingParams(temperature=TEMPERATURE, seed=seed)
    sampler = Sampler(params, VOCAB_SIZE, rows=len(tokens))
    slots, state, steps = torch.arange(len(tokens)), None, []
    for _ in range(LENGTH):
        logits, state = policy(tokens[:, None], state)
        # The scaled mode reports what the trainer recomputes.
        draws = sampler.step_with_logprobs(logits[:, 0], slots=slots, mode="scaled")
        steps.append((tokens, draws.tokens.masked_fill(slots < 0, IGNORED), draws.logprobs))
        tokens, slots = draws.tokens, slots.masked_fill(draws.tokens == EOS, -1)
    sampler.check()  # On a GPU, a failed row shows only here.
    return Rollouts(*(torch.stack(each, dim=1) for each in zip(*steps, strict=True)))


def rewards_of(rollouts: Rollouts) -> Tensor:
    return (rollouts.targets == (rollouts.inputs + 1) % EOS).float().mean(dim=1)


def train_step(policy: Policy, optimizer: torch.optim.Optimizer, rollouts: Rollouts) -> Tensor:
    """Returns each token's ratio of new to sampled probability, which is 1 before any update."""
    rewards = rewards_of(rollouts).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    advantages = advantages.view(-1, 1)

    logits, _ = policy(rollouts.inputs)
    logprobs, entropy = token_logprobs(logits, rollouts.targets, temperature=TEMPERATURE)
    ratios = (logprobs - rollouts.logprobs).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = -(gains + ENTROPY_BONUS * entropy)[rollouts.targets != IGNORED].mean()

    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    return ratios.detach()


def train(rounds: int = 20) -> list[float]:
    """Returns each round's mean reward."""
    torch.manual_seed(0)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    means = []
    for seed in range(rounds):
        rollouts = roll_out(policy, seed)
        for _ in range(2):
            train_step(policy, optimizer, rollouts)
        means.append(float(rewards_of(rollouts).mean()))
    return means


if __name__ == "__main__":
    for number, reward in enumerate(train()):
        print(f"round {number}: mean reward {reward:.2f}")
