"""Whole calls of `generate(fuse_head=True)` against `model.generate`: one row, top-k 50."""

import functools
import time

import pytest
import torch
import transformers

from atom_fast import SamplingParams, generate
from benchmarks.contenders import THEIRS, Outcome, race
from benchmarks.harness import at_least, record
from benchmarks.logits import load_model, passages

pytestmark = pytest.mark.usefixtures("two_threads")

OURS, UNFUSED = "atom_fast", "our loop without fuse_head"
TOP_K, PROMPT_TOKENS, NEW_TOKENS = 50, 16, 32
GEMMA_3_270M = {
    "vocab_size": 262_144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}


def ours(model, ids: torch.Tensor, count: int, *, fuse_head: bool) -> list[int]:
    params = SamplingParams(top_k=TOP_K, min_tokens=count, seed=0)
    options = {"max_new_tokens": count, "fuse_head": fuse_head}
    return generate(model, None, {"input_ids": ids}, params, **options)[0].tokens


def theirs(model, ids: torch.Tensor, count: int) -> list[int]:
    options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    mask = torch.ones_like(ids)
    made = model.generate(ids, attention_mask=mask, do_sample=True, top_k=TOP_K, **options)
    return made[0, ids.shape[1] :].tolist()


def timed(contender, model, ids: torch.Tensor, count: int = NEW_TOKENS) -> Outcome:
    start = time.perf_counter()
    tokens = contender(model, ids, count)
    return Outcome([tokens], time.perf_counter() - start)


def compare(benchmark, case: str, model, prompts: torch.Tensor, speedup: float) -> None:
    functions = {
        OURS: functools.partial(ours, fuse_head=True),
        THEIRS: theirs,
        UNFUSED: functools.partial(ours, fuse_head=False),
    }
    contenders = {name: functools.partial(timed, each, model) for name, each in functions.items()}
    for contender in contenders.values():
        contender(prompts[:1], 2)  # Ours builds its table here.
    outcomes = race(benchmark, contenders, [{"ids": ids} for ids in prompts.split(1)])
    for name, made in outcomes.items():
        assert {each.tokens for each in made} == {NEW_TOKENS}
        record(
            benchmark,
            sum(each.seconds for each in made),
            table="generate with a fused head",
            case=case,
            role="ours" if name == OURS else "peer",
            label=name,
            work=NEW_TOKENS * len(made),
            unit="tokens",
            target=at_least(speedup, THEIRS),
        )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_distilgpt2(benchmark):
    model, tokenizer = load_model()
    compare(benchmark, "distilgpt2", model, passages(tokenizer, 6, PROMPT_TOKENS), 1.3)


def test_the_shape_of_gemma(benchmark):
    config = transformers.Gemma3TextConfig(**GEMMA_3_270M)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    prompts = torch.randint(3, config.vocab_size, (3, PROMPT_TOKENS))
    compare(benchmark, "gemma-3-270m's shape, random weights", model, prompts, 1.6)
