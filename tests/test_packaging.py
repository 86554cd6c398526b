"""A wheel built from the sdist holds everything, and works away from the checkout."""

import importlib
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import sys
import atom_fast

assert not {"torch", "triton", "transformers"} & set(sys.modules)

import torch

packets = atom_fast.Atomizer().encode("One line.\\nAnother.")
assert [packet.text for packet in packets] == ["One line.\\n", "Another."]
logits, greedy = torch.tensor([[0.0, 2.0, 1.0]]), atom_fast.SamplingParams(temperature=0)
assert atom_fast.sample(logits, greedy).tolist() == [1]
assert not {"triton", "transformers"} & set(sys.modules)

import importlib.util
import atom_fast.cli

if importlib.util.find_spec("triton"):
    assert atom_fast.sample(logits, greedy, backend="triton").tolist() == [1]
for name, module in list(sys.modules.items()):
    if name.startswith("atom_fast") and module.__file__:
        assert module.__file__.startswith(sys.argv[1]), module.__file__
"""


def run(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]


@pytest.fixture
def _unoptimised(tmp_path, monkeypatch):
    """The last -O wins. Optimising is most of a build's time, and needs no further file."""
    compiler = tmp_path / "compiler"
    real = os.environ.get("CXX", sysconfig.get_config_var("CXX"))
    compiler.write_text(f'#!/bin/sh\nexec {real} "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))


@pytest.mark.slow
@pytest.mark.usefixtures("_unoptimised")
def test_a_wheel_from_the_sdist_works_elsewhere(tmp_path):
    run("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert sorted(path.name for path in site.iterdir() if "dist-info" not in path.name) == [
        "atom_fast",
        "bin",
    ]
    assert (site / "atom_fast" / "py.typed").exists()
    environment = {**os.environ, "PYTHONPATH": str(site), "TRITON_INTERPRET": "1"}
    run("-c", USE, site, cwd=tmp_path, env=environment)
    run(site / "bin" / "atom-fast", "--version", cwd=tmp_path, env=environment)


def test_windows_is_told_what_it_needs_before_anything_is_compiled(monkeypatch):
    importlib.import_module("pybind11.setup_helpers")  # It must see the real platform.
    monkeypatch.setattr("setuptools.setup", lambda **options: pytest.fail("the build began"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(SystemExit, match=r"needs Linux or macOS.*WSL"):
            runpy.run_path(str(ROOT / "setup.py"))
