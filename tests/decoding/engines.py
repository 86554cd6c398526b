"""Recurrent engines and a tokenizer for the surgery tests."""

import math
from types import SimpleNamespace

import torch
from torch import nn


class Numbers:
    """A text is its ids, with spaces between."""

    def __init__(self, convert=list, **attributes):
        self.convert = convert
        vars(self).update(attributes)

    def encode(self, text):
        return self.convert([int(word) for word in text.split()])

    def decode(self, ids):
        return " ".join(map(str, ids))


class Block(nn.Module):
    """Oscillators steer a gate over two experts, beside a decaying linear attention."""

    def __init__(self, width):
        super().__init__()
        self.moe = SimpleNamespace(temperature=1.0)
        self.gate = nn.Linear(4, 2)
        self.experts = nn.Linear(width, 2 * width)
        self.register_buffer("kuramoto_phases", torch.zeros(1, 4))
        self.register_buffer("attn_S", torch.zeros(width, width))
        self.register_buffer("attn_z", torch.zeros(width))

    def forward(self, thought):
        phases, key = self.kuramoto_phases, thought[0].sigmoid()
        pull = (phases.T - phases).sin().mean(dim=0)
        self.kuramoto_phases = (phases + 0.5 * pull) % math.tau
        self.attn_S = 0.5 * self.attn_S + torch.outer(key, thought[0])
        self.attn_z = 0.5 * self.attn_z + key
        gate = (self.gate(phases.cos()) / self.moe.temperature).softmax(dim=-1)
        experts = gate @ self.experts(thought).view(2, -1)
        return (thought + experts + key @ self.attn_S / (key @ self.attn_z)).tanh()


class Recurrent(nn.Module):
    """Random weights. `jitter` is noise of its own, from torch's global generator."""

    def __init__(self, vocab=300, width=16, jitter=0.0):
        super().__init__()
        self.jitter = jitter
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.embedding = nn.Embedding(vocab, width)
            self.blocks = nn.ModuleList([Block(width), Block(width)])
            self.head = nn.Linear(width, vocab)
        self.thought_state = None

    def reset_thought(self, rows):
        self.thought_state = self.head.weight.new_zeros(rows, self.head.in_features)
        for block in self.blocks:
            for name, state in list(block.named_buffers()):
                setattr(block, name, torch.zeros_like(state))

    def tick(self, token):
        thought = self.thought_state + 0.3 * self.embedding(token)
        if self.jitter:
            thought = thought + self.jitter * torch.randn_like(thought)
        for block in self.blocks:
            thought = block(thought)
        self.thought_state = thought
        return 8 * self.head(thought), None


class Recorder:
    """Not a module. It gives fixed logits, and notes its state at each tick."""

    def __init__(self, logits, blocks=None, fail_at=None):
        self.logits = torch.as_tensor(logits, dtype=torch.float32)[None]
        self.blocks = [whole_block()] if blocks is None else blocks
        self.fail_at = fail_at
        self.calls, self.ticks = [], []

    def eval(self):
        self.calls.append("eval")

    def reset_thought(self, rows):
        self.calls.append(f"reset {rows}")
        self.thought_state = torch.ones(1, 2000)

    def tick(self, token):
        assert (token.dtype, token.shape) == (torch.int64, (1,))
        if len(self.ticks) == self.fail_at:
            raise KeyboardInterrupt
        self.calls.append(token.item())
        seen = SimpleNamespace(thought=self.thought_state.clone(), gates=[])
        for block in self.blocks:
            if hasattr(getattr(block, "moe", None), "temperature"):
                seen.gates.append(torch.as_tensor(block.moe.temperature).item())
            for name in ("kuramoto_phases", "attn_S", "attn_z"):
                if getattr(block, name, None) is not None:
                    setattr(seen, name, getattr(block, name).clone())
        self.ticks.append(seen)
        return self.logits, None


def whole_block():
    return SimpleNamespace(
        moe=SimpleNamespace(temperature=1.0),
        kuramoto_phases=torch.full((2000,), 3.0),
        attn_S=torch.ones(2, 2),
        attn_z=torch.ones(2),
    )


def ascii_engine(others=-30.0):
    """Likes printable ASCII, and gives the id stream's other tokens the logit `others`."""
    logits = torch.full((266,), others)
    logits[32:127] = 0
    return Recorder(logits, [])
