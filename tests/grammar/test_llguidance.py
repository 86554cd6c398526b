"""JSON Schema and regular expressions, behind the same matcher."""

import json
import pickle
import random
import sys
from types import MappingProxyType

import llguidance
import pytest

from atom_fast import Grammar, GrammarError, Vocabulary
from tests.grammar.tokenizing import (
    GPT2,
    LLAMA,
    allowed,
    byte_vocabulary,
    load,
    random_output,
    text_of,
    vocabulary_for,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
VOCABULARIES = {
    "odd": lambda: byte_vocabulary(b"ab", b"ab", b"", None, b"\xff<eos>", b"a\xc3", b"<eos>"),
    "two ends": lambda: Vocabulary([b"a", *byte_vocabulary().tokens], [0, 257]),
    "atoms": Vocabulary.atom_stream,
    "llama": lambda: vocabulary_for(LLAMA),
}


def after(grammar, text):
    matcher = grammar.matcher()
    for byte in text:
        matcher.accept(byte)
    return matcher


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("the cat(ab)?", 'root ::= "the cat" "ab"?'),
        (" ?(ab|aé)*", 'root ::= " "? ("ab" | "aé")*'),
        ('[^a]{1,3}/"\n', 'root ::= [^a]{1,3} "/\\"\\n"'),
        ("(?s:.*)", "root ::= .*"),
        ("", 'root ::= ""'),
    ],
)
def test_a_regex_walks_as_the_same_ebnf_does(name, pattern, text):
    vocabulary, rng = VOCABULARIES[name](), random.Random(0)
    ours, theirs = Grammar(text, vocabulary), Grammar.from_regex(pattern, vocabulary)
    exact, guided, length = ours.matcher(), theirs.matcher(), 0
    for _ in range(150):
        options = allowed(exact)
        assert (allowed(guided), guided.can_stop) == (options, exact.can_stop)
        with pytest.raises(GrammarError, match="not allowed"):
            guided.accept(rng.choice(sorted(set(range(len(vocabulary))) - set(options))))
        if rng.random() < 0.2:
            count = rng.randint(0, length)
            original, guided = guided, guided.fork()
            original.rollback(length)
            exact.rollback(count)
            guided.rollback(count)
            length -= count
        else:
            exact.accept(token := rng.choice(options))
            guided.accept(token)
            length += 1


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_decoded_outputs_fit_the_schema(name):
    grammar, rng = Grammar.from_json_schema(SCHEMA, vocabulary_for(name)), random.Random(0)
    for _ in range(10):
        value = json.loads(text_of(load(name), random_output(grammar, rng, limit=500)))
        assert list(value) == ["name", "age"]
        assert len(value["name"]) <= 5
        assert value["age"] in range(3, 121)


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA), MappingProxyType(SCHEMA), True, {}])
def test_forms_of_a_schema(schema):
    grammar = Grammar.from_json_schema(schema, byte_vocabulary())
    assert after(grammar, '{"name": "é",\n  "age":7}'.encode()).can_stop
    assert (ord("[") in allowed(grammar.matcher())) == (schema in (True, {}))


def test_a_pickled_grammar():
    grammar = pickle.loads(pickle.dumps(Grammar.from_regex("ab", byte_vocabulary())))
    assert allowed(after(grammar, b"a")) == [ord("b")]


@pytest.mark.parametrize("start", [b"[", b"[1", b"[1,", b'{"a"', b'{"a":'])
def test_whitespace_is_bounded(start):
    matcher = after(Grammar.from_json_schema(True, byte_vocabulary()), start + b" \n" * 20)
    assert not set(allowed(matcher)) & set(b" \t\r\n")


@pytest.mark.parametrize(
    ("make", "source", "cause"),
    [
        (Grammar.from_json_schema, "{", "not JSON"),
        (Grammar.from_json_schema, {"const": {1}}, "not JSON"),
        (Grammar.from_json_schema, "[]", "must be an object or true"),
        (Grammar.from_json_schema, False, "must be an object or true"),
        (Grammar.from_json_schema, {"type": "thing"}, "Invalid type: thing$"),
        (Grammar.from_json_schema, {"uniqueItems": True}, "uniqueItems"),
        (Grammar.from_json_schema, {"$ref": "#"}, "no text can match"),
        (Grammar.from_regex, "(", "unclosed group$"),
        (Grammar.from_regex, "(?=a)", "look-around"),
        (Grammar.from_regex, r"[^\s\S]", "no text can match"),
        (Grammar.from_regex, "\ud800", "surrogates"),
    ],
)
def test_errors_are_ours_and_nothing_is_printed(make, source, cause, capfd):
    with pytest.raises(GrammarError, match=cause):
        make(source, byte_vocabulary())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("make", [Grammar.from_json_schema, Grammar.from_regex])
def test_a_source_of_the_wrong_type(make):
    with pytest.raises(TypeError, match="not bytes"):
        make(b"{}", byte_vocabulary())


def test_the_longest_token():
    assert 257 in allowed(Grammar.from_regex("a*", byte_vocabulary(b"a" * 1024)).matcher())
    with pytest.raises(GrammarError, match="1,024 bytes"):
        Grammar.from_regex("a*", byte_vocabulary(b"a" * 1025))


def test_text_that_the_vocabulary_lacks():
    matcher = Grammar.from_regex("a[bc]", Vocabulary([b"a", None], 1)).matcher()
    matcher.accept(0)
    with pytest.raises(GrammarError, match=r"cannot spell.*b'bc'"):
        matcher.bitmask()


@pytest.fixture
def small_lexer(monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=50, precompute_large_lexemes=False)
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **options: limits)


def test_matchers_outlive_a_limit(small_lexer, capfd):
    grammar = Grammar.from_regex("a(c[xy]z?|db{0,500})", byte_vocabulary(b"b" * 200))
    matcher, others = after(grammar, b"ad"), [after(grammar, b"ac") for _ in range(2)]
    with pytest.raises(GrammarError, match="llguidance gave up"):
        matcher.bitmask()
    matcher.rollback(1)
    assert allowed(matcher) == list(b"cd")
    assert allowed(others[0]) == list(b"xy")
    others[1].accept(ord("x"))
    assert others[1].can_stop
    assert after(grammar, b"acyz").can_stop
    assert capfd.readouterr() == ("", "")


def test_a_limit_among_the_drafts_leaves_the_matcher_where_it_was(small_lexer):
    grammar = Grammar.from_regex("a(cx|db{0,500})", byte_vocabulary(b"b" * 200))
    matcher = after(grammar, b"a")
    with pytest.raises(GrammarError, match="llguidance gave up"):
        matcher.bitmasks(list(b"dbb"))
    assert allowed(matcher) == list(b"cd")


def test_earlier_outputs_do_not_change_the_forced_bytes(small_lexer):
    letters = "abcdefghij"
    grammar = Grammar.from_regex("|".join(f"{x}{{20}}[yz]" for x in letters), byte_vocabulary())
    for letter in map(str.encode, letters):
        assert after(grammar, letter).forced_bytes() == letter * 19


def test_earlier_outputs_do_not_use_up_the_limit(small_lexer):
    letters = "abcdefghij"
    grammar = Grammar.from_regex("|".join(f"{x}{{20}}" for x in letters), byte_vocabulary())
    for letter in letters:
        assert after(grammar, letter.encode() * 20).can_stop


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"atom_fast\[llguidance\]"):
        Grammar.from_regex("a", byte_vocabulary())
