"""The fast matcher against the reference, on random grammars, vocabularies and walks."""

import random

import pytest

from atom_fast import Grammar, Vocabulary, reference
from tests.grammar.walks import (
    JSON,
    after,
    allowed,
    check_random_grammar,
    random_vocabulary,
    walk_together,
)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_grammars(first):
    assert sum(map(check_random_grammar, range(first, first + 50))) > 300


def test_random_grammars_with_runs_of_any_text():
    assert sum(check_random_grammar(seed, runs=True, steps=8) for seed in range(1000, 1025)) > 80


@pytest.mark.parametrize("limit", [0, 3000])
def test_random_grammars_whose_caches_are_dropped(limit):
    seeds = range(2000 + limit, 2030 + limit)
    assert sum(check_random_grammar(seed, cache_bytes=limit) for seed in seeds) > 150


def test_json():
    rng = random.Random(0)
    vocabulary = random_vocabulary(rng, [*'{}[]",:\\ 10u.'], long_tokens=30)
    grammars = Grammar(JSON, vocabulary), reference.Grammar(JSON, vocabulary)
    assert walk_together(*grammars, rng, 200, max_bytes=80) > 100


@pytest.mark.parametrize(
    "text",
    [
        'root ::= "\\"" [^"]* "\\""',
        'root ::= [^"]{0,9} "\\""',
        'root ::= [^"]{33} "\\""',
        "root ::= [^q]*",
        "root ::= [^ ]*",
        "root ::= [^7]*",
        "root ::= [^€]*",
        "root ::= [^😀]*",
        "root ::= [\\x00-\\uFFFF]*",
        "root ::= . . . [^é] .*",
        'root ::= .{0,4} | "a"* | "é" [^Z]{0,20}',
        'root ::= [^ ]* (" " [^ ]+)*',
        'root ::= [^"] root "\\"" |',
    ],
)
def test_long_plain_tokens_where_nearly_any_text_fits(text):
    """These are the tokens that the fast path allows by the group, without reading them."""
    rng = random.Random(text)
    vocabulary = random_vocabulary(rng, ["a", "b", '"', "é"], long_tokens=70)
    grammars = Grammar(text, vocabulary), reference.Grammar(text, vocabulary)
    assert walk_together(*grammars, rng, 12) > 0


@pytest.mark.parametrize("character", ["a", " ", "é", "😀"])
def test_a_counted_run_allows_the_tokens_that_fit_and_no_longer_one(character):
    """A token that ends inside a character uses that character up."""
    whole = [(character * count).encode() for count in range(1, 71)]
    tokens = [*whole, *(data[:-1] + b"\xc3" * (len(character.encode()) == 1) for data in whole)]
    grammar = Grammar("root ::= .{0,70}", Vocabulary([*tokens, None], [140]))
    for used in range(71):
        room = 70 - used
        assert allowed(after(grammar, [0] * used)) == [*range(room), *range(70, 70 + room), 140]
