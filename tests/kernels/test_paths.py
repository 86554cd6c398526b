"""Rows that take each way through the kernels, with tiles so small that every loop repeats."""

import contextlib
from collections import defaultdict

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from atom_fast import SamplingParams as Params
from atom_fast.kernels.sampler import TritonBackend
from atom_fast.kernels.variants import Tiles
from tests.kernels.hazards import recorded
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
MISLEADING = np.where(np.arange(SIZE) % 32 == 0, 0, -1).astype(np.float32)
TIED = np.where(np.isin(np.arange(SIZE), [1500, 70, 900]), 9, VARIED).astype(np.float32)


class Trace(defaultdict):
    """The calls inside the kernels of one step: function name -> [(arguments, result)]."""

    def times(self, name):
        return len(self[name])

    def argument(self, name, index):
        """Of each call, as a number."""
        return [_number(arguments[index]) for arguments, _ in self[name]]

    def result(self, name):
        return [_number(result) for _, result in self[name]]

    def shortens_in_place(self):
        """For each round that shortens a list of keys, whether it writes over that list."""
        sources, targets = (self.argument("_keep_between", index) for index in (0, 2))
        return [source == target for source, target in zip(sources, targets, strict=True)]


def _number(value):
    return value.handle.data.item() if hasattr(value, "handle") else value


# name -> (logits, parameters, whether a trace with the small tiles shows that path)
PATHS = {
    "no filter": (VARIED, {}, lambda t: t.times("race_all_words") and not t.times("list_words")),
    "greedy, tied across tiles": (
        TIED,
        {"temperature": 0},
        lambda t: t.result("best_token") == [70] and not t.times("find_edge"),
    ),
    "min-p alone": (
        VARIED,
        {"min_p": 0.3},
        lambda t: t.times("race_listed_words") and not t.times("_collect"),
    ),
    "top-k, short list": (
        VARIED,
        {"top_k": 3},
        lambda t: t.times("select") == 2 and not t.times("_reach"),
    ),
    "top-k, several decks": (
        VARIED,
        {"top_k": 50},
        lambda t: t.times("select") == 2 and t.argument("select", 1)[0] > SMALL.hands,
    ),
    "top-k above the words": (
        VARIED,
        {"top_k": 700},
        lambda t: t.times("select") == 1 and t.result("_collect") == [SIZE],
    ),
    "top-k above the allowed": (
        VARIED,
        {"top_k": 20, "mask_ranges": [(9, SIZE - 1)]},
        lambda t: t.result("_collect") == [9] and t.argument("select", 4)[-1] == 20,
    ),
    "both, short list": (
        VARIED,
        {"top_k": 4, "top_p": 0.6},
        lambda t: t.times("select_top_k_and_nucleus") and not t.times("mass_from"),
    ),
    "both, long list": (
        VARIED,
        {"top_k": 50, "top_p": 0.8},
        lambda t: (
            t.times("mass_from") == t.times("_collect") == 1 and not all(t.shortens_in_place())
        ),
    ),
    "both, in place": (
        VARIED,
        {"top_k": 1500, "top_p": 0.99},
        lambda t: t.times("_collect") == 2 and set(t.shortens_in_place()) == {True},
    ),
    "both, all tied": (
        np.zeros(SIZE, np.float32),
        {"top_k": 100, "top_p": 0.5},
        lambda t: t.result("_collect") == [SIZE, 100],
    ),
    "top-p, short list": (
        VARIED,
        {"top_p": 0.5, "temperature": 0.01},
        lambda t: t.times("_nucleus_depth") and t.times("_best_first") and not t.times("_reach"),
    ),
    "top-p, sorted row": (
        np.sort(VARIED),
        {"top_p": 0.9},
        lambda t: t.times("_nucleus_depth") and t.times("_reach") > 1,
    ),
    "top-p, floor too high": (
        MISLEADING,
        {"top_p": 0.5},
        lambda t: t.times("_nucleus_depth") and t.times("_collect") > 1,
    ),
    "top-p, nearly all": (
        VARIED * 5,
        {"top_p": 0.9999999},
        lambda t: t.result("_nucleus_depth")[0] > 20,
    ),
    "edits in the mass": (
        VARIED,
        {"frequency_penalty": -0.5, "ban_window": 20},
        lambda t: t.result("edit_scores")[0] > 64 and t.times("race_all_words"),
    ),
    "edits among candidates": (
        VARIED,
        {"repetition_penalty": 0.9, "top_p": 0.7, "logit_bias": dict.fromkeys(range(50, 90), 2.5)},
        lambda t: t.result("edit_scores")[0] > 64 and t.times("_collect"),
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
        # 40 stop tokens, 30 bad words, and the one token that followed 64, 65.
        lambda t: sum(arguments[2].handle.data.sum() for arguments, _ in t["_ban"]) == 71,
    ),
}


@contextlib.contextmanager
def traced(monkeypatch):
    """Only the interpreter makes calls that can be seen. On a GPU the trace stays empty."""
    trace, call = Trace(list), InterpretedFunction.__call__

    def record(function, *arguments, **options):
        result = call(function, *arguments, **options)
        trace[function.fn.__name__].append((arguments, result))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(InterpretedFunction, "__call__", record)
        yield trace


@pytest.mark.parametrize("path", PATHS)
def test_the_path_is_taken_safely_and_tiles_change_nothing(triton_backend, monkeypatch, path):
    row, fields, is_taken = PATHS[path]
    case = Case(row, Params(seed=11, **fields), HISTORY)
    logits = triton_backend.tensor(row)[None]
    results = []
    for tiles in (Tiles(), SMALL):
        monkeypatch.setattr(TritonBackend, "tiles", tiles)
        sampler = sampler_for(triton_backend, [case])
        shares = sampler.probabilities(logits)[0].cpu()
        with traced(monkeypatch) as trace, recorded() as record:
            results.append((shares, sampler.step(logits).item()))
        assert record.hazards() == set()
    (usual, usual_token), (small, small_token) = results
    case.assert_probabilities(usual.numpy())
    case.assert_token(usual_token)
    assert torch.equal(small, usual)
    assert small_token == usual_token
    if triton_backend.interpreted:
        assert is_taken(trace), {name: len(calls) for name, calls in trace.items()}
