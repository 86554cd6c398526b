"""What users stored with a release opens. A failure here is a breaking change: never re-record."""

import copyreg
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import atom_fast
from atom_fast._migrations import FORMER_MODULES
from tests.release.record import CHECKPOINTED
from tests.release.specimens import DATA, SPECIMENS, observed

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


def test_a_former_module_is_found_before_the_package_is_imported():
    script = "import pickle, sys\nassert len(pickle.load(open(sys.argv[1], 'rb'))) == 5"
    stored = RELEASES[0] / "Vocabulary.pickle"
    subprocess.run([sys.executable, "-c", script, stored], check=True, cwd=DATA.parents[1])


def test_no_file_is_hidden_by_a_former_module():
    package = Path(atom_fast.__file__).parent
    assert not [
        each for each in FORMER_MODULES if (package / f"{each.replace('.', '/')}.py").exists()
    ]


def modules_named(stored):
    """The package's modules that loading this pickle would import."""
    found = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Spy(io.BytesIO(stored)).load()
    return {module for module in found if module.partition(".")[0] == "atom_fast"}


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("name", SPECIMENS)
def test_a_new_pickle_names_no_private_file(name, protocol):
    original = SPECIMENS[name][0]()
    stored = pickle.dumps(original, protocol)
    # The references' files are named as their features are, and stay.
    others = {each for each in modules_named(stored) if not each.startswith("atom_fast.reference.")}
    assert others <= {"atom_fast"}
    assert observed(name, pickle.loads(stored)) == observed(name, original)


@pytest.mark.parametrize("name", ["CorpusError", "GrammarError", "SamplingError"])
def test_nor_does_an_error_that_dask_pickles(name, monkeypatch):
    original, tblib = SPECIMENS[name][0](), pytest.importorskip("tblib.pickling_support")
    monkeypatch.setitem(copyreg.dispatch_table, type(original), tblib.pickle_exception)
    stored = pickle.dumps(original.with_traceback(None))
    assert b"tblib" in stored
    assert modules_named(stored) == {"atom_fast"}
    assert observed(name, pickle.loads(stored)) == observed(name, original)


def test_every_public_class_has_a_specimen_or_cannot_be_pickled():
    exported = (getattr(atom_fast, name) for name in atom_fast.__all__)
    lacking = {each.__name__ for each in exported if isinstance(each, type)} - SPECIMENS.keys()
    assert lacking == {"Matcher", "GrammarProcessor", "PromptCache", "TextStream"}
    grammar = SPECIMENS["Grammar"][0]()
    stream = atom_fast.TextStream(atom_fast.AtomTokenizer())
    for instance in (
        grammar.matcher(),
        grammar.logits_processor(),
        stream,
        atom_fast.PromptCache(),
    ):
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(instance)


def test_a_new_checkpoint_loads_once_its_classes_are_allowed(tmp_path):
    saved = {name: SPECIMENS[name][0]() for name in CHECKPOINTED}
    torch.save(saved, tmp_path / "new.pt")
    with torch.serialization.safe_globals(list(map(type, saved.values()))):
        loaded = torch.load(tmp_path / "new.pt", weights_only=True)
    for name, original in saved.items():
        assert observed(name, loaded[name]) == observed(name, original)


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_no_class_loads_unless_it_is_allowed(name, tmp_path):
    torch.save(SPECIMENS[name][0](), tmp_path / "new.pt")
    others = [getattr(atom_fast, each) for each in CHECKPOINTED if each != name]
    for path in (tmp_path / "new.pt", RELEASES[0] / "checkpoint.pt"):
        with (
            torch.serialization.safe_globals(others),
            pytest.raises(pickle.UnpicklingError, match=name),
        ):
            torch.load(path, weights_only=True)


@pytest.mark.parametrize(
    "imports",
    [
        "import torch; from atom_fast import AtomTokenizer",
        "from atom_fast import AtomTokenizer, Sampler; import torch",
    ],
)
def test_a_checkpoint_loads_once_the_package_has_met_torch(imports, tmp_path):
    torch.save(atom_fast.AtomTokenizer(5), tmp_path / "new.pt")
    script = (
        f"import sys; {imports}\n"
        "torch.serialization.add_safe_globals([AtomTokenizer])\n"
        "assert torch.load(sys.argv[1], weights_only=True).max_span_bytes == 5"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "new.pt"], check=True, cwd=DATA.parents[1]
    )


class Mine(atom_fast.SamplingParams):
    pass


def test_a_subclass_comes_back_as_itself():
    loaded = pickle.loads(pickle.dumps(Mine(top_k=3)))
    assert (type(loaded), loaded.top_k) == (Mine, 3)


def test_parameters_that_a_pickle_lacks_get_their_defaults():
    older = atom_fast.SamplingParams(top_k=3)
    del vars(older)["min_p"]
    assert vars(pickle.loads(pickle.dumps(older))) == vars(atom_fast.SamplingParams(top_k=3))


def test_a_class_of_a_later_release_is_named():
    stored = pickle.dumps(atom_fast.Score(1, 1, 1, 1)).replace(b"Score", b"Later")
    with pytest.raises(ImportError, match="has no Later: a later release"):
        pickle.loads(stored)
