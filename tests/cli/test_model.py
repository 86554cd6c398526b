"""The options that choose a model."""

import json

import pytest
import torch
from click.testing import CliRunner

from atom_fast import SamplingParams, generate, invariant, score
from atom_fast._adapters import hub
from atom_fast.cli import main
from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

TEXT = "the ferry and the piano"


def saved(folder, kind):
    tokenizer = new_llama()
    tiny(kind, vocab_size=len(tokenizer), pad_token_id=0, bos_token_id=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "text").write_text(TEXT)
    return str(folder)


def run(command, name, *options):
    given = [TEXT, "-n", "4", "--seed", "1", "--logprobs", "0"]
    given = given if command == "generate" else [f"{name}/text", "--json"]
    return CliRunner().invoke(main, [command, "-m", name, *given, *options], catch_exceptions=False)


def printed(name, *options):
    generated, scored = (json.loads(run(x, name, *options).stdout) for x in ("generate", "score"))
    return generated["logprobs"], scored["baseline"]["nats"]


def computed(model, tokenizer):
    (made,) = generate(model, tokenizer, TEXT, SamplingParams(seed=1), max_new_tokens=4, logprobs=0)
    return made.logprobs, score(model, tokenizer, TEXT).nats


def test_the_model_is_invariant_by_default_and_has_the_type_asked_for(tmp_path):
    name = saved(tmp_path, "llama")
    model, tokenizer = hub.load_model(name, "bfloat16")
    assert model.dtype == torch.bfloat16
    plain = computed(model, tokenizer)
    with invariant(model):
        assert printed(name, "--dtype", "BFloat16") == computed(model, tokenizer) != plain
    assert printed(name, "--dtype", "bfloat16", "--no-invariant") == plain
    assert printed(name, "--no-invariant") == computed(*hub.load_model(name)) != plain


@pytest.mark.parametrize("command", ["generate", "score"])
def test_a_model_that_does_not_allow_it_is_refused_only_on_request(tmp_path, command):
    name = saved(tmp_path, "mixtral")
    assert run(command, name).exit_code == 0
    result = run(command, name, "--invariant")
    assert result.exit_code == 1
    assert "MixtralForCausalLM cannot be made invariant" in result.stderr
