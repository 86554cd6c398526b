"""One setting of `Tiles` at a time. The tokens must stay exactly the same."""

import functools

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources

from atom_fast.kernels.sampler import TritonBackend
from atom_fast.kernels.variants import Tiles, variant
from benchmarks.gpu.device import graph_time, sized
from benchmarks.gpu.precompile import Change, sweep_changes
from benchmarks.gpu.workloads import EACH_ITS_OWN, MAIN, MIXED, Workload

# All are aligned bfloat16, so that a setting is compiled once.
SWEPT = sized([each for each in MAIN if each.vocab_size == 131_072], MAIN[:1])
CHECKED = [Workload(EACH_ITS_OWN, 256, MIXED), *SWEPT]
# The default is timed twice, which shows how large a difference is noise.
CHANGES = {"default": {}, "default again": {}, **sweep_changes()}


def drawn() -> list[list[int]]:
    tokens = []
    for workload in CHECKED:
        sampler = workload.sampler()
        tokens += [sampler.step(*batch).tolist() for batch in workload.batches(2)]
        sampler.check()
    return tokens


usual_tokens = functools.cache(drawn)


def compiled_tiles(change: Change) -> Tiles:
    try:
        tiles = Tiles(**change)
    except ValueError as error:
        pytest.skip(f"refused: {error}")
    for kernel in sized(variant(torch.bfloat16, True, tiles, 0), ()):
        try:
            kernel.compile(triton.runtime.driver.active.get_current_target())
        except Exception as error:  # Each of the compiler's passes has errors of its own.
            pytest.skip(f"does not compile: {error}")
    return tiles


@pytest.mark.parametrize("name", CHANGES)
def test_setting(results, monkeypatch, name):
    expected = usual_tokens()
    monkeypatch.setattr(TritonBackend, "tiles", compiled_tiles(CHANGES[name]))
    try:
        assert drawn() == expected
    except OutOfResources as error:
        pytest.skip(f"does not fit: {error}")
    for workload in SWEPT:
        median = graph_time(workload.calls(workload.sampler().step))[1]
        column = f"{workload.recipe.partition(',')[0]}, {workload.kind} x {workload.rows}"
        results.cell("GPU sweep of the tiles", name, column, median * 1e6, "µs")
