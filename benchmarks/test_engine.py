"""transformers' continuous batching with its own sampling and with ours, on two threads."""

import contextlib
import statistics
import time

import pytest
import transformers

from atom_fast import SamplingParams, invariant
from atom_fast._adapters.hub import load_model
from atom_fast.engines.transformers import attach
from benchmarks import prompts
from benchmarks.contenders import MODEL
from benchmarks.harness import at_least, record

pytestmark = pytest.mark.usefixtures("two_threads")

REQUESTS, LENGTH, ROUNDS = 32, 48, 3
FILTERS = {"top_k": 50, "top_p": 0.9}
OWN = "its own sampling"


def serve(model, tokenizer, rows, is_ours):
    """The seconds in all, and those from the end of each forward pass to the end of its step."""
    config = transformers.GenerationConfig(
        do_sample=True, max_new_tokens=LENGTH, eos_token_id=-1, **FILTERS
    )
    sizes = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=256, max_batch_tokens=256
    )
    manager, passed, sampling = model.init_continuous_batching(config, sizes), [], []
    if is_ours:
        attach(manager, tokenizer)
    step = manager._generation_step

    def timed_step():
        step()
        sampling.append(time.perf_counter() - passed[-1])

    manager._generation_step = timed_step
    manager.warmup()
    with model.register_forward_hook(lambda *_: passed.append(time.perf_counter())):
        start = time.perf_counter()
        for seed, ids in enumerate(rows):
            own = {"params": SamplingParams(seed=seed, **FILTERS)} if is_ours else {}
            manager.add_request(ids, **own)
        manager.start()
        results = [manager.get_result(timeout=600) for _ in rows]
        seconds = time.perf_counter() - start
    manager.destroy()
    assert {len(each.generated_tokens) for each in results} == {LENGTH}
    return seconds, sum(sampling)


def test_continuous_batching(benchmark):
    model, tokenizer = load_model(MODEL, "float32")
    chats = [[{"role": "user", "content": text}] for text in (prompts.QUESTIONS * 2)[:REQUESTS]]
    rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert len(rows) == REQUESTS
    times = {side: [] for side in (OWN, "ours", "invariant")}

    def run():
        for _ in range(ROUNDS):
            for side, found in times.items():
                with invariant(model) if side == "invariant" else contextlib.nullcontext():
                    found.append(serve(model, tokenizer, rows, side != OWN))

    benchmark.pedantic(run)
    for case, side, part, target in (
        ("sampling alone, per token", "ours", 1, at_least(10, OWN)),
        ("everything, per token", "ours", 0, at_least(1, OWN)),
        ("everything under invariant, per token", "invariant", 0, None),
    ):
        for role, label, found in (("ours", "ours", times[side]), ("peer", OWN, times[OWN])):
            seconds = statistics.median(each[part] for each in found) / (REQUESTS * LENGTH)
            labels = {"table": "continuous batching", "case": case, "role": role, "label": label}
            record(benchmark, seconds, **labels, work=1, unit="calls", target=target)
