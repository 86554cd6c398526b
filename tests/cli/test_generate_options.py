"""Stop strings, drafts, batches and JSON Lines in `atom-fast generate`, on a tiny model."""

import copy
import functools
import json
import math

import pytest
import torch
import transformers

from atom_fast import Completion, SamplingParams, generate, invariant
from atom_fast._adapters import hub
from atom_fast.cli.generate import _fields
from tests.cli.test_generate import CHAT_MODEL, run, the_one_line

SEEDED = SamplingParams(seed=1)


def tiny(name=hub.MODEL, dtype="auto"):
    return _tiny(name)


@functools.cache
def _tiny(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    torch.manual_seed(len(name))
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **sizes
    )
    return transformers.GPT2LMHeadModel(config).eval(), tokenizer


@pytest.fixture(autouse=True)
def tiny_models(monkeypatch):
    monkeypatch.setattr(hub, "load_model", tiny)


def expected(prompts, params=SEEDED, **options):
    with invariant(tiny()[0]):
        return generate(*tiny(), prompts, params, max_new_tokens=6, **options)


def records(result):
    return list(map(json.loads, result.stdout.split("\n")[:-1]))


def test_stop_strings():
    (whole,) = expected("The ferry")
    stop = whole.text[6:10]
    result = run("The ferry", "--seed", 1, "--stop", "never said", "--stop", stop)
    assert (result.stdout, result.stderr) == (whole.text.partition(stop)[0] + "\n", "")
    assert "--stop must not be empty" in run("x", "--stop", "").stderr


def test_one_record():
    (whole,) = expected("The ferry")
    fields = {"text": whole.text, "tokens": whole.tokens, "finish_reason": "length"}
    found = records(run("The ferry", "--seed", 1, "--jsonl"))
    assert found == [{"prompt": "The ferry", "index": 0, **fields}]


@pytest.mark.parametrize("chat", [False, True])
def test_lines_completions_and_batches(chat):
    texts, sizes = ["The ferry is late", "Été"], []
    options = ["--lines", "--completions", 2, "--batch-size", 2, "--seed", 1, *["--chat"] * chat]
    with tiny()[0].lm_head.register_forward_hook(lambda _, __, out: sizes.append(len(out))):
        found = records(run("-", *options, input="\ufeffThe ferry is late\r \r\nÉté\n"))
    assert max(sizes) == 2
    assert [(x["prompt"], x["index"]) for x in found] == [(x, i) for x in texts for i in (0, 1)]
    prompts = [[{"role": "user", "content": text}] if chat else text for text in texts]
    assert [x["tokens"] for x in found] == [x.tokens for x in expected(prompts, n=2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["\n \n", "--lines"], "every line is blank"), (["a\udcff", "--chat"], "surrogates")],
    ids=["blank", "bytes"],
)
def test_bad_prompts(arguments, message):
    assert message in the_one_line(run(*arguments))


@pytest.mark.parametrize("top", [0, 2])
def test_logprobs(top):
    (found,) = records(run("The ferry", "--seed", 1, "--logprobs", top))
    (whole,) = expected("The ferry", logprobs=top)
    assert found["logprobs"] == whole.logprobs
    pairs = [[(x["token"], x["logprob"]) for x in best] for best in found["top_logprobs"]]
    assert pairs == [list(best.items()) for best in whole.top_logprobs]
    assert list(map(len, pairs)) == [top] * 6


def test_an_impossible_token_is_null():
    completion = Completion("", [1], "stop", logprobs=[-math.inf], top_logprobs=[{2: -math.inf}])
    fields = _fields(completion)
    assert (fields["logprobs"], fields["top_logprobs"][0][0]["logprob"]) == ([None], None)


def test_a_failed_completion_is_printed_with_its_cause(tmp_path):
    (tmp_path / "g").write_text('root ::= "!"')
    result = run("x", "--grammar", tmp_path / "g", "--min-tokens", 3, "--jsonl")
    (found,) = records(result)
    assert (result.exit_code, found["text"], found["finish_reason"]) == (1, "!", "error")
    assert "min_tokens" in found["error"]
    assert "1 of 1 completions failed" in result.stderr


@pytest.mark.parametrize("draft", ["lookup", "another"])
def test_drafts_are_made_and_change_nothing(draft, tmp_path):
    (tmp_path / "g").write_text('root ::= "one two three four five " [a-z]+')
    arguments, lengths = ["x", "--seed", 1, "--grammar", tmp_path / "g", "-n", 24], []
    head = (tiny() if draft == "lookup" else tiny(draft))[0].lm_head
    with head.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1])):
        drafted = run(*arguments, "--draft", draft)
    # A draft model as large as the model is tried, but never pays for a longer pass.
    assert max(lengths) > 1 if draft == "lookup" else lengths
    assert drafted.stdout == run(*arguments).stdout


def test_the_generation_config_and_options_over_it(monkeypatch):
    config = copy.deepcopy(tiny()[0].generation_config)
    monkeypatch.setattr(tiny()[0], "generation_config", config)
    (greedy,) = expected("The ferry", SamplingParams(temperature=0))
    assert run("The ferry", "--generation-config").stdout == greedy.text + "\n"

    config.update(do_sample=True, top_k=3, temperature=0.01)
    (hot,) = expected("The ferry", SamplingParams(top_k=3, seed=1))
    result = run("The ferry", "--generation-config", "--seed", 1, "--temperature", 1)
    assert result.stdout == hot.text + "\n" != greedy.text + "\n"

    config.stop_strings = hot.text[6:10]
    result = run("The ferry", "--generation-config", "--seed", 1, "--temperature", 1)
    assert (result.stdout, result.stderr) == (hot.text.partition(config.stop_strings)[0] + "\n", "")


def test_fuse_head():
    (whole,) = expected("The ferry", SamplingParams(top_k=5, seed=1))
    assert run("The ferry", "--seed", 1, "--top-k", 5, "--fuse-head").stdout == whole.text + "\n"
    with tiny()[0].lm_head.register_forward_hook(lambda *_: None):
        assert "GPT2LMHeadModel cannot be fused" in the_one_line(run("x", "--fuse-head"))
