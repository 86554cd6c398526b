"""What users stored with a release opens. A failure here is a breaking change: never re-record."""

import json
import pickle

import pytest
import torch

import atom_fast
from tests.release.specimens import DATA, observed

RELEASES = sorted((DATA / "releases").iterdir())


@pytest.fixture(autouse=True)
def _beside_the_corpus(monkeypatch):
    monkeypatch.chdir(DATA)


def recorded(folder):
    return json.loads((folder / "behaviour.json").read_text())["pickles"]


@pytest.mark.parametrize(
    "path",
    sorted(DATA.glob("releases/*/*.pickle")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_released_pickle_goes_on_as_it_did(path):
    loaded = pickle.loads(path.read_bytes())
    again = pickle.loads(pickle.dumps(loaded))
    assert observed(path.stem, loaded) == recorded(path.parent)[path.stem]
    assert observed(path.stem, again) == recorded(path.parent)[path.stem]


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_a_released_checkpoint_loads_once_its_classes_are_allowed(folder):
    classes = [getattr(atom_fast, name) for name in recorded(folder) if name in atom_fast.__all__]
    with torch.serialization.safe_globals(classes):
        checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    for name, loaded in checkpoint.items():
        assert observed(name, loaded) == recorded(folder)[name]
