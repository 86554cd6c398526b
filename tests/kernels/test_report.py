"""Each way through the launches of `step_with_logprobs`, with tiles so small that loops repeat."""

import numpy as np
import pytest
import torch

from atom_fast import Sampler
from atom_fast import SamplingParams as Params
from atom_fast.kernels.sampler import TritonBackend
from tests.kernels.hazards import recorded
from tests.kernels.test_paths import EQUAL, SIZE, SMALL, VARIED, traced

# name -> (logits, parameters, mode, top, the shortlists that it takes)
CASES = {
    "no list": (VARIED, Params(top_k=3), "raw", 0, 0),
    "one list": (VARIED, Params(top_k=3, temperature=0.3, logit_bias={7: 9}), "scaled", 5, 1),
    "tied across lists": (EQUAL, Params(temperature=0), "raw", 30, 2),
    "best last": (np.sort(VARIED), Params(forced={0: 4}), "raw", 26, 2),
    "past the support": (VARIED, Params(top_k=20, logit_bias={SIZE - 1: 9}), "processed", 50, 3),
    "a wide row": (VARIED, Params(min_p=0.01), "processed", 4, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_report_is_the_references(triton_backend, monkeypatch, name):
    row, params, mode, top, lists = CASES[name]
    monkeypatch.setattr(TritonBackend, "tiles", SMALL)
    torch.manual_seed(0)
    sampler = triton_backend.sampler(params, SIZE)
    oracle = Sampler(params, SIZE, backend="reference")
    oracle.load_state_dict(sampler.state_dict())
    with traced(monkeypatch) as trace, recorded() as record:
        found = sampler.step_with_logprobs(triton_backend.tensor(row)[None], top=top, mode=mode)
    expected = oracle.step_with_logprobs(torch.from_numpy(row)[None], top=top, mode=mode)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, check_device=False)
    assert record.hazards() == set()
    if triton_backend.interpreted:
        assert trace.times("_best_keys") == lists
