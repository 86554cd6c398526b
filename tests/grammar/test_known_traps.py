"""Grammars on which other engines have given wrong masks."""

import pytest

from atom_fast import Vocabulary
from tests.grammar.walks import after, allowed, both

TOKENS = [*(bytes([byte]) for byte in range(256)), b"aa", b"ab", "é".encode(), None]
AA, AB, E_ACUTE, EOS = range(256, 260)
LETTERS = bytes(range(ord("a"), ord("z") + 1))


@both
@pytest.mark.parametrize(
    ("text", "so_far", "expected"),
    [
        ("root ::= [0-9] ([0-9] | )", b"7", [*b"0123456789", EOS]),
        ("root ::= [0-9] ([0-9] | )", b"77", [EOS]),
        ("root ::= [é]", b"", [0xC3, E_ACUTE]),
        ("root ::= [é]", b"\xc3", [0xA9]),
        ("root ::= [é]", b"\xc3\xa9", [EOS]),
        ('root ::= root "a" | "b"', b"", [*b"b"]),
        ('root ::= root "a" | "b"', b"b", [*b"a", AA, EOS]),
        ('root ::= ("a"*)*', b"", [*b"a", AA, EOS]),
        ('root ::= ("a"*)*', b"aaa", [*b"a", AA, EOS]),
        ('root ::= w "a"\nw ::= [a-z]+', b"ba", [*LETTERS, AA, AB, EOS]),
        ('root ::= w "a"\nw ::= [a-z]+', b"a", [*LETTERS, AA, AB]),
        ('root ::= "a" x | "b"\nx ::= "a" x', b"", [*b"b"]),
        ('root ::= "a" [z-a] | "b"', b"", [*b"b"]),
        ('root ::= "a" [\\uD800-\\uDFFF] | "b"', b"", [*b"b"]),
        ('root ::= "a" x* "b"\nx ::= x', b"", [*b"a", AB]),
        ('root ::= x x x "b"\nx ::= y\ny ::= x | | "a"', b"aa", [*b"ab", AB]),
        ('root ::= "(" root ")" | "a"', b"(a", [*b")"]),
        ('root ::= "a" "é"?', b"a\xc3", [0xA9]),
        ("root ::=", b"", [EOS]),
    ],
)
def test_mask(make, text, so_far, expected):
    matcher = after(make(text, Vocabulary(TOKENS, [EOS])), so_far)
    assert allowed(matcher) == expected
    assert matcher.can_stop == (EOS in expected)
