"""The time and memory of `Sampler.step`."""

import pytest
import torch

from benchmarks.gpu.device import DEVICE, graph_time, kernel_times, peak_bytes, sized, wall_time
from benchmarks.gpu.workloads import EVERYTHING, HISTORY_ROOM, MAIN, TIMED, TOP_P, Workload
from benchmarks.harness import within_microseconds

OURS = "atom_fast"
ROOMS = {"default room": None, f"room for {HISTORY_ROOM:,} tokens": HISTORY_ROOM}


@pytest.mark.parametrize("workload", sized(TIMED, MAIN), ids=str)
def test_in_a_graph(results, workload):
    sampler = workload.sampler()
    quartiles = graph_time(workload.calls(sampler.step))
    sampler.check()
    target = workload.microseconds and within_microseconds(workload.microseconds)
    results.time(workload.table, str(workload), OURS, quartiles, "ours", target)


@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize("recipe", [EVERYTHING, TOP_P])
def test_host_time(results, recipe, room):
    workload = Workload(recipe, 1)
    sampler = workload.sampler(max_history=ROOMS[room])
    quartiles = wall_time(workload.calls(sampler.step), with_device=False)
    sampler.check()
    table, case = "GPU host time of an eager step", f"{workload}; {room}"
    results.time(table, case, OURS, quartiles, "ours", within_microseconds(40))


@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize("recipe", [EVERYTHING, TOP_P])
def test_scratch(results, recipe, room):
    workload = Workload(recipe, 256)
    sampler, (batch,) = workload.sampler(max_history=ROOMS[room]), workload.batches(1)
    out = torch.empty(len(batch[0]), dtype=torch.int64, device=DEVICE)
    size = peak_bytes(lambda: sampler.step(*batch, out=out))
    sampler.check()
    results.cell("GPU scratch memory", f"{workload}; {room}", OURS, size / 1e6, "MB")


# Last, as launches stay slower once the profiler has run.
@pytest.mark.parametrize("workload", sized(MAIN, MAIN[:1]), ids=str)
def test_by_kernel(results, workload):
    times = kernel_times(workload.calls(workload.sampler().step))
    if not times:
        pytest.skip("the profiler sees no kernels on this machine")
    for kernel, seconds in times.items():
        results.cell("GPU by kernel", str(workload), kernel, seconds * 1e6, "µs")
