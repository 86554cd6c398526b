"""Records a release: `python -m tests.release.record COMMIT`, in a checkout of that commit."""

import json
import os
import pickle
import sys

import torch

from tests.release.specimens import DATA, SPECIMENS, observed
from tests.release.surface import surface

# What `torch.load(weights_only=True)` takes once the caller has allowed the class.
CHECKPOINTED = ("Atomizer", "AtomTokenizer", "SamplingParams", "Sampler", "Intervention", "Score")


def record(commit):
    os.chdir(DATA)
    folder = DATA / "releases" / commit
    folder.mkdir(parents=True)  # A record is never made again.
    behaviour = {}
    for name, (make, _) in SPECIMENS.items():
        instance = make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(instance, 4))
        behaviour[name] = observed(name, instance)
    torch.save({name: SPECIMENS[name][0]() for name in CHECKPOINTED}, folder / "checkpoint.pt")
    _write(folder / "behaviour.json", {"pickles": behaviour})
    _write(folder / "surface.json", surface())


def _write(path, sections):
    """One line for each entry of a section."""

    def lines(entries):
        if isinstance(entries, list):
            return "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]"
        pairs = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        return "{\n" + ",\n".join(pairs) + "\n}"

    parts = (f"{json.dumps(name)}: {lines(entries)}" for name, entries in sections.items())
    path.write_text("{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    record(sys.argv[1])
