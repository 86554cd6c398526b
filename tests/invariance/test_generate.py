"""Under `invariant`, no way of running `generate` changes a token or a log-probability."""

import dataclasses

import pytest
import torch

from atom_fast import (
    AtomTokenizer,
    PromptCache,
    SamplingParams,
    generate,
    generate_stream,
    invariant,
)
from atom_fast.decoding import _drafts, _fusion
from atom_fast.decoding._odds import PassCosts, best_length
from tests.invariance.models import tiny

PROMPTS = ["The ferry", "one two one two one two one", "On the last night of the year, the piano"]
PARAMS = [SamplingParams(temperature=0.6, top_k=40, seed=seed) for seed in range(3)]


def run(model, params=PARAMS, **options):
    options = {"max_new_tokens": [9, 14, 12], **options}
    return generate(model, AtomTokenizer(), PROMPTS, params, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "granite"])
@pytest.mark.parametrize("logprobs", [None, 2])
def test_every_way_gives_the_same_completions(kind, dtype, logprobs, monkeypatch):
    monkeypatch.setattr(_drafts, "best_length", lambda rows, *_: min(max(map(len, rows)), 3))
    model, cache = tiny(kind, dtype, logits_scaling=3.0), PromptCache()
    ways = [{}, {"fuse_head": True}, {"draft": "lookup"}, {"draft": model}, {"cache": cache}]
    ways.append({"cache": cache, "draft": "lookup", "fuse_head": True, "batch_size": 2})
    with invariant(model):
        expected = run(model, logprobs=logprobs, batch_size=1, fuse_head=False)
        for way in ways:
            assert run(model, logprobs=logprobs, **way) == expected
        assert run(model, logprobs=logprobs, n=3)[::3] == expected


def test_the_head_is_fused_only_where_it_changes_nothing_and_pays():
    model, long = tiny(num_hidden_layers=1), {"max_new_tokens": [100, 1, 1]}
    run(model, **long)
    with invariant(model):
        run(model)
        run(model, [dataclasses.replace(each, top_k=0) for each in PARAMS], **long)
        run(model, logprobs=0, **long)
        list(generate_stream(model, AtomTokenizer(), PROMPTS, PARAMS, **long))
        with model.model.layers[0].register_forward_hook(lambda *_: None):
            run(model, **long)
        expected = run(model, fuse_head=False, **long)
        assert model not in _fusion._HEADS
        assert run(model, **long) == expected
        assert model in _fusion._HEADS


def test_only_an_invariant_models_passes_are_timed(monkeypatch):
    model, sizes = tiny(), []
    monkeypatch.setattr(PassCosts, "record", lambda _, tokens, seconds: sizes.append(tokens))
    run(model, draft="lookup")
    assert not sizes
    with invariant(model):
        run(model, draft="lookup")
    assert sizes[0] >= 3


def timed(rows, seconds_of, passes=9):
    costs = PassCosts(torch.device("cpu"))
    for count in [rows, 2 * rows, 5 * rows] * passes:
        costs.record(count, seconds_of(count))
    return costs


@pytest.mark.parametrize("rows", [1, 8])
def test_drafts_follow_the_times_of_passes(rows):
    costs = timed(rows, lambda tokens: 0.02 + 0.002 * tokens)
    assert costs(40) == pytest.approx(0.1 / 0.022)
    costs.record(3 * rows, 5.0)  # An interruption.
    assert costs(40) == pytest.approx(0.1 / 0.022)
    chances = [[0.5] * 9] * rows
    assert best_length(chances, timed(rows, lambda _: 0.02)) == 9
    dear = timed(rows, lambda tokens: 0.02 * tokens)
    assert best_length(chances, dear) == 0
    for _ in range(32):
        dear.record(rows, 0.02 * rows)
    assert best_length(chances, dear) > 0
