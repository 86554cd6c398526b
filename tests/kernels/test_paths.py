"""Rows that take each way through the kernels, with tiles so small that every loop repeats."""

import numpy as np
import pytest
import torch

from atom_fast import SamplingParams as Params
from atom_fast.kernels.sampler import TritonBackend
from atom_fast.kernels.variants import Tiles
from tests.sampling.helpers import scrambled
from tests.sampling.oracle import Case, sampler_for

SMALL = Tiles(
    history=16,
    bit_words=16,
    scan_words=16,
    words=32,
    hands=8,
    visit=16,
    keys=256,
    pivots=4,
    short_list=32,
    rivals=16,
)
SIZE = 2011
VARIED = scrambled(1, SIZE)[0].numpy()
HISTORY = [*np.argsort(-VARIED)[:40].tolist() * 2, *range(64, 96), SIZE - 1, 64, 65]
# Every word's best stands alone, so the mass just under it is far more than the floor expects.
MISLEADING = np.where(np.arange(SIZE) % 32 == 0, 0, -0.3).astype(np.float32)

PATHS = {
    "no filter": (VARIED, {}),
    "greedy, tied across tiles": (np.minimum(VARIED, 3.99), {"temperature": 0}),
    "min-p alone": (VARIED, {"min_p": 0.3}),
    "top-k, short list": (VARIED, {"top_k": 3}),
    "top-k, several decks": (VARIED, {"top_k": 50}),
    "top-k above the words": (VARIED, {"top_k": 700}),
    "top-k above the allowed": (VARIED, {"top_k": 20, "mask_ranges": [(9, SIZE - 1)]}),
    "both, short list": (VARIED, {"top_k": 4, "top_p": 0.6}),
    "both, long list": (VARIED, {"top_k": 50, "top_p": 0.8}),
    "both, in place": (VARIED, {"top_k": 1500, "top_p": 0.99}),
    "both, all tied": (np.zeros(SIZE, np.float32), {"top_k": 100, "top_p": 0.5}),
    "top-p, short list": (VARIED, {"top_p": 0.5, "temperature": 0.01}),
    "top-p, sorted row": (np.sort(VARIED), {"top_p": 0.9}),
    "top-p, floor too high": (MISLEADING, {"top_p": 0.5}),
    "top-p, nearly all": (VARIED * 5, {"top_p": 0.9999999}),
    "edits in the mass": (VARIED, {"frequency_penalty": -0.5, "ban_window": 20}),
    "edits among candidates": (
        VARIED,
        {"repetition_penalty": 0.9, "top_p": 0.7, "logit_bias": dict.fromkeys(range(50, 90), 2.5)},
    ),
    "long lists of entries": (
        VARIED,
        {
            "forced": dict.fromkeys(range(1, 40), 0),
            "stop_tokens": range(100, 140),
            "min_tokens": 1,
            "bad_words": [[64, 65, token] for token in range(200, 230)],
            "no_repeat_ngram": 3,
        },
    ),
}


@pytest.mark.parametrize("path", PATHS)
def test_tiles_change_nothing(triton_backend, monkeypatch, path):
    row, fields = PATHS[path]
    case = Case(row, Params(seed=11, **fields), HISTORY)
    logits = triton_backend.tensor(row)[None]
    results = []
    for tiles in (Tiles(), SMALL):
        monkeypatch.setattr(TritonBackend, "tiles", tiles)
        sampler = sampler_for(triton_backend, [case])
        results.append((sampler.probabilities(logits)[0].cpu(), sampler.step(logits).item()))
    (usual, usual_token), (small, small_token) = results
    case.assert_probabilities(usual.numpy())
    case.assert_token(usual_token)
    assert torch.equal(small, usual)
    assert small_token == usual_token
