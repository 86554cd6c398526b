"""`step_with_logprobs` where only a GPU can show it: in a graph, and with no waiting."""

import pytest
import torch

from atom_fast import Draws
from tests.sampling.helpers import REFERENCE, scrambled
from tests.sampling.test_cuda import EVERY_STAGE, MIXED, SIZE, no_synchronisation, on_gpu
from tests.sampling.test_logprobs import MODES, assert_close, assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def assert_as_reference(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if ours.is_floating_point():
            assert_close(ours, theirs.numpy())
        else:
            assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_replays_fill_out_anew(mode, strided):
    logits = torch.zeros(len(MIXED), SIZE, device="cuda")
    out = on_gpu(MIXED).step_with_logprobs(logits, top=5, mode=mode)  # Compiles the kernels.
    if strided:
        out = Draws(*(torch.stack([each, each], -1)[..., 0] for each in out))
    sampler, twin, graph = on_gpu(MIXED), REFERENCE.sampler(MIXED, SIZE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampler.step_with_logprobs(logits, top=5, mode=mode, out=out)
    for step in range(6):
        if step == 3:
            sampler.reset(0, EVERY_STAGE, history=[5, 7])
            twin.reset(0, EVERY_STAGE, history=[5, 7])
        logits.copy_(scrambled(len(MIXED), SIZE, step))
        graph.replay()
        assert_as_reference(out, twin.step_with_logprobs(logits.cpu(), top=5, mode=mode))
    sampler.check()


@pytest.mark.parametrize("mode", MODES)
def test_nothing_waits_for_the_device(mode):
    logits, slots = scrambled(len(MIXED), SIZE).cuda(), torch.tensor([3, -1, 0, 1]).cuda()
    expected = on_gpu(MIXED).step_with_logprobs(logits, slots=slots, top=20, mode=mode)
    first, second, out = on_gpu(MIXED), on_gpu(MIXED), Draws(*map(torch.zeros_like, expected))
    with no_synchronisation():
        fresh = first.step_with_logprobs(logits, slots=slots, top=20, mode=mode)
        second.step_with_logprobs(logits, slots=slots, top=20, mode=mode, out=out)
    assert_same(fresh, expected)
    assert_same(out, expected)


def test_the_cpu_backend_serves_cuda_tensors():
    logits = scrambled(len(MIXED), SIZE)
    found = on_gpu(MIXED, backend="cpu").step_with_logprobs(logits.cuda(), top=3)
    assert all(each.is_cuda for each in found)
    assert_as_reference(found, REFERENCE.sampler(MIXED, SIZE).step_with_logprobs(logits, top=3))
