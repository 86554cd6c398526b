"""What all backends are asked, and the checks that keep them in line with the declarations."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from atom_fast import SamplingParams as Params
from atom_fast import _native
from atom_fast._contract.params import DECLARATIONS
from atom_fast.sampling._backends import ThroughCopies, check_native_layout
from tests.sampling.helpers import REFERENCE, scrambled

ROOT = Path(__file__).parents[2]
PARAMS = [Params(seed=1, top_p=0.9, frequency_penalty=1), Params(seed=2, forced={1: 5})]


def test_a_request_comes_back_whole_through_the_host():
    direct, copied = (REFERENCE.sampler(PARAMS, 100) for _ in range(2))
    copied._backend = ThroughCopies(copied._backend, torch.device("cpu"))
    logits, bitmask = scrambled(1, 100).requires_grad_(), REFERENCE.bitmask([range(9)], 100)
    found = []
    for sampler in (direct, copied):
        slots, logprobs = torch.tensor([0]), torch.zeros(1)
        shares = sampler.probabilities(logits, bitmask, slots=slots)
        tokens = sampler.step(logits, bitmask, slots=slots, logprobs_out=logprobs)
        found.append([each.tolist() for each in (shares, tokens, logprobs)])
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("header", lambda header: header[:-1]),
        ("header", lambda header: [header[1], header[0], *header[2:]]),
        ("header", lambda header: [(name, "f8") for name, _ in header]),
        ("statuses", lambda codes: {**codes, "NOT_FINITE": 9}),
    ],
)
def test_an_extension_with_another_layout_is_refused(monkeypatch, part, change):
    layout = _native.sampler_row_layout()
    monkeypatch.setattr(
        _native, "sampler_row_layout", lambda: {**layout, part: change(layout[part])}
    )
    with pytest.raises(ImportError, match=f"extension's {part} .*rows.h"):
        check_native_layout()


def test_a_header_that_outgrows_the_kernels_plan_is_refused():
    pytest.importorskip("triton")
    script = (
        "from atom_fast._contract.layout import FIELD\n"
        "FIELD.update(dict.fromkeys(map(str, range(1000))))\n"
        "import atom_fast.kernels.workspace"
    )
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert "raise PLAN_FIELDS" in result.stderr


@pytest.mark.parametrize("name", DECLARATIONS)
def test_each_parameter_is_documented(name):
    manual = (ROOT / "docs" / "sampling.md").read_text(encoding="utf-8")
    assert re.search(rf"^\|.*`{name}\b", manual, re.MULTILINE)
    assert f"{name}`" in Params.__doc__ or f" {name}: " in Params.__doc__
