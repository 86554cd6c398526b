"""How much of `generate`'s time is spent outside the model's forward pass, on one CPU thread."""

import functools
import time

import pytest
import torch

from atom_fast import Grammar, SamplingParams, Vocabulary, generate
from benchmarks.harness import at_most, measure
from benchmarks.logits import load_model, passages

NEW_TOKENS = 32
PARAMS = SamplingParams(top_p=0.9, frequency_penalty=0.5, min_tokens=NEW_TOKENS, seed=0)
WORDS = 'root ::= (" " [a-zA-Z]+ [,.]?)+'


class OutsideClock:
    """Stands still during a forward pass."""

    def __init__(self) -> None:
        self.inside = 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self.inside

    def enter(self, *_) -> None:
        self.entered = time.perf_counter()

    def leave(self, *_) -> None:
        self.inside += time.perf_counter() - self.entered


CLOCK = OutsideClock()


def outside() -> float:
    return CLOCK()


@pytest.fixture(scope="module")
def loaded():
    model, tokenizer = load_model()
    model.register_forward_pre_hook(CLOCK.enter)
    model.register_forward_hook(CLOCK.leave)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield model, tokenizer, Grammar(WORDS, Vocabulary.from_tokenizer(tokenizer))
    torch.set_num_threads(threads)


ROUNDS = {"max_time": 0.001, "min_rounds": 4}


@pytest.mark.parametrize(
    "role",
    [
        pytest.param("ours", marks=pytest.mark.benchmark(timer=outside, **ROUNDS)),
        pytest.param("limit", marks=pytest.mark.benchmark(**ROUNDS)),
    ],
)
@pytest.mark.parametrize(("rows", "constrained"), [(1, False), (8, False), (8, True)])
def test_generate(benchmark, loaded, rows, constrained, role):
    model, tokenizer, grammar = loaded
    options = {"max_new_tokens": NEW_TOKENS, "grammar": grammar if constrained else None}
    measure(
        benchmark,
        functools.partial(generate, model, tokenizer, params=PARAMS, **options),
        passages(tokenizer, 2 * rows, 8).split(rows),
        table="generate, outside the forward pass",
        case=f"distilgpt2, penalty, top-p{', grammar' * constrained}; {rows} x {NEW_TOKENS} tokens",
        role=role,
        label="atom_fast" if role == "ours" else "the whole loop",
        work=NEW_TOKENS,
        unit="tokens",
        target=at_most(0.03, "the whole loop") if role == "ours" else None,
    )
