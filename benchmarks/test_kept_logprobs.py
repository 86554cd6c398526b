"""Training on kept sets, with SmolLM2's head and its own rollouts, in float32 on two threads."""

import functools
import itertools
import math
import statistics
import time

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, add_fused_lm_head

from atom_fast import Sampler, SamplingParams, generate, invariant, kept_logprobs
from atom_fast._adapters.hub import load_model
from atom_fast._base.bitmask import words_for
from benchmarks import prompts
from benchmarks.contenders import MODEL, add_cell
from benchmarks.harness import at_least, at_most, record
from benchmarks.logits import make_logits
from benchmarks.memory import peak_bytes
from examples.grpo import score_kept_sets

pytestmark = pytest.mark.usefixtures("two_threads")

ROWS, LENGTH = 16, 128
WHOLE, TRL = "the whole product", "TRL's fused head"
PARAMS = SamplingParams(top_k=512, top_p=0.95, min_tokens=LENGTH, seed=0)


@pytest.fixture(scope="module")
def rollouts():
    """The model, the left-padded batch, and the kept sets of its last tokens."""
    model, tokenizer = load_model(MODEL, "float32")
    chats = [[{"role": "user", "content": text}] for text in prompts.QUESTIONS[:ROWS]]
    with invariant(model):
        made = generate(model, tokenizer, chats, PARAMS, max_new_tokens=LENGTH, kept=True)
    rows = {"input_ids": [[*each.prompt_tokens, *each.tokens] for each in made]}
    kept = pad_sequence([torch.tensor(ids) for each in made for ids in each.kept], True, -1)
    return model, tokenizer.pad(rows, padding_side="left", return_tensors="pt"), kept


def whole(hidden, weight, targets, kept):
    is_kept = torch.zeros(len(hidden), len(weight), dtype=torch.bool)
    is_kept.scatter_(1, kept.where(kept >= 0, targets[:, None]), True)
    logits = (hidden @ weight.T).masked_fill(~is_kept, -math.inf)
    return logits.log_softmax(1).gather(1, targets[:, None])[:, 0]


def trl(hidden, weight, targets, kept):
    options = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs",), kept, None, None
    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, *options)[0]


def timed_in_turns(benchmark, table, case, calls, rounds, targets=(), repeats=1):
    times = {label: [] for label in calls}

    def run():
        for _ in range(rounds):
            for label, call in calls.items():
                for _ in range(repeats):
                    start = time.perf_counter()
                    call()
                    times[label].append(time.perf_counter() - start)

    benchmark.pedantic(run)
    for label, seconds in times.items():
        role = "ours" if label == "ours" else "limit" if label == "step" else "peer"
        labels = {"table": table, "case": case, "role": role, "label": label}
        record(
            benchmark, statistics.median(seconds), **labels, work=1, unit="calls", target=[*targets]
        )


def test_forward_and_backward(benchmark, rollouts):
    model, batch, kept = rollouts
    with torch.no_grad():
        hidden = model.base_model(**batch).last_hidden_state[:, -LENGTH - 1 : -1].flatten(0, 1)
    leaves = hidden.requires_grad_(), model.lm_head.weight
    targets = batch.input_ids[:, -LENGTH:].flatten()

    def both(function):
        logprobs = function(*leaves, targets, kept)
        return logprobs.detach(), *torch.autograd.grad(logprobs.sum(), leaves)

    functions = {"ours": lambda *given: kept_logprobs(*given).logprobs, WHOLE: whole, TRL: trl}
    calls = {label: functools.partial(both, each) for label, each in functions.items()}
    case, expected = f"{len(targets):,} tokens, forward and backward", calls["ours"]()
    for label, call in calls.items():
        torch.testing.assert_close(call(), expected, atol=5e-3, rtol=1e-3)
        beyond = peak_bytes(call) - sum(each.nbytes for each in leaves)
        add_cell(
            benchmark,
            "kept_logprobs, peak memory",
            case,
            label.replace("ours", "atom_fast"),
            f"{beyond / 1e6:,.0f} MB",
        )
    timed_in_turns(
        benchmark, "kept_logprobs", case, calls, 5, [at_least(20, WHOLE), at_least(1, TRL)]
    )


def test_a_training_step(benchmark, rollouts):
    model, batch, kept = rollouts
    labels = batch.input_ids.clone()
    labels[:, :-LENGTH] = -100
    sets = torch.full((*labels.shape, kept.shape[1]), -1)
    sets[:, -LENGTH:] = kept.view(ROWS, LENGTH, -1)
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    theirs = model.forward
    score_kept_sets(model, 1.0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)

    def step(forward):
        forward(
            **batch, labels=labels, support_ids=sets, fused_lm_head=True
        ).log_probs.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    calls = {"ours": functools.partial(step, model.forward), TRL: functools.partial(step, theirs)}
    timed_in_turns(benchmark, "kept_logprobs", "the whole model, with its optimizer", calls, 3)


@pytest.mark.parametrize("method", ["step", "step_with_logprobs"])
def test_a_step_with_its_kept_set(benchmark, method):
    size, params = 49_152, SamplingParams(top_k=512, top_p=0.95, seed=0)
    sampler, inputs = Sampler(params, size), itertools.cycle(make_logits("real", 16, size).split(1))
    options = {"kept_out": torch.empty(1, words_for(size), dtype=torch.int32)}
    options |= {} if method == "step" else {"mode": "processed"}
    ours = getattr(sampler, method)
    calls = {
        "ours": lambda: ours(next(inputs), **options),
        "step": lambda: sampler.step(next(inputs)),
    }
    timed_in_turns(
        benchmark,
        "kept_out",
        f"{method}, 1 x {size:,}",
        calls,
        100,
        [at_most(1.3, "step")] * (method == "step"),
        32,
    )
