"""Whatever is drafted, `generate` gives what it gives with no drafts, in fewer passes."""

import copy
import dataclasses
import random

import pytest
import torch

from atom_fast import Grammar, GrammarError, Intervention, Vocabulary, generate
from atom_fast import SamplingParams as Params
from atom_fast.decoding import _drafts
from atom_fast.decoding._generate import new_loop
from atom_fast.decoding._odds import PassCosts, best_length
from tests.decoding.test_generate import ATOMS, GREEDY, forcing, like, tiny
from tests.decoding.test_options import shapes_of

CPU = PassCosts(torch.device("cpu"))
SCHEMA = {
    "type": "object",
    "properties": {"harbour": {"type": "boolean"}, "ferries": {"enum": ["none", "some"]}},
    "required": ["harbour", "ferries"],
    "additionalProperties": False,
}


def passes(model, prompts, params, **options):
    """The finished loop, and how many passes the model made."""
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: seen.append(1)):
        loop = new_loop(model, ATOMS, prompts, params, **options)
        list(loop.run())
    return loop, len(seen)


def blurred(model):
    """A draft model that is often right."""
    torch.manual_seed(1)
    twin = copy.deepcopy(model)
    twin.get_output_embeddings().weight.data.mul_(1 + 0.7 * torch.randn(266, 16))
    return twin


@pytest.fixture
def eager(monkeypatch):
    """Every guess is sent, up to four."""
    monkeypatch.setattr(_drafts, "best_length", lambda rows, *_: min(max(map(len, rows)), 4))


@pytest.mark.parametrize("draft", ["lookup", "model"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "bloom"])
@pytest.mark.parametrize("seed", range(2))
def test_any_call_gives_the_same_completions(eager, draft, kind, seed):
    rng, model = random.Random(f"{kind}{seed}"), tiny(kind)
    prompts = ["".join(rng.choices("abc", k=rng.randint(1, 9))) for _ in range(4)]
    params = [
        Params(
            seed=rng.randrange(99),
            temperature=rng.choice([0, 2]),
            frequency_penalty=rng.choice([0, 0.3]),
            min_tokens=rng.choice([0, 6]),
            allowed_tokens=[*b"abc", 258],
            logit_bias={258: -4},
        )
        for _ in prompts
    ]
    options = {
        "max_new_tokens": [rng.randint(12, 24) for _ in prompts],
        "grammar": rng.choice([None, [None, 'root ::= ("abc" | "b")+', None, 'root ::= "ab"{5}']]),
        "count_prompt": rng.random() < 0.5,
        "stop": ["cabc"],
        "logprobs": 2,
        "n": 2,
        "strict": False,
    }
    plain = generate(model, ATOMS, prompts, params, **options)
    drafting = "lookup" if draft == "lookup" else blurred(model)
    loop, _ = passes(model, prompts, params, draft=drafting, batch_size=6, **options)
    assert loop.accepted > 0
    assert loop.accepted < loop.drafted or (draft, kind) == ("model", "bloom")  # Too sure to miss.
    for found, expected in zip(loop.completions(), plain, strict=True):
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert list(map(list, found.top_logprobs)) == list(map(list, expected.top_logprobs))
        figures = {"logprobs": expected.logprobs, "top_logprobs": expected.top_logprobs}
        assert dataclasses.replace(found, **figures) == expected


def test_a_copy_with_an_edit_takes_few_passes():
    text = b"The night ferry leaves the harbour at nine, and is back by dawn."
    edited = text.replace(b"nine", b"ten")
    loop, count = passes(tiny(), [list(text)], forcing(edited), max_new_tokens=63, draft="lookup")
    assert loop.completions()[0].text == edited.decode()
    assert count < 20


def test_lookup_sends_next_to_nothing_where_it_is_never_right():
    text = random.Random(0).choices(b"abcdefghijklmnopqrstuvwxyz", k=100)
    shapes = shapes_of("x", forcing(text), max_new_tokens=100, draft="lookup")
    assert sum(width > 1 for _, width in shapes[1:]) <= 5


@pytest.mark.parametrize("kind", ["gbnf", "schema"])
def test_what_a_grammar_forces_is_drafted(kind):
    grammar = r'root ::= "{\"harbour\":" ("true" | "false") ",\"ferries\":\"none\"}"'
    if kind == "schema":
        grammar = Grammar.from_json_schema(SCHEMA, Vocabulary.atom_stream())
    params = Params(seed=0, mask_ranges=[(9, 32), (259, 265)])
    options = {"max_new_tokens": 50, "grammar": grammar}
    loop, count = passes(tiny(), "x", params, draft="lookup", **options)
    assert loop.completions() == generate(tiny(), ATOMS, "x", params, **options)
    assert count < len(loop.completions()[0].tokens) / 2


def test_a_good_draft_model_shares_the_noise(monkeypatch):
    model, params = tiny(), Params(seed=0, temperature=3, mask_ranges=[(258, 258)])
    twin = copy.deepcopy(model)
    monkeypatch.setattr(_drafts, "count_weights", lambda each: 1 if each is twin else 20)
    loop, count = passes(model, "x", params, max_new_tokens=60, draft=twin)
    assert loop.accepted == loop.drafted
    assert count < 25


def test_a_draft_model_that_does_not_pay_is_seldom_run():
    small, seen = like("llama", hidden_size=8), []
    small.get_input_embeddings().register_forward_pre_hook(lambda *_: seen.append(1))
    params = Params(temperature=0, frequency_penalty=9, mask_ranges=[(258, 258)])
    loop, _ = passes(tiny(), "x", params, max_new_tokens=100, draft=small)
    assert (loop.drafted, len(seen)) == (0, 4)


def test_a_draft_model_may_fail_or_end_or_be_wider(eager):
    broken, short = like("llama"), like("gpt2", n_positions=6, vocab_size=300)
    broken.lm_head.weight.data.fill_(torch.nan)
    plain = generate(tiny(), ATOMS, "ab", GREEDY, max_new_tokens=12)
    for draft in (broken, short):
        assert generate(tiny(), ATOMS, "ab", GREEDY, max_new_tokens=12, draft=draft) == plain


@pytest.mark.parametrize(
    "fields", [{"zero_heads": [[0, 1]]}, {"patch": [{"layer": 0, "source": "other"}]}], ids=str
)
def test_drafts_leave_an_intervention_as_it_is(eager, fields):
    params = Params(seed=0, allowed_tokens=[*b"ab"], temperature=2)
    options = {"max_new_tokens": 16, "intervention": Intervention(**fields)}
    plain = generate(tiny(), ATOMS, ["abab", "b"], params, **options)
    assert generate(tiny(), ATOMS, ["abab", "b"], params, draft="lookup", **options) == plain


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_row_fails_inside_a_draft_where_it_fails_without(eager, draft):
    params = [Params(temperature=0, mask_ranges=[(102, 102), (259, 265)]), forcing(b"abcx")]
    options = {"max_new_tokens": 9, "grammar": 'root ::= "abcdefg"', "strict": False}
    draft = "lookup" if draft == "lookup" else blurred(tiny())
    found = generate(tiny(), ATOMS, ["x", "y"], params, draft=draft, **options)
    assert found == generate(tiny(), ATOMS, ["x", "y"], params, **options)
    assert [(each.text, each.finish_reason) for each in found] == [
        ("abcde", "error"),
        ("abc", "error"),
    ]
    with pytest.raises(GrammarError, match="row 0: the forced"):
        generate(tiny(), ATOMS, "y", params[1], draft=draft, **{**options, "strict": True})


def test_the_length_follows_the_chances_and_the_batch():
    assert best_length([[0.1] * 9], CPU) == best_length([[]], CPU) == 0
    assert 0 < best_length([[0.6] * 9], CPU) < best_length([[0.95] * 9], CPU) == 9
    assert best_length([[0.6] * 9, *[[]] * 30], CPU) == 0
    assert best_length([[0.6] * 9], CPU, cost_per_guess=1) == 0


@pytest.mark.parametrize(
    ("model", "draft", "error", "message"),
    [
        ("mamba", "lookup", ValueError, "MambaForCausalLM cannot take tokens back"),
        ("llama", lambda: tiny("mamba"), ValueError, "MambaForCausalLM cannot take tokens back"),
        ("llama", lambda: like("llama", vocab_size=2000), ValueError, "vocabulary.*2,000.*266"),
        ("llama", "ngram", ValueError, "draft must be None, 'lookup' or a model"),
        ("llama", True, TypeError, "draft must be .* not bool"),
    ],
)
def test_a_bad_draft_is_refused_by_name(model, draft, error, message):
    draft = draft() if callable(draft) else draft
    with pytest.raises(error, match=message):
        generate(tiny(model), ATOMS, "x", GREEDY, max_new_tokens=1, draft=draft)
