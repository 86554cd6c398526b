"""The programs in examples/ run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _own_generator():
    with torch.random.fork_rng(devices=[]):
        yield


def test_the_packet_model_learns_resumes_and_writes_its_text(tmp_path, monkeypatch, capsys):
    line = "The ferry left at dusk, with a café on board. "
    (tmp_path / "ferry.txt").write_text(line * 50, encoding="utf-8")
    monkeypatch.setattr("sys.argv", ["next_packet.py", str(tmp_path / "ferry.txt")])
    runpy.run_path(str(EXAMPLES / "next_packet.py"), run_name="__main__")
    losses, resumed, text = capsys.readouterr().out.splitlines()
    first, last = map(float, re.findall(r"\d+\.\d+", losses))
    assert last < first / 4
    assert resumed == "same losses after resuming: True"
    assert "ferry left" in text
