import contextlib
from importlib import metadata

from atom_fast import _native


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["isa"] = _native.active_isa().upper()
    machine_info["software"] = {}
    for name in ("torch", "triton", "numpy", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            machine_info["software"][name] = metadata.version(name)


def pytest_benchmark_update_json(output_json):
    """Every round's time would make the file tens of megabytes. The quartiles stay."""
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)
