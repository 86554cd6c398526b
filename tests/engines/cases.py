"""What the tests of vLLM and SGLang share."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import openai
import pytest
import torch
import transformers

from atom_fast import SamplingParams, generate
from tests.grammar.tokenizing import new_llama

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 40
# A request's ordinary fields, and then ours.
CASES = [
    ({"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02}, {}),
    ({"top_k": 2}, {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_sequence_breakers": ["e"]}),
    ({}, {"xtc_probability": 0.5, "xtc_threshold": 0.05, "dialect": "llama.cpp"}),
    ({"repetition_penalty": 1.3, "frequency_penalty": 0.7}, {"top_n_sigma": 1.5}),
    ({"presence_penalty": 2.0, "logit_bias": {70: 7.5}}, {"penalty_window": 3}),
    ({"temperature": 0}, {"forced": [[33, 65]], "no_repeat_ngram": 2, "count_prompt": False}),
    ({}, {"thinking_budget": 30, "thinking_end": [60, 62], "mask_ranges": [[100, 200]]}),
]
EXPECTED = [
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9, min_p=0.02, dialect="vllm"),
    SamplingParams.from_openai({**CASES[1][0], **CASES[1][1]}, new_llama()),
    SamplingParams(xtc_probability=0.5, xtc_threshold=0.05, dialect="llama.cpp"),
    SamplingParams(repetition_penalty=1.3, frequency_penalty=0.7, top_n_sigma=1.5, dialect="vllm"),
    SamplingParams(presence_penalty=2, logit_bias={70: 7.5}, penalty_window=3, dialect="vllm"),
    SamplingParams(temperature=0, forced={33: 65}, no_repeat_ngram=2),
    SamplingParams(thinking_budget=30, thinking_end=[60, 62], mask_ranges=[(100, 200)]),
]
PROMPTS = [[1, *range(70 + 3 * number, 95 + 5 * number)] for number in range(len(CASES))]
DEAD_END = {"allowed_tokens": [10, 11, 12], "no_repeat_ngram": 1}  # After three tokens.
BAD = [
    ({"dry_multiplyer": 1}, "did you mean 'dry_multiplier'"),
    ({"xtc_probability": 2}, "xtc_probability"),
    ({"forced": [[0, 10**6]]}, "forced.*1000000"),
    ({"dry_multiplier": 1, "dry_sequence_breakers": ["no such token"]}, "no token contains"),
    ({"seed": 1}, "give seed in the request's own field"),
]


def save_bigram(folder):
    """A Llama whose logits are exact sums, and so have the same bits in every engine and batch."""
    tokenizer = new_llama()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=-len(tokenizer) // 64 * -64, num_hidden_layers=1, rms_norm_eps=1e-12, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight.random_(2).mul_(2).sub_(1)
    model.lm_head.weight.random_(-32, 33).div_(64)
    model.lm_head.weight[config.eos_token_id] = 0
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@functools.cache
def loaded(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def generated(name, prompt, params, seed, **options):
    seeded = SamplingParams(**vars(params) | {"seed": seed})
    options = {"max_new_tokens": LENGTH, "count_prompt": True, **options}
    return generate(*loaded(name), [prompt], seeded, **options)


def expected_tokens(name):
    """Case i has the seed i."""
    counted = [ours.get("count_prompt", True) for _, ours in CASES]
    return [
        generated(name, PROMPTS[i], EXPECTED[i], i, count_prompt=each)[0].tokens
        for i, each in enumerate(counted)
    ]


def require_offline():
    """Both engines would contact the outside."""
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.fail("run these tests through `make engine-check`, which cuts the network off")


@contextlib.contextmanager
def server(*command):
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", "8000"], start_new_session=True
    )
    try:
        client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="-", max_retries=0)
        deadline = time.monotonic() + 900
        while not _answers(client):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(1)
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _answers(client):
    try:
        return bool(client.models.list())
    except openai.APIError:
        return False


def check_server(client, field):
    """A real model, through the official client. `field` holds the extra arguments."""
    messages = [{"role": "user", "content": "Tell me a story."}]
    ordinary = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.5}

    def ask(ours, **options):
        body = {field: {"atom_fast": json.dumps(ours)}}
        options = {"seed": 7, "max_tokens": 10, **ordinary, **options}
        return client.chat.completions.create(
            model=SMOL, messages=messages, extra_body=body, **options
        )

    ours = {"xtc_probability": 0.5, "dry_multiplier": 0.8}
    params = SamplingParams.from_openai(ordinary | ours, loaded(SMOL)[1])
    texts = [each.text for each in generated(SMOL, messages, params, 7, n=2, max_new_tokens=10)]
    assert len(set(texts)) == 2
    with pytest.raises(openai.BadRequestError, match="did you mean 'dry_multiplier'"):
        ask(BAD[0][0])
    with pytest.raises(openai.InternalServerError, match="no allowed token"):
        ask(DEAD_END | {"count_prompt": False}, logprobs=True)
    assert [choice.message.content for choice in ask(ours, n=2).choices] == texts
    chunks = ask(ours, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == texts[0]

    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text(encoding="utf-8")
    example, names = page.split("```py\n")[1].split("```")[0], {"client": client}
    exec(example.replace("vllm_xargs", field), names)
    params = SamplingParams.from_openai({"top_p": 0.95, **ours}, loaded(SMOL)[1])
    (expected,) = generated(SMOL, messages, params, 7, max_new_tokens=10)
    assert names["answer"].choices[0].message.content == expected.text
