"""A step with DRY, XTC, top-n-sigma or a thinking budget, beside one with top-k and top-p."""

import contextlib
import dataclasses
import statistics
import time

import pytest
import torch

from atom_fast import Sampler, SamplingParams, generate, invariant
from atom_fast._adapters import hub, stage_texts
from benchmarks.contenders import MODEL, add_cell
from benchmarks.gpt2 import GPT2_VOCAB, english_ids
from benchmarks.harness import at_least, at_most, record
from benchmarks.logits import load_model, make_logits, passages
from benchmarks.peers import LlamaChain, PeerUnavailable

pytestmark = pytest.mark.usefixtures("one_thread")

SIZE, LONG, ROUNDS = 131_072, 100_000, 1_000
PLAIN, BASE = "top-k 50, top-p 0.9", SamplingParams(top_k=50, top_p=0.9, seed=0)
DRY, XTC = {"dry_multiplier": 0.8}, {"xtc_probability": 0.5}
THINKING = {"thinking_budget": 2 * LONG, "thinking_start": [1], "thinking_end": [SIZE - 1]}
CHAIN = {
    **{"repetition_penalty": 1.1, "penalty_window": 64, **DRY, "dry_window": 1024},
    **{"top_n_sigma": 3, "min_p": 0.05, **XTC, "temperature": 0.8, "dialect": "llama.cpp"},
}
# The parameters, the history's length, whether it is one token over and over, and the target.
CASES = {
    "DRY, window of 1,024": ({**DRY, "dry_window": 1024}, LONG, False, 1.3),
    "DRY, 100,000 tokens": (DRY, LONG, False, 2.5),
    "DRY, 10,000 copies of one token": (DRY, LONG // 10, True, None),
    "DRY, 100,000 copies of one token": (DRY, LONG, True, None),
    "XTC": (XTC, 0, False, 1.2),
    "thinking budget, 100,000 tokens": (THINKING, LONG, False, 1.2),
    "top-n-sigma 1 alone": ({"top_n_sigma": 1, "top_k": 0, "top_p": 1}, 0, False, 2),
    "all of llama.cpp's chain": (CHAIN, 1024, False, None),
}


def stepper(params, history):
    """A timed step after each of the history's last tokens in turn, so that repeats are real."""
    sampler = Sampler(params, SIZE, backend="cpu")
    sampler.reset(0, history=history[:-ROUNDS] if len(history) > 2 * ROUNDS else history)

    other, few = Sampler(BASE, 266), torch.zeros(1, 266)

    def step(turn, logits):
        other.step(few)  # The calls below have pushed a step's code out of the caches.
        start = time.perf_counter()
        sampler.step(logits)
        seconds = time.perf_counter() - start
        sampler.rollback(1)
        if history:
            sampler.accept([history[turn - ROUNDS]])
        return seconds

    return step


def llama_stepper(params, history):
    chain = LlamaChain(params, SIZE, history)

    def step(_, logits):
        candidates, start = chain.candidates(logits[0]), time.perf_counter()
        chain.step(candidates)
        return time.perf_counter() - start

    return step


@pytest.mark.parametrize("name", CASES)
def test_step(benchmark, name):
    fields, length, is_loop, ratio = CASES[name]
    history = [5] * length if is_loop else english_ids(length, SIZE).tolist()
    history[:1] = [1][:length]
    breakers = [each * SIZE // GPT2_VOCAB for each in stage_texts.usual_breakers(load_model()[1])]
    params = dataclasses.replace(BASE, **fields, dry_breakers=set(breakers) - {5})
    steppers = {"ours": stepper(params, history), PLAIN: stepper(BASE, history)}
    inputs, times = make_logits("real", 16, SIZE).split(1), {label: [] for label in steppers}

    def run():
        # In turns of 50 steps, so that both meet the same noise.
        for first in range(0, ROUNDS, 50):
            for label, step in steppers.items():
                times[label] += [step(turn, inputs[turn % 16]) for turn in range(first, first + 50)]

    benchmark.pedantic(run)
    if fields is CHAIN:
        with contextlib.suppress(PeerUnavailable):
            step = llama_stepper(params, history)
            times["llama.cpp"] = [step(turn, inputs[turn % 16]) for turn in range(64)]
    targets = [at_least(5, "llama.cpp"), *([at_most(ratio, PLAIN)] if ratio else [])]
    for label, seconds in times.items():
        role = {"ours": "ours", PLAIN: "limit"}.get(label, "peer")
        labels = {"table": "further stages", "case": name, "role": role, "label": label}
        record(benchmark, statistics.median(seconds), **labels, work=1, unit="rows", target=targets)


@pytest.mark.parametrize("name", [MODEL, hub.MODEL])
def test_repeated_four_grams(benchmark, name):
    model, tokenizer = hub.load_model(name)
    prompts = passages(tokenizer, 16, 24).tolist()
    ways = {
        "greedy": {},
        "with DRY": DRY,
        "with DRY and no breakers": {**DRY, "dry_breakers": None},
    }

    def run():
        for way, fields in ways.items():
            params = SamplingParams(temperature=0, min_tokens=200, **fields)
            with invariant(model):
                made = generate(model, tokenizer, prompts, params, max_new_tokens=200)
            grams = [[tuple(x.tokens[at : at + 4]) for at in range(197)] for x in made]
            share = 1 - sum(len(set(each)) for each in grams) / sum(map(len, grams))
            add_cell(benchmark, "DRY on a real model", way, name.partition("/")[2], f"{share:.1%}")

    benchmark.extra_info["times"] = []
    benchmark.pedantic(run)
