import pytest
import torch

from atom_fast import SamplingError
from atom_fast import SamplingParams as Params
from atom_fast.kernels.launch import Kernel
from tests.sampling.helpers import saved


@pytest.fixture
def launches(monkeypatch):
    """Each launch as (kernel, programs). Nothing runs."""
    seen = []
    monkeypatch.setattr(
        Kernel, "launch", lambda kernel, programs, *_: seen.append((kernel, programs))
    )
    return seen


def test_a_step_is_the_same_three_kernels_for_any_batch_and_parameters(triton_backend, launches):
    everything = Params(top_k=50, top_p=0.9, frequency_penalty=1, logit_bias={1: 2}, ban_window=9)
    for rows, params in [(1, Params()), (16, everything), (17, Params(temperature=0))]:
        logits = torch.zeros(rows, 131_072, dtype=torch.bfloat16, device=triton_backend.device)
        triton_backend.sampler(params, 131_072, rows=rows).step(logits)
    kernels = [kernel for kernel, _ in launches]
    assert kernels == kernels[:3] * 3
    assert max(programs for _, programs in launches[:3]) >= 32


def test_the_kernels_check_slots_themselves(triton_backend, monkeypatch):
    """On a CPU the host would refuse these first."""
    sampler = triton_backend.sampler(Params(temperature=0), 4, rows=3, fill_token=1)
    monkeypatch.setattr(sampler, "_slots_on_host", False)
    slots = triton_backend.indices([0, 2**32 + 1, 2, -1, 0, -1])
    with pytest.raises(SamplingError, match=r"row 0: slots names .* outside -1 to 2") as caught:
        sampler.step(triton_backend.tensor([[0, 0, 0, 1]] * 6), slots=slots)
    assert caught.value.tokens.tolist() == [1, 1, 3, 1, 1, 1]
    assert saved(sampler, "history") == [[], [], [3]]
