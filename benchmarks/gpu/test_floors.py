"""What no step can beat: launches that do nothing, and one read of the logits."""

import pytest
import torch
import triton
import triton.language as tl

from atom_fast.kernels.launch import follow_previous_launch
from benchmarks.gpu.device import DEVICE, REHEARSAL, graph_time, sized
from benchmarks.gpu.workloads import TIMED


@triton.jit
def nothing(unused: tl.tensor, OVERLAP: tl.constexpr) -> None:
    follow_previous_launch(OVERLAP)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlapped"])
@pytest.mark.parametrize("launches", [1, 3, 5])
def test_empty_launches(results, launches, overlap):
    if overlap and (REHEARSAL or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("launches overlap from Hopper on")
    unused = torch.zeros(1, device=DEVICE)

    def launch() -> None:
        for _ in range(launches):
            nothing[(1,)](unused, overlap, launch_pdl=overlap)

    median = graph_time([launch] * sized(32, 1))[1]
    column = "overlapped" if overlap else "one after another"
    results.cell("GPU empty launches", f"{launches} in a graph", column, median * 1e6, "µs")


@pytest.mark.parametrize("workload", TIMED, ids=str)
def test_one_read(results, workload):
    quartiles = graph_time(workload.calls(lambda logits, _: logits.amax()))
    results.time(workload.table, str(workload), "torch.amax", quartiles, "limit")
