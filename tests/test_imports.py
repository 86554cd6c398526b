"""Imports run one way. Those inside functions, for type checkers and in stubs count too."""

import ast
import graphlib
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import atom_fast

ROOT = Path(__file__).parents[1]

# A package imports only from those on later lines.
LEVELS = [
    ["cli", "engines"],
    ["corpus", "decoding", "scoring"],
    ["interventions", "invariance"],
    ["atoms", "grammar", "sampling"],
    ["_native", "kernels", "reference"],
    ["_contract"],
    ["_adapters"],
    ["_base"],
    [""],  # atom_fast/__init__.py, whose stub stands above all
    ["_migrations"],
]
LEVEL = {package: level for level, packages in enumerate(LEVELS) for package in packages}


def _files():
    for folder, prefix in ((ROOT / "atom_fast", ()), (ROOT / "kernels", ("kernels",))):
        for path in folder.rglob("*.py*"):
            parts = (*prefix, *path.relative_to(folder).with_suffix("").parts)
            if path.suffix in (".py", ".pyi") and path != ROOT / "atom_fast" / "__init__.pyi":
                yield ".".join(("atom_fast", *parts)).removesuffix(".__init__"), path


def imported_by(module, source, known):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name in known)
        elif isinstance(node, ast.ImportFrom):
            origin = f"{module}.{node.module}" if node.level else node.module
            for name in (f"{origin}.{each.name}" for each in node.names):
                if name in known or origin in known:
                    yield name if name in known else origin


def _graph():
    files = list(_files())
    graph = {module: set() for module, _ in files}
    for module, path in files:
        graph[module].update(imported_by(module, path.read_text(encoding="utf-8"), graph))
    return graph


GRAPH = _graph()
EDGES = [(module, other) for module, others in GRAPH.items() for other in others]


def package_of(module):
    return [*module.split("."), ""][1]


def test_every_form_of_import_is_seen():
    source = "import a\nif TYPE_CHECKING:\n from a import b\ndef f():\n from a.c import g, h"
    assert set(imported_by("m", source, {"a", "a.b", "a.c"})) == {"a", "a.b", "a.c"}
    assert "atom_fast.sampling._sampler" in GRAPH["atom_fast.sampling"]
    assert "atom_fast.kernels.sampler" in GRAPH["atom_fast.sampling._backends"]


def test_there_is_no_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_packages_import_downwards():
    across = {tuple(map(package_of, edge)) for edge in EDGES}
    assert not [(a, b) for a, b in across if a != b and LEVEL[a] >= LEVEL[b]]


def test_no_package_reaches_into_the_private_modules_of_another():
    across = [(a, b) for a, b in EDGES if package_of(a) != package_of(b)]
    assert not [(a, b) for a, b in across if any(x.startswith("_") for x in b.split(".")[2:])]


def test_the_root_takes_only_its_own_names_from_below():
    """`from atom_fast import Sampler` would go up through the root's stub, unseen above."""
    for _, path in _files():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module == "atom_fast":
                assert {each.name for each in node.names} & set(atom_fast.__all__) <= {"reference"}


CONSTANTS = {name for name in atom_fast.__all__ if name.isupper()}


@pytest.mark.parametrize(
    "name", sorted(set(atom_fast.__all__) - {"engines", "reference"} - CONSTANTS)
)
def test_editors_find_the_source_of_each_export(name):
    value = getattr(atom_fast, name)
    assert f" {value.__name__}" in inspect.getsource(value).partition('"""')[0]
    assert getattr(importlib.import_module(value.__module__), value.__name__) is value


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import atom_fast.cli", "numpy"),
        ("from atom_fast import AtomTokenizer, GrammarError, Vocabulary, build_corpus", "torch"),
    ],
)
def test_light_uses_stay_light(code, unwanted):
    script = f"{code}\nimport sys\nassert {unwanted!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_a_sub_package_shows_only_public_names():
    corpus = importlib.import_module("atom_fast.corpus")
    assert callable(corpus.faults)
    assert set(corpus.__all__) == set(dir(corpus)) < set(atom_fast.__all__)
