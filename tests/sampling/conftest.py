import importlib.util

import pytest
import torch

from atom_fast import _native
from tests.sampling.helpers import Backend

FAST_PATHS = [*(f"cpu-{isa}" for isa in _native.available_isas()), "triton"]


def _serve(label):
    name, _, isa = label.partition("-")
    device = "cpu"
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            pytest.skip("Triton is not installed")
        device = "cuda" if torch.cuda.is_available() else "cpu"
    before = _native.active_isa()
    _native.set_isa(isa or before)
    yield Backend(name, device)
    _native.set_isa(before)


@pytest.fixture(params=["reference", *FAST_PATHS])
def backend(request):
    """Runs a test on the reference, on each instruction set, and on Triton."""
    yield from _serve(request.param)


@pytest.fixture(params=FAST_PATHS)
def fast_path(request):
    """As `backend`, for tests that compare with the reference."""
    yield from _serve(request.param)
