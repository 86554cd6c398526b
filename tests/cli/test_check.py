import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from atom_fast import Atomizer, __version__, _native
from atom_fast.cli import main
from atom_fast.cli._checks import matching_packets
from atom_fast.reference import sampler as reference_sampler
from atom_fast.reference.report import Ranking

ISAS = _native.available_isas()


@pytest.fixture
def check(monkeypatch):
    """Runs the command as on a machine without Triton, which is also quicker."""
    monkeypatch.setitem(sys.modules, "triton", None)
    return lambda: CliRunner().invoke(main, ["check"])


def labels(verdict, output):
    return re.findall(rf"^  (\S.*?) +{verdict}: ", output, re.MULTILINE)


def on_each_isa(name):
    return [f"{name}, {isa}" for isa in ISAS]


def test_every_backend_passes_in_a_fresh_process():
    result = subprocess.run(
        [sys.executable, "-m", "atom_fast.cli", "check"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    expected = on_each_isa("atomizer") + on_each_isa("sampler")
    if importlib.util.find_spec("triton"):
        expected.append("Triton, CUDA" if torch.cuda.is_available() else "Triton, interpreted")
    assert labels("ok", result.stdout) == expected
    for fact in (__version__, torch.__version__.partition("+")[0], "instruction set", "device"):
        assert fact in result.stdout


def test_each_instruction_set_really_runs(check, monkeypatch):
    seen, atomize, before = set(), Atomizer.atomize, _native.active_isa()

    def watched(*arguments):
        seen.add(_native.active_isa())
        return atomize(*arguments)

    monkeypatch.setattr(Atomizer, "atomize", watched)
    result = check()
    assert result.exit_code == 0
    assert "Triton," not in result.output
    assert (seen, _native.active_isa()) == (set(ISAS), before)


def test_a_disagreement_fails_the_run(check, monkeypatch):
    monkeypatch.setattr(
        reference_sampler, "draw", lambda distribution, *key: int(distribution.argmax())
    )
    result = check()
    assert result.exit_code == 1
    assert labels("FAILED", result.stdout) == on_each_isa("sampler")


def test_a_wrong_entropy_fails_the_run(check, monkeypatch):
    entropy = Ranking.entropy
    monkeypatch.setattr(Ranking, "entropy", lambda ranking: entropy(ranking) + 1e-3)
    monkeypatch.setattr(_native, "available_isas", lambda: ISAS[:1])
    assert labels("FAILED", check().stdout) == on_each_isa("sampler")[:1]


def test_a_backend_that_raises_does_not_hide_the_others(check, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("no luck")

    monkeypatch.setattr(Atomizer, "atomize", broken)
    result = check()
    assert result.exit_code == 1
    assert "FAILED: RuntimeError: no luck" in result.stdout
    assert labels("ok", result.stdout) == on_each_isa("sampler")


@pytest.mark.parametrize(("column", "error"), [(0, 1e-9), (294, 1e-6), (301, torch.nan)])
def test_a_wrong_feature_is_a_mismatch(column, error):
    found, expected = (Atomizer().encode("one\ntwo\n") for _ in range(2))
    assert matching_packets(found, expected) == (2, 2)
    assert matching_packets(found[:1], expected) == matching_packets(found, expected[:1]) == (1, 2)
    found[0].features[column] += error
    assert matching_packets(found, expected) == (1, 2)
