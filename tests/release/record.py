"""Records a release: `python -m tests.release.record COMMIT`, in a checkout of that commit."""

import json
import os
import pickle
import sys

import torch

from tests.release.specimens import DATA, SPECIMENS, observed

# What `torch.load(weights_only=True)` takes once the caller has allowed the class.
CHECKPOINTED = ("Atomizer", "AtomTokenizer", "SamplingParams", "Sampler", "Intervention", "Score")
_LATER = ("CorpusLanes", "Draws", "OutputHead", "PacketSampler", "PacketStream")


def record(commit):
    os.chdir(DATA)
    folder = DATA / "releases" / commit
    folder.mkdir(parents=True)  # A record is never made again.
    behaviour = {}
    for name, (make, _) in SPECIMENS.items():
        instance = make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(instance, 4))
        behaviour[name] = observed(name, instance)
    checkpoint = {name: SPECIMENS[name][0]() for name in (*CHECKPOINTED, *_LATER)}
    torch.save(checkpoint, folder / "checkpoint.pt")
    lines = (f"{json.dumps(name)}: {json.dumps(seen)}" for name, seen in behaviour.items())
    (folder / "behaviour.json").write_text('{"pickles": {\n' + ",\n".join(lines) + "\n}}\n")


if __name__ == "__main__":
    record(sys.argv[1])
