"""What only the kernels of `peek` and `verify` do: staging, and their own checks."""

import pytest
import torch

from atom_fast import SamplingError, Status
from atom_fast import SamplingParams as Params
from atom_fast.kernels.sampler import TritonBackend
from atom_fast.kernels.sizes import Tiles
from tests.kernels.hazards import recorded
from tests.sampling.helpers import REFERENCE, decode, saved, scrambled


def test_drafts_of_several_blocks_in_a_wide_row_have_no_hazard(triton_backend, monkeypatch):
    monkeypatch.setattr(TritonBackend, "tiles", Tiles(history=2))
    params = Params(seed=1, top_p=0.9, ban_window=4)
    logits = scrambled(1, 32)
    expected = [token for (token,) in decode(REFERENCE.sampler(params, 32), logits, 5)]
    sampler, logits = triton_backend.sampler(params, 32), triton_backend.tensor(logits)
    drafts = triton_backend.indices([expected[:4]])
    with recorded() as peek:
        assert sampler.peek(logits, after=drafts).item() == expected[4]
    drafts[0, 3] = -1
    with recorded() as verify:
        found, _ = sampler.verify_with_logprobs(logits.expand(1, 5, 32), drafts, top=1)
    assert found.tokens.tolist() == [[*expected[:4], 0]]
    assert saved(sampler, "history") == [expected[:4]]
    assert peek.hazards() == verify.hazards() == set()


def test_the_kernels_check_slots_and_ids_themselves(triton_backend, monkeypatch):
    """On a CPU the host would refuse these first."""
    sampler = triton_backend.sampler(Params(temperature=0), 4, rows=3, fill_token=-1, strict=False)
    monkeypatch.setattr(sampler, "_slots_on_host", False)
    slots = triton_backend.indices([0, 2**32 + 1, 2, -1, 0, 1])
    logits = triton_backend.tensor([0, 0, 0, 1]).expand(6, 2, 4)
    drafts = triton_backend.indices([[3], [3], [3], [-1], [2], [2**32 + 3]])
    with recorded() as peek:
        assert (
            sampler.peek(logits[:, 0], after=drafts, slots=slots).tolist() == [-1, -1, 3] + [-1] * 3
        )
    assert sampler.status.tolist() == [Status.REPEATED_SLOT, Status.BAD_TOKEN, 0]
    with pytest.raises(SamplingError, match="outside -1 to 2"):
        sampler.check()
    with recorded() as verify:
        found = sampler.verify(logits, drafts, slots=slots)
    assert found.counts.tolist() == [0, 0, 2, 0, 0, 1]
    assert saved(sampler, "history") == [[], [3], [3, 3]]
    with pytest.raises(SamplingError, match=r"^row 0: slots names [^;]*; slots held"):
        sampler.check()
    assert peek.hazards() == verify.hazards() == set()


def test_a_bitmask_with_no_words_allows_nothing(triton_backend):
    sampler = triton_backend.sampler(Params(forced={0: 1}), 4, strict=False)
    logits, drafts = triton_backend.tensor([[[0] * 4] * 2]), triton_backend.indices([[1]])
    found = sampler.verify(logits, drafts, triton_backend.tensor([[[], []]], torch.int32))
    assert (found.counts.item(), sampler.status.item()) == (1, Status.NO_ALLOWED_TOKEN)
