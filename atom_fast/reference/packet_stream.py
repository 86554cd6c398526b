"""Files as one stream of packets, and packets as targets, with each file read whole.

These define what `atom_fast.PacketStream` and `AtomBatch.targets` give.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from atom_fast.reference.atomizer import AtomBatch, Atomizer, AtomPacket


def packets(files: Sequence[Path], atomizer: Atomizer, loop: bool = False) -> Iterator[AtomPacket]:
    for file in itertools.cycle(files) if loop else files:
        yield from atomizer.encode_bytes(file.read_bytes(), reset=False, flush=True)


def pairs(stream: Iterator[AtomPacket]) -> Iterator[tuple[AtomPacket, AtomPacket]]:
    return itertools.pairwise(stream)


def batches(stream: Iterator[AtomPacket], size: int, overlap: int = 0) -> Iterator[AtomBatch]:
    shared: list[AtomPacket] = []
    while len(batch := [*shared, *itertools.islice(stream, size - len(shared))]) > overlap:
        yield AtomBatch(batch)
        shared = batch[len(batch) - overlap :]


def targets(batch: Sequence[AtomPacket]) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = [packet.length for packet in batch]
    payloads = torch.full((len(batch), max(lengths, default=0)), -100)
    for row, packet in enumerate(batch):
        payloads[row, : packet.length] = torch.tensor(list(packet.payload))
    return torch.tensor(lengths, dtype=torch.int64), payloads
