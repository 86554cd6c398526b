"""A step's kept set is what its draw could have given."""

import numpy as np
import pytest
import torch

from atom_fast import OutputHead, Sampler
from atom_fast import SamplingParams as Params
from atom_fast._base.bitmask import set_places, words_for
from tests.sampling.helpers import INF, NAN, scrambled
from tests.sampling.oracle import sampler_for
from tests.sampling.test_agreement import random_batch


def dirty(backend, *shape):
    return backend.tensor(np.full(shape, -1), torch.int32)


def listed(kept):
    return [set_places(row).tolist() for row in kept.flatten(0, -2).contiguous().cpu().numpy()]


def test_each_kind_of_row(backend):
    row = [-INF, 3, 2, 2, *[-200] * 29, 1]
    expected = {
        Params(): list(range(1, 34)),  # Also those whose weights round to 0.
        Params(top_k=2): [1, 2],
        Params(top_p=0.8): [1, 2, 3],
        Params(min_p=0.1, mask_ranges=[(2, 2)]): [1, 3, 33],
        Params(temperature=0): [1],
        Params(forced={0: 31}): [31],
        Params(top_n_sigma=0.5, xtc_probability=1): [3, 33],
        Params(top_k=4, xtc_probability=0.9): [1, 2, 3, 33],
        Params(allowed_tokens=[0]): [],
    }
    sampler, kept = backend.sampler(list(expected), 34, strict=False), dirty(backend, 10, 2)
    sampler.step(backend.tensor([row] * 10), slots=backend.indices([*range(9), -1]), kept_out=kept)
    assert listed(kept) == [*expected.values(), []]


@pytest.mark.parametrize("seed", range(3))
def test_random_batches(fast_path, seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(fast_path.size(fast=25, slow=1)):
        cases, logits, bitmask = random_batch(rng, fast_path)
        sampler = sampler_for(fast_path, cases, strict=False)
        kept = dirty(fast_path, len(cases), words_for(logits.shape[1]))
        shares = sampler.probabilities(logits, bitmask).cpu().numpy()
        draws = sampler.step_with_logprobs(logits, bitmask, top=50, mode="processed", kept_out=kept)
        for row, (case, ids) in enumerate(zip(cases, listed(kept), strict=True)):
            if case.failure():
                assert not ids
                continue
            support = draws.top_tokens[row][draws.top_logprobs[row] > -INF].tolist()
            assert {draws.tokens[row].item(), *support, *np.flatnonzero(shares[row])} <= set(ids)
            assert len(support) == min(len(ids), 50)
            if case.params.top_p == 1:  # Whose edge may move.
                assert ids == case.kept()


def test_drafts_and_strides(backend):
    params, logits = (
        Params(top_k=3, ban_window=1, temperature=1e-3),
        backend.tensor([[4, 3, 2, 1]] * 3),
    )
    kept = dirty(backend, 2, 3, 2)[..., :1]
    batch = torch.stack([logits, logits])
    batch[1, 1] = NAN
    sampler = backend.sampler(params, 4, rows=2, strict=False)
    sampler.verify_with_logprobs(batch, backend.indices([[0, 3], [0, 1]]), kept_out=kept)
    assert listed(kept) == [[0, 1, 2], [1, 2, 3], [], [0, 1, 2], [], []]


def test_a_fused_head_computes_few_logits_for_a_processed_report():
    head, hidden = OutputHead(scrambled(5000, 64)), scrambled(2, 64, salt=1) / 30
    results = []
    for given, options in ((hidden, {"head": head}), (head.logits(hidden), {})):
        sampler, kept = (
            Sampler(Params(top_k=9, top_p=0.9, seed=0), 5000, rows=2),
            torch.empty(2, 157, dtype=torch.int32),
        )
        draws = sampler.step_with_logprobs(
            given, top=12, mode="processed", kept_out=kept, **options
        )
        results.append((*draws, kept))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_under_torch_compile():
    sampler, kept = Sampler(Params(top_k=2), 4), torch.zeros(1, 1, dtype=torch.int32)
    step = torch.compile(
        lambda x: sampler.step(x, kept_out=kept), fullgraph=True, backend="aot_eager"
    )
    step(torch.tensor([[0.0, 3, 1, 2]]))
    assert listed(kept) == [[1, 3]]


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        (torch.zeros(1, 1, dtype=torch.int32), r"kept_out must have shape \[1, 2\]"),
        (torch.zeros(1, 2, dtype=torch.int64), "kept_out must be torch.int32"),
        (torch.zeros(1, 1, dtype=torch.int32).expand(1, 2), "kept_out is expanded"),
    ],
)
def test_bad_outputs(kept, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sampler(Params(), 33).step(torch.zeros(1, 33), kept_out=kept)


def test_the_sets_may_be_written_over_the_bitmask(backend):
    masks = backend.tensor([[0b1101]], torch.int32)
    backend.sampler([Params(top_k=2)], 4).step(
        backend.tensor([[0, 9, 2, 1]]), masks, kept_out=masks
    )
    assert listed(masks) == [[2, 3]]
