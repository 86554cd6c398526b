import types

import numpy as np
import pytest
import torch

from atom_fast import Sampler, SamplingError
from atom_fast import SamplingParams as Params
from atom_fast._contract import layout
from atom_fast.kernels.launch import Kernel, _Source
from atom_fast.kernels.sizes import Tiles, scratch_sizes
from atom_fast.sampling._row_state import _SPARE_ENTRIES, _SPARE_HISTORY
from tests.sampling.helpers import saved, scrambled


@pytest.fixture
def launches(monkeypatch):
    """Each launch as (kernel, programs). Nothing runs."""
    seen = []
    monkeypatch.setattr(
        Kernel, "bind", lambda kernel, programs: lambda *_, **__: seen.append((kernel, programs))
    )
    return seen


def test_a_step_is_the_same_three_kernels_for_any_batch_with_no_wide_row(triton_backend, launches):
    everything = Params(top_k=192, top_p=0.9, frequency_penalty=1, logit_bias={1: 2}, ban_window=9)
    for rows, params in [(1, Params()), (16, everything), (17, Params(temperature=0, top_p=0.5))]:
        logits = torch.zeros(rows, 131_072, dtype=torch.bfloat16, device=triton_backend.device)
        triton_backend.sampler(params, 131_072, rows=rows).step(logits)
    kernels = [kernel for kernel, _ in launches]
    assert kernels == kernels[:3] * 3
    assert max(programs for _, programs in launches[:3]) >= 32


@pytest.mark.parametrize("wide", [Params(top_p=0.9), Params(min_p=0.1), Params(top_k=193)])
def test_two_more_launches_follow_a_wide_row_in_and_out(triton_backend, launches, wide):
    sampler = triton_backend.sampler(Params(top_k=5), 1000, rows=2)
    state = sampler.state_dict()

    def count():
        launches.clear()
        sampler.step(torch.zeros(2, 1000, device=triton_backend.device))
        return len(launches)

    assert count() == 3
    sampler.reset(1, wide)
    assert count() == 5
    sampler.reorder([0, 0])
    assert count() == 3
    sampler.reset(0, wide)
    assert count() == 5
    sampler.load_state_dict(state)
    assert count() == 3


def test_only_drafts_add_launches(triton_backend, launches):
    sampler = triton_backend.sampler(Params(), 4)
    for drafts, counts in ((0, [3, 6]), (1, [4, 9])):
        launches.clear()
        logits, ids = (
            triton_backend.tensor([[[0] * 4] * (drafts + 1)]),
            triton_backend.indices([[0] * drafts]),
        )
        sampler.peek(logits[:, 0], after=ids)
        after_peek = len(launches)
        sampler.verify(logits, ids)
        assert [after_peek, len(launches)] == counts


def test_kept_arguments_follow_the_batch_and_the_tables(triton_backend):
    """Each step differs from the one before in something that the launches were made for."""
    params = Params(seed=3, top_k=9, frequency_penalty=0.5)
    samplers = [triton_backend.sampler(params, 70, rows=5), Sampler(params, 70, rows=5)]
    tokens = []
    for sampler, device in zip(samplers, (triton_backend.device, "cpu"), strict=True):
        logits, slots = scrambled(5, 144).to(device), torch.arange(5, device=device)
        drawn = [sampler.step(logits[:1, :70], slots=slots[:1]), sampler.step(logits[:, :70])]
        drawn += [sampler.step(view) for view in (logits[:, 1:71], logits[:, :140:2])]
        drawn.append(sampler.step(logits.half()[:, :70]))
        sampler.reset(2, history=list(range(50)) * 100)
        drawn.append(sampler.step(logits[:, :70]))
        tokens.append(torch.cat(drawn).tolist())
    assert tokens[0] == tokens[1]


def test_scratch_for_256_rows_with_the_default_room_is_under_64_mb():
    mentions = 2 * _SPARE_HISTORY["cuda"] + _SPARE_ENTRIES["cuda"] + 2
    assert 256 * 4 * scratch_sizes(131_072, mentions, Tiles()).row < 64e6


def test_the_kernels_check_slots_themselves(triton_backend, monkeypatch):
    """On a CPU the host would refuse these first."""
    sampler = triton_backend.sampler(Params(temperature=0), 4, rows=3, fill_token=1)
    monkeypatch.setattr(sampler, "_slots_on_host", False)
    slots = triton_backend.indices([0, 2**32 + 1, 2, -1, 0, -1])
    with pytest.raises(SamplingError, match=r"row 0: slots names .* outside -1 to 2") as caught:
        sampler.step(triton_backend.tensor([[0, 0, 0, 1]] * 6), slots=slots)
    assert caught.value.tokens.tolist() == [1, 1, 3, 1, 1, 1]
    assert saved(sampler, "history") == [[], [], [3]]


def test_another_layout_is_another_key_of_the_disk_cache(monkeypatch):
    source = _Source(types.SimpleNamespace(__name__="kernel", cache_key="unchanged"), {})
    key = source.hash()
    assert source.hash() == key
    first, second, *rest = layout.HEADER.descr
    monkeypatch.setattr(layout, "HEADER", np.dtype([second, first, *rest]))
    assert source.hash() != key
