"""`peek` and `verify` where only a GPU can show it: in a graph, and with no waiting."""

import pytest
import torch

from tests.sampling.helpers import REFERENCE, scrambled
from tests.sampling.test_cuda import EVERY_STAGE, MIXED, SIZE, no_synchronisation, on_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DRAFTS = 3


def target_logits(salt=0):
    return scrambled(len(MIXED) * (DRAFTS + 2), SIZE, salt).view(len(MIXED), -1, SIZE)


def speculate(sampler, logits, slots=None):
    """One round on a slice of the logits. Rows 0 and 1 draft well, and the others only at first."""
    logits, drafts = logits[:, 1:], logits.new_empty(len(logits), 0, dtype=torch.int64)
    for position in range(DRAFTS):
        guessed = torch.cat([logits[:2, position], logits[2:, 0]])
        tokens = sampler.peek(guessed, after=drafts, slots=slots)
        drafts = torch.cat([drafts, tokens[:, None]], 1)
    return sampler.verify(logits, drafts, slots=slots)


def listed(verified):
    return [each.tolist() for each in verified]


def test_replays_speculate_anew():
    logits = target_logits().cuda()
    speculate(on_gpu(MIXED), logits)  # Compiles the kernels.
    sampler, twin, graph = on_gpu(MIXED), REFERENCE.sampler(MIXED, SIZE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = speculate(sampler, logits)
    for salt in range(6):
        if salt == 3:
            sampler.reset(0, EVERY_STAGE, history=[5, 7])
            twin.reset(0, EVERY_STAGE, history=[5, 7])
        logits.copy_(target_logits(salt))
        graph.replay()
        assert listed(found) == listed(speculate(twin, logits.cpu()))
        assert found.counts[0] == DRAFTS + 1 > found.counts[2]
    assert sampler.state_dict() == twin.state_dict()


def test_nothing_waits_for_the_device_while_the_history_grows():
    logits, slots = target_logits().cuda(), torch.tensor([3, -1, 0, 1]).cuda()
    speculate(on_gpu(MIXED), logits, slots)
    sampler, twin = on_gpu(MIXED), on_gpu(MIXED, backend="cpu")
    room, rounds = sampler._state.history_capacity, []
    with no_synchronisation():
        for _ in range(room // DRAFTS):
            rounds.append(speculate(sampler, logits, slots))
    assert sampler._state.history_capacity > room
    for found in rounds[:20]:
        assert listed(found) == listed(speculate(twin, logits, slots))
    sampler.check()


def test_a_round_compiles_as_one_graph():
    logits, compiled = target_logits(), torch.compile(speculate, fullgraph=True)
    sampler, twin = on_gpu(MIXED), REFERENCE.sampler(MIXED, SIZE)
    for _ in range(2):
        assert listed(compiled(sampler, logits.cuda())) == listed(speculate(twin, logits))
