import pytest

from atom_fast import _native
from benchmarks.results import software_versions


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["isa"] = _native.active_isa().upper()
    machine_info["software"] = software_versions()


def pytest_benchmark_update_json(output_json):
    """Every round's time would make the file tens of megabytes. The quartiles stay."""
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)


def _with_threads(count):
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def one_thread():
    yield from _with_threads(1)


@pytest.fixture(scope="module")
def two_threads():
    yield from _with_threads(2)
