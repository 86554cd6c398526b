"""Runs the Python examples of the README and the manual. A page's blocks share their names."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def blocks_of(page):
    """Each is padded with blank lines, so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    found = PYTHON_BLOCK.finditer(text)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def runs():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        blocks = blocks_of(page)
        portable = [block for block in blocks if not re.search(r"""["'.]cuda\b""", block)]
        if portable:
            yield pytest.param(page, portable, id=page.name)
        if portable != blocks:
            yield pytest.param(page, blocks, id=f"{page.name}-cuda", marks=NEEDS_CUDA)


@pytest.mark.parametrize(("page", "blocks"), list(runs()))
def test_examples_run(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)


def test_examples_are_found():
    assert {"sampling.md", "sampling.md-cuda"} <= {run.id for run in runs()}
