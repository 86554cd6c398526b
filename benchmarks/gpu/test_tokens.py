"""The kernels' tokens against the C++ backend's, eagerly and from CUDA graphs."""

import functools

import pytest
import torch

from benchmarks.gpu.device import captured, sized
from benchmarks.gpu.workloads import EACH_ITS_OWN, KINDS, MIXED, RECIPES, TIMED, Workload
from tests.sampling.oracle import Case

# An odd width leaves rows unaligned, and only float32 keeps nearly equal logits apart.
SHAPES = [
    (256, 131_072, torch.bfloat16),
    (33, 50_257, torch.float32),
    (9, 266, torch.float16),
    (3, 1_048_576, torch.float32),
]
WORKLOADS = [
    Workload(recipe, rows, MIXED, vocab_size, dtype)
    for rows, vocab_size, dtype in sized(SHAPES, SHAPES[:1])
    for recipe in (*RECIPES, EACH_ITS_OWN)
]
BOTH_WAYS = pytest.mark.parametrize("replays", [0, 2], ids=["eager", "replayed"])


def near_ties(workload: Workload, steps: int, replays: int = 0) -> int:
    """Counts the tokens that are not the C++ backend's, and fails unless each is a near-tie."""
    ours, oracle = workload.sampler(), workload.sampler("cpu")
    batches = workload.batches(steps)
    calls = [functools.partial(ours.step, *batch) for batch in batches]
    if replays:
        calls, batches = captured(calls) * replays, batches * replays
        ours.rollback(1)  # The step that loaded the kernels.
    count = 0
    for call, (logits, bitmask) in zip(calls, batches, strict=True):
        tokens = call()
        if differing := (tokens != oracle.step(logits, bitmask)).nonzero()[:, 0].tolist():
            oracle.rollback(1)
            states = oracle.state_dict()["rows"]
            for row in differing:
                place = {name: states[row][name] for name in ("history", "step", "stream")}
                words = None if bitmask is None else bitmask[row].cpu().numpy()
                scores = logits[row].float().cpu().numpy()
                case = Case(scores, workload.params[row], bitmask=words, **place)
                case.assert_token(int(tokens[row]))
            oracle.accept(tokens)
            count += len(differing)
    ours.check()
    return count


@BOTH_WAYS
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_row(record_property, recipe, replays):
    """Each step has another kind of logits."""
    record_property("near_ties", near_ties(Workload(recipe, 1, MIXED), len(KINDS), replays))


@BOTH_WAYS
@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_batches(record_property, workload, replays):
    """The kinds of logits alternate from row to row too."""
    record_property("near_ties", near_ties(workload, 3, replays))


@pytest.mark.parametrize("workload", sized(TIMED, TIMED[:1]), ids=str)
def test_what_is_timed(record_property, workload):
    record_property("near_ties", near_ties(workload, 2, replays=1))
