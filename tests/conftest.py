import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

from atom_fast import _native

pytest_plugins = ["tests.selection"]

# Workers already fill the cores, and a thread pool that shares one spins while it waits.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if importlib.util.find_spec("torch"):
    import torch

    # Triton reads this when a kernel is defined, so it is set before any test imports one.
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.skip_idle_work()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=_native.available_isas())
def isa(request):
    """Runs a test once on each instruction set of this machine."""
    before = _native.active_isa()
    _native.set_isa(request.param)
    yield request.param
    _native.set_isa(before)
