"""`<[id]>`, `<name>` and their negations."""

import itertools
import pickle
import random

import pytest
import torch
import transformers
from tokenizers import decoders

from atom_fast import Grammar, GrammarError, SamplingParams, Vocabulary, generate, reference
from tests.grammar import trees
from tests.grammar.tokenizing import listed, new_llama, text_of
from tests.grammar.walks import after, allowed, both, random_vocabulary, walk_together

A, B, AB, LEAD, TAIL, TAG, OPEN, CLOSE, UNUSED, EOS = range(10)
SMALL = Vocabulary._of(
    [b"a", b"b", b"ab", b"\xc3", b"\xa9", b"<b>", None, None, None, None],
    *(EOS, None, (), None),
    {OPEN: "<think>", CLOSE: "</think>", EOS: "</s>"},
)
IN_USE = [A, B, AB, LEAD, TAIL, TAG, OPEN, CLOSE]
THINKING = 'root ::= <think> !</think>* </think> answer\nanswer ::= "yes" | "no"'


def all_but(token):
    return [each for each in IN_USE if each != token]


@both
@pytest.mark.parametrize(
    ("body", "tokens", "expected"),
    [
        ("<think>", [], [OPEN]),
        ("<think>", [OPEN], [EOS]),
        ("<b>", [], [TAG]),
        ("<[008]>", [], [UNUSED]),
        ('"a" <[1]>', [], [A]),
        ('<[0]> "b"', [], [A]),
        ("<[0]>{2}", [A], [A]),
        ("!</think>", [], all_but(CLOSE)),
        ("!</s>", [], IN_USE),
        ("!<[0]>*", [LEAD, LEAD, OPEN], [*all_but(A), EOS]),
        ("!<[0]> | !<[1]>", [], IN_USE),
        ("!<[8]> | !<[1]>", [], IN_USE),
        ("!<[0]> | !<[0]>", [], all_but(A)),
        ('!<[0]> | "ab"', [], IN_USE),
        ('!<[2]> | "a"', [], all_but(AB)),
        ('<[0]> <think> | "ab"', [A], [B, OPEN]),
        ('<[3]> "a" | "é"', [LEAD], [A, TAIL]),
        ('<[3]> | "é"', [LEAD], [TAIL, EOS]),
        (". <think>", [LEAD], [TAIL]),
        ("<think>? !<[0]>", [OPEN], [*all_but(A), EOS]),
        ('<think> x | "a"\nx ::= <b> x', [], [A]),
        ("root <[0]> | <think>", [OPEN, A], [A, EOS]),
    ],
)
def test_meaning(make, body, tokens, expected):
    assert allowed(after(make(f"root ::= {body}", SMALL), tokens)) == expected


@both
def test_a_negation_that_leaves_no_token_is_no_way_on(make):
    vocabulary = Vocabulary([b"a", None, None], 2)
    assert allowed(make('root ::= "a" !<[0]> | <[1]>', vocabulary).matcher()) == [1]
    with pytest.raises(GrammarError, match="language is empty"):
        make("root ::= !<[0]>", vocabulary)


@both
def test_an_empty_token_is_read_by_its_id_or_as_no_text(make):
    grammar = make('root ::= <[0]> "a"', Vocabulary([b"", b"a", None], 2))
    assert allowed(grammar.matcher()) == [0]
    assert allowed(after(grammar, [0, 0])) == [0, 1]


@both
def test_a_name_of_several_tokens_is_refused(make):
    with pytest.raises(GrammarError, match=r"line 1, column 10: '<b>' .* tokens \[0, 1\]"):
        make("root ::= <b>", Vocabulary([b"<b>", b"<b>", None], 2))


@both
def test_markers_stay_outside_the_grammar(make):
    with pytest.raises(GrammarError, match="259 is a boundary marker"):
        make("root ::= <[259]>", Vocabulary.atom_stream())
    grammar = make("root ::= (!<[259]> | <[257]>)*", Vocabulary.atom_stream())
    assert allowed(grammar.matcher()) == [*range(256), 257, 258]
    whole = [b"a", b"\xc3a", b"\xff\xc3\xa9", b"\xe2\xf0\x9f\x98\x80", "\ufffd".encode()]
    broken = [b"\xc3", b"a\xa9", b"\xc0\x80", b"\xed\xa0\x80", b"\xc3\xa9\xa9", [0xC3, 257, 0xA9]]
    assert [each for each in whole + broken if 259 in allowed(after(grammar, each))] == whole


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([CLOSE], r"7 \('</think>'\) is not allowed: at the start .* token 6 \('<think>'\)$"),
        ([OPEN, EOS], r"after '<think>' .* token 7 \('</think>'\) or any token but 7 "),
    ],
)
def test_a_refusal_names_the_tokens(tokens, message):
    with pytest.raises(GrammarError, match=message):
        after(Grammar(THINKING, SMALL), tokens)


def compiled(text, vocabulary):
    try:
        return reference.Grammar(text, vocabulary)
    except GrammarError:
        with pytest.raises(GrammarError, match="language is empty"):
            Grammar(text, vocabulary)
        return None


def check_against_enumeration(seed):
    """Returns how many outputs could go on."""
    rng, texts = random.Random(seed), ["a", "ab", None]
    vocabulary = Vocabulary._of([b"a", b"ab", None, None], 3, None, (), None, {2: "<s>"})
    forms = [trees.Form(f"<[{token}]>", (token,)) for token in range(3)]
    forms += [trees.Form("!<s>", (0, 1)), trees.Form("!<[0]>", (1, 2))]
    rules = trees.random_rules(rng, ["a", "b"], forms=forms)
    sentences, starts = trees.enumerate_language(rules, "ab", 3)
    grammar = compiled(trees.render(rules, rng), vocabulary)
    assert (grammar is None) == (not starts), seed
    alive = 0
    for length in range(1, 4) if grammar else ():
        for tokens in itertools.product(range(3), repeat=length):
            ways = [filter(None, (texts[token], trees.stand_in(token))) for token in tokens]
            readings = set(map("".join, itertools.product(*ways)))
            if max(map(len, readings)) > 3:
                continue
            try:
                found = True, after(grammar, tokens).can_stop
            except GrammarError:
                found = False, False
            assert found == (bool(readings & starts), bool(readings & sentences)), (seed, tokens)
            alive += found[0]
    return alive


def test_the_reference_against_enumeration():
    assert sum(map(check_against_enumeration, range(60))) > 100


def check_random_forms(seed, cache_bytes):
    """Returns how many masks had a choice."""
    rng = random.Random(seed)
    alphabet = trees.random_alphabet(rng)
    if seed % 10:
        plain = random_vocabulary(rng, alphabet, long_tokens=2)
        size = len(plain)
        more = [None, None, None, b"<b>"]
        later, first = [*plain.tokens, *more], [*plain._first_tokens, *more]
        names = {size: "<s>", size + 1: "</think>", plain.eos_ids[0]: "</s>"}
        vocabulary = Vocabulary._of(later, plain.eos_ids, first, (), None, names)
        ids = rng.sample([each for each in range(size + 4) if each not in plain.eos_ids], 3)
        ids += [later.index(b"a")] if b"a" in later else []
        spellings = ["<s>", "<b>", "!</think>", "!</s>"]
    else:
        vocabulary, ids, spellings = Vocabulary.atom_stream(), [97, 0xC3, 257], ["!<[259]>"]
    spellings += [f"{sign}<[{token}]>" for token in ids for sign in ("", "!")]
    forms = [trees.Form(each) for each in rng.sample(spellings, 4)]
    text = trees.render(trees.random_rules(rng, alphabet, forms=forms), rng)
    if (slow := compiled(text, vocabulary)) is None:
        return 0
    try:
        return walk_together(
            Grammar._with_cache_bytes(text, vocabulary, cache_bytes), slow, rng, 15
        )
    except (AssertionError, GrammarError) as error:
        raise AssertionError(f"seed {seed}, grammar {text!r}") from error


@pytest.mark.parametrize(("seeds", "cache_bytes"), [(range(100), 1 << 20), (range(100, 140), 0)])
def test_random_grammars_against_the_reference(seeds, cache_bytes):
    assert sum(check_random_forms(seed, cache_bytes) for seed in seeds) > 4 * len(seeds)


def thinker(tokenizer, is_special):
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=is_special)
    return tokenizer, *tokenizer.convert_tokens_to_ids(["<think>", "</think>"])


special_or_not = pytest.mark.parametrize("is_special", [True, False], ids=["special", "added"])


@special_or_not
def test_a_tokenizers_names_survive_pickling(is_special):
    tokenizer, opening, closing = thinker(new_llama(), is_special)
    grammar = Grammar(THINKING, Vocabulary.from_tokenizer(tokenizer, len(tokenizer) + 9))
    expected = sorted({*range(len(tokenizer))} - {tokenizer.eos_token_id})
    for each in (grammar, pickle.loads(pickle.dumps(grammar))):
        assert allowed(after(each, [opening])) == expected
        assert closing not in allowed(after(each, [opening, closing]))
    with pytest.raises(GrammarError, match="no token is '</think>'"):
        Grammar(THINKING, Vocabulary.from_tokenizer(tokenizer, closing))


@both
@special_or_not
def test_only_the_very_first_token_loses_its_space(make, is_special):
    tokenizer, opening, _ = thinker(listed(["▁yes", "yes"], decoders.Metaspace()), is_special)
    grammar = make(
        'root ::= <think>? "yes" | <think> " yes!"', Vocabulary.from_tokenizer(tokenizer)
    )
    assert after(grammar, [0]).can_stop
    assert not after(grammar, [opening, 0]).can_stop
    assert text_of(tokenizer, [opening, 0]) == "<think> yes"


@special_or_not
@pytest.mark.parametrize("loop", ["ours", "transformers"])
def test_a_model_thinks_and_then_answers(is_special, loop):
    pieces = ["yes", "no", "y", "es", "Ã", "hm"]
    tokenizer, opening, closing = thinker(listed(pieces, decoders.ByteLevel()), is_special)
    eos, prompts = tokenizer.eos_token_id, [[5]] * 6
    torch.manual_seed(0)
    ends = {"bos_token_id": eos, "eos_token_id": eos, "pad_token_id": eos}
    config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_head=1, n_layer=1, **ends)
    model = transformers.GPT2LMHeadModel(config).eval()
    if loop == "ours":
        params = SamplingParams(seed=0)
        done = generate(model, tokenizer, prompts, params, max_new_tokens=99, grammar=THINKING)
        outputs = [list(each.tokens) for each in done]
        assert [each.text for each in done] == [text_of(tokenizer, each[:-1]) for each in outputs]
        assert all(each.text.startswith("<think>") for each in done)
    else:
        processor = Grammar(THINKING, Vocabulary.from_tokenizer(tokenizer)).logits_processor()
        options = {"do_sample": True, "max_new_tokens": 99, "logits_processor": [processor]}
        outputs = model.generate(torch.tensor(prompts), **options)[:, 1:].tolist()
    for tokens in outputs:
        assert tokens[0] == opening
        assert max(tokens) < len(tokenizer)
        assert text_of(tokenizer, tokens[tokens.index(closing) + 1 : tokens.index(eos)]) in (
            "yes",
            "no",
        )
    assert max(tokens.index(closing) for tokens in outputs) > 3
