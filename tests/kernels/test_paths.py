"""Rows that take each way through the kernels, with tiles so small that every loop repeats."""

import contextlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from triton.runtime.interpreter import InterpretedFunction

from atom_fast import SamplingParams as Params
from atom_fast.kernels.sampler import TritonBackend
from atom_fast.kernels.sizes import Tiles
from tests.kernels.hazards import recorded
from tests.sampling.helpers import scrambled
from tests.sampling.oracle import Case, sampler_for

SMALL = Tiles(
    history=16,
    bit_words=16,
    scan_words=16,
    words=32,
    runners=16,
    visit=8,
    short_list=32,
    parts=4,
    part_words=8,
    part_keys=512,
    columns=32,
    deviations=1.5,
)
NO_MARGIN, CRAMPED = replace(SMALL, deviations=0.0), replace(SMALL, part_keys=16)
SIZE = 2011
VARIED = scrambled(1, SIZE)[0].numpy()
HISTORY = [*np.argsort(-VARIED)[:40].tolist() * 2, *range(64, 96), SIZE - 1, 64, 65]
VLLM = {"dialect": "vllm", "presence_penalty": 0.3}
EQUAL = np.zeros(SIZE, np.float32)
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

    def extra_passes(self):
        """How often `finish_wide` measured the row by itself."""
        return self.times("measure_part") // SMALL.parts - 1

    def rivals(self):
        """The words that were weighed after the first tile or the favourite."""
        return self.argument("race_listed_words", 1)[0]


def _number(value):
    return value.handle.data.item() if hasattr(value, "handle") else value


# name -> (logits, parameters, whether a trace shows that path, [tiles other than SMALL])
PATHS = {
    "no filter": (VARIED, {}, lambda t: t.times("race_all_words") and not t.times("list_words")),
    "greedy, tied across tiles": (
        TIED,
        {"temperature": 0},
        lambda t: t.result("_best_token") == [70],
    ),
    "short top-k, one tile": (
        VARIED,
        {"top_k": 3},
        lambda t: t.times("rank") == t.times("race_tile") == 1,
    ),
    "short top-k, several tiles": (
        VARIED,
        {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
        lambda t: t.times("race_top_k") and t.rivals() > SMALL.visit,
    ),
    "short top-k, above the allowed": (
        VARIED,
        {"top_k": 20, "mask_ranges": [(9, SIZE - 1)]},
        lambda t: t.result("append") == [9],
    ),
    "short top-k, all tied": (
        EQUAL,
        {"top_k": 5, "top_p": 0.5},
        lambda t: t.times("shorten") and t.result("list_words")[-1] <= SMALL.visit,
    ),
    "short top-k, more than the fours": (
        EQUAL,
        {"top_k": SMALL.short_list // 4 + 1},
        lambda t: t.result("list_words")[-1] <= SMALL.short_list,
    ),
    "short top-k, sorted row": (np.sort(VARIED), {"top_k": 12}, lambda t: t.times("shorten") > 2),
    "min-p alone": (
        VARIED,
        {"min_p": 0.3},
        lambda t: t.times("race_limited_words") and not t.times("bracket") + t.times("select"),
    ),
    "long top-k": (VARIED, {"top_k": 700}, lambda t: t.times("_reach") and not t.extra_passes()),
    "long top-k, above the allowed": (
        VARIED,
        {"top_k": 700, "mask_ranges": [(100, SIZE - 1)]},
        lambda t: t.times("select") == 1 and not t.extra_passes(),
    ),
    "both, from one list": (
        VARIED,
        {"top_k": 50, "top_p": 0.8},
        lambda t: t.times("select") == 2 and not t.extra_passes(),
    ),
    "both, from two brackets": (
        VARIED,
        {"top_k": 1500, "top_p": 0.5},
        lambda t: t.times("select") == t.times("bracket") == 2 and t.extra_passes(),
    ),
    "top-p, peaked": (
        VARIED,
        {"top_p": 0.5, "temperature": 0.01},
        lambda t: t.times("select") and not t.times("_reach"),
    ),
    "top-p, sorted row": (
        np.sort(VARIED),
        {"top_p": 0.9},
        lambda t: t.times("_reach") and not t.extra_passes(),
    ),
    "top-p, all tied": (
        EQUAL,
        {"top_p": 0.5},
        lambda t: t.times("_reach") and not t.extra_passes(),
    ),
    "top-p, nearly all": (VARIED * 5, {"top_p": 0.9999999}, lambda t: t.times("select")),
    "top-p under min-p": (
        VARIED,
        {"top_p": 0.99, "min_p": 0.2},
        lambda t: t.times("select") and t.times("_tally") == 4,
    ),
    "rivals of the favourite": (
        VARIED,
        {"top_p": 0.1, "temperature": 50},
        lambda t: t.rivals() > SMALL.visit // 4,
    ),
    "a bracket that misses": (
        VARIED,
        {"top_p": 0.8},
        lambda t: 0 < t.extra_passes() <= 37,
        NO_MARGIN,
    ),
    "a bracket that overflows": (
        EQUAL,
        {"top_k": 1000},
        lambda t: 0 < t.extra_passes() <= 37,
        CRAMPED,
    ),
    "vllm, short top-k": (
        VARIED,
        {"top_k": 20, "top_p": 0.7, "min_p": 0.6, "repetition_penalty": 1.1, **VLLM},
        lambda t: t.times("race_top_k"),
    ),
    "vllm, top-p of what min-p left": (
        VARIED,
        {"top_p": 0.7, "min_p": 0.3, **VLLM},
        lambda t: t.times("select") and not t.times("bracket"),
    ),
    "vllm, min-p leaves too many to list": (
        VARIED,
        {"top_p": 0.2, "min_p": 0.3, **VLLM},
        lambda t: t.times("bracket") == 1 and t.extra_passes(),
        CRAMPED,
    ),
    "vllm, long top-k": (
        VARIED,
        {"top_k": 300, "top_p": 0.7, "min_p": 0.6, **VLLM},
        lambda t: t.result("_is_cut_first")[1],
    ),
    "llama.cpp, short top-k": (
        VARIED,
        {"top_k": 20, "top_p": 0.7, "temperature": 0.1, "dialect": "llama.cpp"},
        lambda t: t.times("race_top_k"),
    ),
    "llama.cpp, hot top-p": (
        VARIED,
        {"top_p": 0.3, "temperature": 4, "dialect": "llama.cpp"},
        lambda t: t.times("_mass_from") and t.rivals(),
    ),
    "edits in the mass": (
        VARIED,
        {"frequency_penalty": -0.5, "ban_window": 20},
        lambda t: t.result("edit_scores")[0] > 64 and t.times("race_all_words"),
    ),
    "edits among candidates": (
        VARIED,
        {"repetition_penalty": 0.9, "top_p": 0.7, "logit_bias": dict.fromkeys(range(50, 90), 2.5)},
        lambda t: t.result("edit_scores")[0] > 64 and t.times("select"),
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
    row, fields, is_taken, small_tiles = (*PATHS[path], SMALL)[:4]
    case = Case(row, Params(seed=11, **fields), HISTORY)
    logits = triton_backend.tensor(row)[None]
    results = []
    for tiles in (Tiles(), small_tiles):
        monkeypatch.setattr(TritonBackend, "tiles", tiles)
        sampler = sampler_for(triton_backend, [case])
        if not results:
            case.assert_probabilities(sampler.probabilities(logits)[0].cpu().numpy())
        logprob = logits.new_zeros(1)
        with traced(monkeypatch) as trace, recorded() as record:
            token = sampler.step(logits, logprobs_out=logprob).item()
        assert record.hazards() == set()
        edge, total = (trace.argument("keep_distribution", index) for index in (1, 2))
        results.append((token, logprob.item(), edge, total))
    case.assert_token(token)
    assert results[0] == results[1]
    if triton_backend.interpreted:
        assert is_taken(trace), {name: len(calls) for name, calls in trace.items()}
