"""`generate` under `invariant`, against `model.generate` on the model as it loads."""

import functools
import statistics
import time

import pytest
import torch
from transformers import DynamicCache

from atom_fast import PromptCache, invariant
from benchmarks import llama_bench, prompts
from benchmarks.contenders import (
    LOOKUP,
    PLAIN,
    THEIRS,
    TRIAL,
    Contenders,
    Outcome,
    add_cell,
    race,
    share,
)
from benchmarks.harness import at_least, at_most, record

LLAMA_CPP, CACHED = "llama.cpp", "transformers with its cache"
NEW_TOKENS = 96
DTYPES = ["float32", "bfloat16"]

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def sides():
    @functools.cache
    def of(dtype):
        plain, patched = Contenders(dtype), Contenders(dtype)
        invariant(patched.model)
        patched.ours([patched.chat("Hello.")], "top-k", NEW_TOKENS)  # It builds the fused head.
        return plain, patched

    return of


def report(benchmark, case, outcomes, *targets, table="invariant", total=sum):
    for name, each in outcomes.items():
        record(
            benchmark,
            total([one.seconds for one in each]),
            table=table,
            case=case,
            role="ours" if name == "ours" else "peer",
            label=name,
            work=total([one.tokens for one in each]),
            unit="tokens",
            target=list(targets),
        )


@pytest.mark.parametrize("mode", ["sampled", "top-k"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_row(benchmark, sides, tmp_path, dtype, mode):
    plain, patched = sides(dtype)
    contenders = {
        "ours": lambda ids: patched.ours(ids, mode, NEW_TOKENS, least=NEW_TOKENS),
        THEIRS: lambda ids: plain.theirs(ids, mode, NEW_TOKENS, min_new_tokens=NEW_TOKENS),
    }
    if dtype == "float32" and llama_bench.program():
        llama_bench.save(plain.model, path := tmp_path / "model.gguf")
        # The last token needs no pass.
        run = functools.partial(llama_bench.seconds, path, new_tokens=NEW_TOKENS - 1, threads=2)
        contenders[LLAMA_CPP] = lambda ids: Outcome([[0] * NEW_TOKENS], run(len(ids[0])))
    outcomes = race(benchmark, contenders, plain.one_by_one(prompts.OPEN_ENDED[:4]))
    case = f"one row, {dtype}" + ", with top-k 50" * (mode == "top-k")
    report(benchmark, case, outcomes, at_least(2, THEIRS), at_most(1.2, LLAMA_CPP))


@pytest.mark.parametrize("dtype", DTYPES)
def test_eight_rows(benchmark, sides, dtype):
    plain, patched = sides(dtype)
    contenders = {
        "ours": functools.partial(patched.ours, least=NEW_TOKENS),
        THEIRS: functools.partial(plain.theirs, min_new_tokens=NEW_TOKENS),
    }
    call = {"ids": list(map(plain.chat, prompts.OPEN_ENDED[:8])), "mode": "sampled"}
    outcomes = race(benchmark, contenders, [{**call, "most": NEW_TOKENS}])
    report(benchmark, f"8 rows, {dtype}", outcomes, *[at_least(2, THEIRS)] * (dtype == "bfloat16"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_prefill(benchmark, sides, dtype):
    plain, patched = sides(dtype)
    ids = plain.chat("\n\n".join(prompts.EDITS))[:512]

    @torch.no_grad()
    def read(model):
        start = time.perf_counter()
        model(torch.tensor([ids]), logits_to_keep=1)
        return Outcome([ids], time.perf_counter() - start)

    contenders = {"ours": lambda: read(patched.model), THEIRS: lambda: read(plain.model)}
    outcomes, targets = race(benchmark, contenders, [{}] * 5), [at_most(1.25, THEIRS)]
    case = f"reading a prompt of {len(ids)} tokens, {dtype}"
    report(benchmark, case, outcomes, *targets * (dtype == "float32"), total=statistics.median)


@pytest.mark.parametrize(("work", "texts"), [("editing", "EDITS"), ("open-ended", "OPEN_ENDED")])
def test_drafts(benchmark, sides, work, texts):
    plain, patched = sides("bfloat16")
    ours = functools.partial(patched.ours, mode="sampled", most=56)
    contenders = {"ours": functools.partial(ours, draft=LOOKUP), PLAIN: ours}
    outcomes = race(benchmark, contenders, plain.one_by_one(getattr(prompts, texts)))
    assert [each.rows for each in outcomes["ours"]] == [each.rows for each in outcomes[PLAIN]]
    report(benchmark, f"{work}, lookup, bfloat16", outcomes, table="invariant, with drafts")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_invariant", [True, False])
def test_third_turn(benchmark, sides, dtype, is_invariant):
    plain, patched = sides(dtype)
    opening = plain.chat("Summarise these requests.\n\n" + "\n\n".join(prompts.EDITS))
    opening, answer = opening[:400] + opening[-10:], 24
    follow_ups = [plain.chat(each)[-22:] for each in prompts.OPEN_ENDED[:2]]

    def chat(turn, cache):
        ids = opening
        for question in follow_ups:
            ids = ids + turn([ids], cache).rows[0] + question
        return turn([ids], cache)

    def ours(ids, cache):
        side = patched if is_invariant else plain
        return side.ours(ids, "greedy", answer, least=answer, cache=cache)

    def theirs(ids, cache):
        return plain.theirs(ids, "greedy", answer, min_new_tokens=answer, past_key_values=cache)

    contenders = {
        "ours": lambda: chat(ours, PromptCache()),
        CACHED: lambda: chat(theirs, DynamicCache(config=plain.model.config)),
    }
    outcomes = race(benchmark, contenders, [{}] * 3)
    case = f"{dtype}, {'under' if is_invariant else 'without'} invariant"
    targets = [at_most(1, CACHED)] * is_invariant
    report(benchmark, case, outcomes, *targets, table="PromptCache", total=statistics.median)


def changed(first, second):
    return sum(a != b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_answers_that_change(benchmark, sides, dtype):
    plain, patched = sides(dtype)
    texts = [*prompts.OPEN_ENDED, *prompts.QUESTIONS, *prompts.EDITS][: TRIAL or 50]
    ids, cache = list(map(plain.chat, texts)), PromptCache()

    def answers(side=patched, ids=ids, **options):
        return side.ours(ids, "sampled", 128, least=128, each_has_seed=True, **options).rows

    def on_one_thread():
        torch.set_num_threads(1)
        found = answers()
        torch.set_num_threads(2)
        return found

    ways = {
        "one batch": lambda: answers(cache=cache),
        "batches of 8, with drafts": lambda: answers(batch_size=8, draft=LOOKUP),
        "n=2": lambda: answers(n=2)[::2],
        "from a PromptCache": lambda: answers(cache=cache),
        "one thread": on_one_thread,
    }

    def run():
        cell = functools.partial(add_cell, benchmark, "invariant, answers that change")
        alone, few = answers(batch_size=1), ids[:8]
        for name, way in ways.items():
            cell(name, dtype, share(count := changed(alone, way()), len(ids)))
            assert not count
        count = changed(answers(plain, few, batch_size=1), answers(plain, few))
        cell("one batch, without invariant", dtype, share(count, len(few)))

    benchmark.extra_info["times"] = []
    benchmark.pedantic(run)
