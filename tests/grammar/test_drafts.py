"""Looking ahead: `forced_bytes` and `bitmasks`, in both engines and the reference."""

import random

import numpy as np
import pytest
import torch

from atom_fast import Grammar, GrammarError, Vocabulary, reference
from tests.grammar import trees
from tests.grammar.tokenizing import byte_vocabulary
from tests.grammar.walks import (
    BYTES,
    EOS,
    after,
    allowed,
    both,
    ids_in,
    random_vocabulary,
    with_first_space_stripped,
)

PIECES = [*BYTES.tokens, b" the", b"the", b" cat", b"ab", b"", b"a\xc3"]
VOCABULARIES = {
    "pieces": lambda: Vocabulary(PIECES, EOS),
    "first space dropped": lambda: with_first_space_stripped(PIECES, EOS),
    "id stream": Vocabulary.atom_stream,
}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def engines(text, pattern, vocabulary=BYTES):
    made = Grammar(text, vocabulary), reference.Grammar(text, vocabulary)
    return *made, Grammar.from_regex(pattern, vocabulary)


def rows_of(masks):
    return list(map(ids_in, masks))


def look_ahead_together(fast, slow, rng, steps):
    """Returns how many bytes were forced, and how many drafts led to a mask."""
    ours, theirs, size = fast.matcher(), slow.matcher(), len(fast.vocabulary)
    forced = drafted = 0
    for _ in range(steps):
        expected = theirs.forced_bytes()
        assert ours.forced_bytes() == expected
        if not (options := allowed(theirs)):
            break
        ahead, drafts = ours.fork(), []
        while len(drafts) < 3 and (onward := allowed(ahead)):
            drafts.append(rng.choice(onward))
            ahead.accept(drafts[-1])
        if rng.random() < 0.5:
            drafts.insert(rng.randint(0, len(drafts)), rng.choice([-1, rng.randrange(size)]))
        masks = ours.bitmasks(drafts)
        assert torch.equal(masks, theirs.bitmasks(drafts)), drafts
        assert allowed(ours) == options
        assert (ours.can_stop, ours.is_finished) == (theirs.can_stop, theirs.is_finished)
        forced, drafted = forced + len(expected), drafted + int(masks[1:].any(1).sum())
        if theirs.is_finished:
            break
        ours.accept(token := rng.choice(options))
        theirs.accept(token)
    return np.array([forced, drafted])


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_random_grammars(cache_bytes):
    counts = 0
    for seed in range(cache_bytes, cache_bytes + 60):
        rng = random.Random(seed)
        alphabet = trees.random_alphabet(rng)
        text = trees.render(trees.random_rules(rng, alphabet), rng)
        vocabulary = random_vocabulary(rng, alphabet)
        try:
            slow = reference.Grammar(text, vocabulary)
        except GrammarError:
            continue
        fast = Grammar._with_cache_bytes(text, vocabulary, cache_bytes)
        counts += look_ahead_together(fast, slow, rng, 5)
    assert (counts > [20, 150]).all()


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ('root ::= "the cat" "ab"?', "the cat(ab)?"),
        ('root ::= " the" ("aé" | "aè")+ "日"', " the(aé|aè)+日"),
    ],
)
def test_both_engines_on_every_kind_of_vocabulary(name, text, pattern):
    ours, slow, guided = engines(text, pattern, VOCABULARIES[name]())
    for fast in (ours, guided):
        assert (look_ahead_together(fast, slow, random.Random(1), 16) > 5).all()


def test_token_forms():
    text = 'root ::= "ab" (<[7]> | "c") "de" !<[8]> "é" <[9]> "f"'
    grammars = Grammar(text, BYTES), reference.Grammar(text, BYTES)
    assert (look_ahead_together(*grammars, random.Random(0), 12) > 5).all()
    for grammar in grammars:
        found = [after(grammar, b"ab\7dex"[:count]).forced_bytes() for count in range(7)]
        assert found == [b"ab", b"b", b"", b"de", b"e", b"", "é".encode()]


def test_forced_bytes_end_at_a_choice_and_where_the_sentence_may():
    for grammar in engines('root ::= "a" [éè] "bc" "de"?', "a[éè]bc(de)?"):
        tokens = [*"aébcde".encode(), EOS]
        found = [after(grammar, tokens[:count]).forced_bytes() for count in range(9)]
        assert found == [b"a\xc3", b"\xc3", b"", b"bc", b"c", b"", b"e", b"", b""]


def test_forced_bytes_are_limited():
    for grammar in engines('root ::= "a"{300} "b"', "a{300}b"):
        assert grammar.matcher().forced_bytes() == b"a" * 256
        assert after(grammar, b"a" * 290).forced_bytes() == b"a" * 10 + b"b"


def test_forced_bytes_are_the_sentences_text_whatever_the_tokens_are():
    for grammar in engines('root ::= "the cat"', "the cat", VOCABULARIES["first space dropped"]()):
        assert grammar.matcher().forced_bytes() == b"the cat"
        assert after(grammar, [PIECES.index(b" the")]).forced_bytes() == b" cat"
    for grammar in engines('root ::= "aé"', "aé", Vocabulary.atom_stream()):
        assert after(grammar, [97, 259]).forced_bytes() == "é".encode()
        rows = rows_of(grammar.matcher().bitmasks([97, 259, 0xC3, 259]))
        assert rows == [[97], [0xC3, *range(259, 265)], [0xC3], [0xA9], []]


@pytest.mark.parametrize(
    ("text", "forced"),
    [
        (b"", b"{"),
        (b"{", b""),
        (b'{ "', b'name"'),
        (b'{"name": "x"', b""),
        (b'{"name": "x", "ok": t', b"rue"),
    ],
)
def test_a_schema_leaves_white_space_open(text, forced):
    assert after(Grammar.from_json_schema(SCHEMA, BYTES), text).forced_bytes() == forced


def test_looking_ahead_in_a_schema_agrees_with_plain_steps():
    grammar = Grammar.from_json_schema(SCHEMA, byte_vocabulary(b"name", b'":', b'", "'))
    tokens = [*'{"name": "é\\n", "ok": false}'.encode(), *grammar.vocabulary.eos_ids]
    plain = [allowed(after(grammar, tokens[:count])) for count in range(len(tokens) + 1)]
    next_bytes = [[each for each in ids if each < 256] for ids in plain]
    only = bytes(options[0] if len(options) == 1 else 0 for options in next_bytes)
    matcher = grammar.matcher()
    for count, token in enumerate(tokens):
        assert matcher.forced_bytes() == only[count:].partition(b"\0")[0]
        assert rows_of(matcher.bitmasks(tokens[count:])) == plain[count:]
        matcher.accept(token)


def test_rows_after_a_refusal_padding_and_eos():
    for grammar in engines('root ::= "ab"', "ab"):
        matcher = grammar.matcher()
        assert rows_of(matcher.bitmasks([])) == [[97]]
        assert rows_of(matcher.bitmasks([97, 97, 98])) == [[97], [98], [], []]
        assert rows_of(matcher.bitmasks(torch.tensor([-1, 97]))) == [[97], [], []]
        rows = rows_of(matcher.bitmasks(np.array([97, 98, EOS, EOS, 97])))
        assert rows == [[97], [98], [EOS], [EOS], [EOS], []]
        assert not matcher.is_finished
        ended = after(grammar, [97, 98, EOS])
        assert rows_of(ended.bitmasks([97])) == [[EOS], []]
        assert ended.is_finished


@both
def test_a_dead_end_raises_only_once_the_matcher_is_there(make):
    grammar = make('root ::= "ab"', Vocabulary([b"a", None], 1))
    assert rows_of(grammar.matcher().bitmasks([0, 0])) == [[0], [], []]
    with pytest.raises(GrammarError, match="cannot spell"):
        after(grammar, [0]).bitmasks([])


@pytest.mark.parametrize(
    ("drafts", "error", "message"),
    [
        ([97, 257], GrammarError, "token 257 is outside the vocabulary of 257"),
        ([97, -2], ValueError, "each draft must be at least -1, not -2"),
        ([97, 1.0], TypeError, "each draft must be an integer, not float"),
        (torch.tensor([[97]]), TypeError, "each draft must be an integer, not list"),
        (b"ab", TypeError, "drafts must be a sequence, not bytes"),
        ([97] * 1025, ValueError, "at most 1,024"),
    ],
)
def test_bad_drafts(drafts, error, message):
    matcher = Grammar('root ::= "ab"', BYTES).matcher()
    with pytest.raises(error, match=message):
        matcher.bitmasks(drafts)
    assert allowed(matcher) == [97]
