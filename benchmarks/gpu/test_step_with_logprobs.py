"""`Sampler.step_with_logprobs` in a CUDA graph, beside a plain step and torch's calls."""

import functools

import pytest
import torch

from benchmarks.gpu.device import graph_time, sized
from benchmarks.gpu.workloads import EVERYTHING, TOP_P, Workload
from benchmarks.torch_logprobs import torch_logprobs

TOP = 5
CASES = [
    (mode, Workload(recipe, rows))
    for mode, recipe in [("raw", EVERYTHING), ("processed", TOP_P)]
    for rows in sized((1, 256), (1,))
]


@pytest.mark.parametrize(("mode", "workload"), CASES, ids=str)
def test_in_a_graph(results, mode, workload):
    sampler, (batch,) = workload.sampler(), workload.batches(1)
    ours = functools.partial(sampler.step_with_logprobs, top=TOP, mode=mode)
    expected = workload.sampler("cpu").step_with_logprobs(*batch, top=TOP, mode=mode)
    # Each backend is within 1e-5 of the truth, but may put top-p's edge a token further.
    margin = 2e-5 if mode == "raw" else 2e-3
    torch.testing.assert_close(tuple(ours(*batch)), tuple(expected), rtol=2e-5, atol=margin)

    def with_torch(logits, bitmask):
        return torch_logprobs(logits, sampler.step(logits, bitmask), TOP)

    entries = [("atom_fast", "ours", ours), ("step", "limit", sampler.step)]
    if mode == "raw":
        entries.append(("step, then torch", "peer", with_torch))
    for label, role, step in entries:
        quartiles = graph_time(workload.calls(step))
        results.time(
            "GPU step_with_logprobs", f"{mode} top {TOP}; {workload}", label, quartiles, role
        )
    sampler.check()
