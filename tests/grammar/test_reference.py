"""The parser and the reference, against languages that are listed by brute force."""

import itertools
import random

import pytest

from atom_fast import GrammarError, Vocabulary, reference
from tests.grammar import trees
from tests.grammar.walks import BYTES, EOS, after, allowed, both

LENGTH = 4


def check_against_enumeration(seed):
    """Returns how many texts were compared."""
    rng = random.Random(seed)
    alphabet = trees.random_alphabet(rng)
    rules = trees.random_rules(rng, alphabet)
    text, eos = trees.render(rules, rng), len(alphabet)
    vocabulary = Vocabulary([*map(str.encode, alphabet), None], [eos])
    sentences, beginnings = trees.enumerate_language(rules, alphabet, LENGTH)
    if not beginnings:
        with pytest.raises(GrammarError, match="language is empty"):
            reference.Grammar(text, vocabulary)
        return 0
    pending = [("", reference.Grammar(text, vocabulary).matcher())]
    for so_far, matcher in pending:
        assert matcher.can_stop == (so_far in sentences), (text, so_far)
        if len(so_far) < LENGTH:
            expected = [token for token in range(eos) if so_far + alphabet[token] in beginnings]
            assert allowed(matcher) == expected + [eos] * matcher.can_stop, (text, so_far)
            for token in expected:
                pending.append((so_far + alphabet[token], fork := matcher.fork()))
                fork.accept(token)
    return len(pending)


def test_random_grammars_have_their_enumerated_languages():
    compared = [check_against_enumeration(seed) for seed in range(120)]
    assert 0 in compared
    assert sum(compared) > 3000


@both
@pytest.mark.parametrize("edge", trees.EDGES[1::2])
def test_a_class_allows_just_the_bytes_that_python_encodes_it_to(make, edge):
    first, last = max(edge - 70, 0), min(edge + (2100 if edge == 0xD7FF else 70), 0x10FFFF)
    codes = [code for code in range(first, last + 1) if code not in trees.SURROGATES]
    following = {}
    for data in (chr(code).encode() for code in codes):
        for end, byte in enumerate(data):
            following.setdefault(data[:end], set()).add(byte)
    following[chr(codes[0]).encode()] = following[chr(codes[-1]).encode()] = {EOS}
    grammar = make(f"root ::= [\\U{first:08X}-\\U{last:08X}]", BYTES)
    for start, expected in following.items():
        assert allowed(after(grammar, start)) == sorted(expected), start


@both
def test_any_character_starts_with_just_the_pairs_of_valid_utf8(make):
    # The last six bits of a code point past U+07FF do not reach its first two bytes.
    codes = itertools.chain(range(0x800), range(0x800, 0xD800, 64), range(0xE000, 0x110000, 64))
    starts = {chr(code).encode()[:2] for code in codes}
    grammar = make("root ::= .", BYTES)
    assert allowed(grammar.matcher()) == sorted({start[0] for start in starts})
    for lead in range(0xC2, 0xF5):
        expected = sorted(start[1] for start in starts if start[0] == lead)
        assert allowed(after(grammar, [lead])) == expected
