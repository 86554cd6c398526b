"""`Sampler.verify` and `peek` in a CUDA graph, beside the plain steps that they stand for."""

import functools

import pytest
import torch

from benchmarks.gpu.device import graph_time, sized
from benchmarks.gpu.workloads import EVERYTHING, TOP_P, Workload

DRAFTS = sized(4, 1)
CASES = [Workload(recipe, rows) for recipe in (EVERYTHING, TOP_P) for rows in sized((1, 32), (1,))]


def at_every_position(batch):
    return [None if each is None else torch.stack([each] * (DRAFTS + 1), 1) for each in batch]


@pytest.mark.parametrize("workload", CASES, ids=str)
def test_in_a_graph(results, workload):
    sampler, twin, batches = workload.sampler(), workload.sampler("cpu"), workload.batches(8)
    expected = torch.stack([twin.step(*batches[0]) for _ in range(DRAFTS + 1)], 1)
    drafts = expected[:, :-1].contiguous()

    def verify(logits, bitmask):
        return sampler.verify(logits, drafts, bitmask)

    peek = functools.partial(sampler.peek, after=drafts)
    assert torch.equal(peek(*batches[0]), expected[:, -1])
    assert torch.equal(verify(*at_every_position(batches[0])).tokens, expected)

    # Every position is drawn, so the time does not depend on how many drafts are accepted.
    for label, role, call, inputs in [
        ("verify", "ours", verify, map(at_every_position, batches)),
        ("peek", "ours", peek, batches),
        ("step", "limit", sampler.step, batches),
    ]:
        quartiles = graph_time([functools.partial(call, *batch) for batch in inputs])
        results.time("GPU speculation", f"{DRAFTS} drafts; {workload}", label, quartiles, role)
    sampler.check()
