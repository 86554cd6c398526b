"""What the sampler is worth in a whole decode loop: distilgpt2 on one CPU thread."""

import functools

import pytest
import torch

from atom_fast import Sampler, SamplingParams
from benchmarks.harness import measure
from benchmarks.logits import ModelUnavailable, load_model, passages
from benchmarks.peers import TransformersChain

pytestmark = pytest.mark.benchmark(max_time=1, min_rounds=4)

PROMPT_TOKENS = 8
NEW_TOKENS = 16
RECIPES = {
    "ban window, penalty, top-k 150": SamplingParams(
        ban_window=20, frequency_penalty=1.2, temperature=1.15, top_k=150, seed=0
    ),
    "top-p 0.9": SamplingParams(top_p=0.9, seed=0),
}


def _sampler(params, vocab_size, prompts):
    sampler = Sampler(params, vocab_size, rows=len(prompts))
    for row, prompt in enumerate(prompts):
        sampler.reset(row, history=prompt)
    return sampler


def _ours(params, vocab_size, prompts):
    return _sampler(params, vocab_size, prompts).step


def _transformers(params, vocab_size, prompts):
    chain = TransformersChain(params, vocab_size, prompts)

    def step(logits):
        tokens = chain.step(logits)
        chain.history = torch.cat([chain.history, tokens[:, None]], 1)
        return tokens

    return step


def _no_sampler(params, vocab_size, prompts):
    return lambda logits: prompts[:, 0]


ENTRIES = {
    "atom_fast": ("ours", _ours),
    "transformers": ("peer", _transformers),
    "the model alone": ("limit", _no_sampler),
}


@pytest.fixture(scope="module")
def model_and_tokenizer():
    try:
        loaded = load_model()
    except ModelUnavailable as error:
        pytest.skip(str(error))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield loaded
    torch.set_num_threads(threads)


@torch.inference_mode()
def _decode(model, make_step, params, prompts):
    step = make_step(params, model.config.vocab_size, prompts)
    ids, cache = prompts, None
    for _ in range(NEW_TOKENS):
        # The cache goes by position: its name differs between releases of transformers.
        logits, cache = model(ids, cache, use_cache=True, logits_to_keep=1)[:2]
        ids = step(logits[:, -1])[:, None]


@torch.inference_mode()
def _check_agreement(model, params, prompts):
    logits = model(prompts, logits_to_keep=1).logits[:, -1]
    sampler = _sampler(params, logits.shape[1], prompts)
    theirs = TransformersChain(params, logits.shape[1], prompts).probabilities(logits)
    assert (sampler.probabilities(logits) - theirs).abs().sum(1).max() < 2e-3


@pytest.mark.parametrize("label", ENTRIES)
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("recipe", RECIPES)
def test_decode_loop(benchmark, model_and_tokenizer, recipe, rows, label):
    model, tokenizer = model_and_tokenizer
    inputs = passages(tokenizer, 2 * rows, PROMPT_TOKENS).split(rows)
    _check_agreement(model, RECIPES[recipe], inputs[0])
    role, make_step = ENTRIES[label]
    measure(
        benchmark,
        functools.partial(_decode, model, make_step, RECIPES[recipe]),
        inputs,
        table="decode loop",
        case=f"distilgpt2, {recipe}; {rows} x {NEW_TOKENS} tokens",
        role=role,
        label=label,
        work=rows * NEW_TOKENS,
        unit="tokens",
    )
