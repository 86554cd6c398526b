"""Trains a tiny next-packet model on text files, stops, resumes, and writes some text.

python examples/next_packet.py README.md
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from atom_fast import Atomizer, PacketSampler, PacketStream, SamplingParams

SPAN, WIDTH, BATCH, STEPS = 4, 128, 256, 100
IGNORED = -100  # What `targets` pads with, and `cross_entropy` skips.


class Model(nn.Module):
    """From a packet's features to the logits of the next one's length and bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(320), nn.Linear(320, WIDTH), nn.GELU())
        self.length_head = nn.Linear(WIDTH, SPAN)
        self.byte_head = nn.Linear(WIDTH, SPAN * 256)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body(features)
        return self.length_head(hidden), self.byte_head(hidden).unflatten(-1, (SPAN, 256))


class Trainer:
    def __init__(self, sources: list[str]) -> None:
        self.model = Model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.stream = PacketStream(sources, Atomizer(SPAN), loop=True)

    def train(self, steps: int) -> list[float]:
        losses = []
        # Each packet predicts the next, so a batch's last one must also begin the next batch.
        for batch in islice(self.stream.batches(BATCH + 1, overlap=1), steps):
            lengths, payloads = batch.targets()
            # A packet can pass SPAN to finish a character. A negative width crops.
            payloads = pad(payloads, (0, SPAN - payloads.shape[1]), value=IGNORED)
            length_logits, byte_logits = self.model(batch.features[:-1])
            loss = cross_entropy(length_logits, lengths[1:].clamp(max=SPAN) - 1)
            loss += cross_entropy(byte_logits.flatten(0, 1), payloads[1:].flatten())
            self.optimizer.zero_grad()
            torch.autograd.backward(loss)
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def save(self, path: Path) -> None:
        torch.save({name: part.state_dict() for name, part in vars(self).items()}, path)

    def load(self, path: Path) -> None:
        for name, state in torch.load(path).items():
            getattr(self, name).load_state_dict(state)


@torch.no_grad()
def write(model: Model, prompt: str, count: int) -> str:
    atomizer = Atomizer(SPAN)
    params = SamplingParams(temperature=0.7, top_p=0.9, seed=0)
    sampler = PacketSampler(params, SPAN, unprintable_penalty=2, max_cycle=3, valid_utf8=True)
    packets = atomizer.encode(prompt)
    sampler.reset(packets)
    for left in reversed(range(count)):
        payload = sampler.step(*model(packets[-1].features), finish=not left)
        packets.append(atomizer.packet_from_payload(payload))
    return b"".join(packet.payload for packet in packets).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", help="files, folders or globs")
    sources = parser.parse_args().sources
    torch.manual_seed(0)
    try:
        unbroken, resumed = Trainer(sources), Trainer(sources)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    losses = unbroken.train(STEPS)
    print(f"loss at the start {losses[0]:.3f}, at the checkpoint {losses[-1]:.3f}")
    with tempfile.TemporaryDirectory() as folder:
        unbroken.save(Path(folder, "checkpoint.pt"))
        resumed.load(Path(folder, "checkpoint.pt"))
    print("same losses after resuming:", resumed.train(STEPS) == unbroken.train(STEPS))
    print(repr(write(resumed.model, "The ", 40)))


if __name__ == "__main__":
    main()
