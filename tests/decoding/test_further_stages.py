"""What `generate` and its command add to DRY and the thinking budget."""

import dataclasses
import json

import pytest
import torch
from click.testing import CliRunner

from atom_fast import AtomTokenizer, SamplerLogitsProcessor, SamplingParams, generate, invariant
from atom_fast._adapters import hub
from atom_fast.cli import main
from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<think>"


@pytest.fixture(scope="module")
def thinker():
    tokenizer = new_llama()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    return tiny(vocab_size=len(tokenizer), pad_token_id=0, bos_token_id=1), tokenizer


def test_the_usual_breakers_apply_unless_others_are_given():
    """Only "a" and ":" can be drawn, and without DRY always ":"."""
    fields = {"allowed_tokens": list(b"a:"), "logit_bias": {ord(":"): 50}, "dry_multiplier": 1000}
    params = SamplingParams(**fields, temperature=0)

    def text(**changes):
        given = dataclasses.replace(params, **changes)
        return generate(tiny(), AtomTokenizer(), "x", given, max_new_tokens=4)[0].text

    assert text() == "::::"
    assert text(dry_breakers=None) == text(dry_breakers=[ord("a")]) == ":::a"


@pytest.mark.parametrize("count_prompt", [False, True])
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_thought_is_closed_wherever_it_was_opened(thinker, count_prompt, draft):
    model, tokenizer = thinker
    start, end = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    params = SamplingParams(thinking_budget=3, allowed_tokens=[7], seed=0)
    prompts = [[5, start], [5, start, 7], [start, 7, end], [5, 6]]
    given = [params] * 3 + [dataclasses.replace(params, forced={0: start})]
    options = {"count_prompt": count_prompt, "draft": draft, "max_new_tokens": 6}
    assert [each.tokens for each in generate(model, tokenizer, prompts, given, **options)] == [
        [7, 7, 7, end, 7, 7],
        [7, 7, end, 7, 7, 7],
        [7] * 6,
        [start, 7, 7, 7, end, 7],
    ]


def test_each_thought_has_the_whole_budget_in_our_loop_and_in_theirs(thinker):
    model, tokenizer = thinker
    tags = {"thinking_start": [5], "thinking_end": [8, 9]}
    params = SamplingParams(thinking_budget=2, **tags, allowed_tokens=[7], forced={2: 5}, seed=0)
    prompt, expected = [6, 5, 7, 7, 8], [9, 7, 5, 7, 7, 8, 9, 7]
    assert generate(model, tokenizer, [prompt], params, max_new_tokens=8)[0].tokens == expected
    processors = [SamplerLogitsProcessor(params)]
    ids = model.generate(torch.tensor([prompt]), logits_processor=processors, max_new_tokens=8)
    assert ids[0, 5:].tolist() == expected


def test_a_tokenizer_may_have_breakers_that_the_model_lacks(thinker):
    wider, params = new_llama(), SamplingParams(dry_multiplier=1, seed=0)
    wider.add_tokens(["<think>", "</think>", "tool:"])
    found, expected = (
        generate(thinker[0], x, [[5]], params, max_new_tokens=9) for x in (wider, thinker[1])
    )
    assert found == expected


def test_a_tokenizer_without_tags_is_refused():
    with pytest.raises(ValueError, match="a thinking budget needs thinking_end"):
        generate(tiny(), AtomTokenizer(), "x", SamplingParams(thinking_budget=3), max_new_tokens=1)


def test_the_command(thinker, monkeypatch):
    model, tokenizer = thinker
    monkeypatch.setattr(hub, "load_model", lambda *_: thinker)

    def run(options):
        command = f"generate -m m hello -n 30 --seed 1 --jsonl {options}".split()
        return CliRunner().invoke(main, command, catch_exceptions=False)

    def assert_same(options, prompt="hello", **fields):
        with invariant(model):
            params = SamplingParams(seed=1, **fields)
            (expected,) = generate(model, tokenizer, prompt, params, max_new_tokens=30)
        assert json.loads(run(options).stdout)["tokens"] == expected.tokens
        return expected.tokens

    chat = [{"role": "system", "content": "Hush"}, {"role": "user", "content": "hello"}]
    tokens = assert_same("--system Hush --thinking-budget 2", chat, thinking_budget=2)
    assert tokenizer.decode(tokens[2]) == "</think>"
    assert_same(
        "--thinking-budget 2 --thinking-end </think>",
        thinking_budget=2,
        thinking_end=tokenizer.encode("</think>", add_special_tokens=False),
    )
    assert_same(
        "--xtc-probability 1 --xtc-threshold 0.02 --top-n-sigma 2",
        xtc_probability=1,
        xtc_threshold=0.02,
        top_n_sigma=2,
    )
    dry = {"dry_multiplier": 9, "dry_allowed_length": 0, "top_k": 2}
    flags = "--dry-multiplier 9 --dry-allowed-length 0 --top-k 2"
    assert_same(f"{flags} --dry-breaker none", **dry, dry_breakers=None)
    holders = [n for n in range(len(tokenizer)) if "e" in tokenizer.decode(n)]
    assert_same(f"{flags} --dry-breaker e", **dry, dry_breakers=holders)
    assert "--dry-breaker needs --dry-multiplier" in run("--dry-breaker e").stderr
    assert "need --thinking-budget" in run("--thinking-end e").stderr
