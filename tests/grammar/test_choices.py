import enum
import pickle
import sys

import pytest

from atom_fast import Grammar, GrammarError
from tests.grammar.walks import BYTES, EOS, allowed

TEXTS = [
    "",
    "no",
    "not",
    'say "a" | "b"',
    "a\nb\r\t\0",
    "\\",
    "\\x41",
    "# é🦀\x85\u2028",
    "<s>",
    " ",
]


def language(matcher, text=b""):
    for token in allowed(matcher):
        if token == EOS:
            yield text.decode()
        else:
            (further := matcher.fork()).accept(token)
            yield from language(further, text + bytes([token]))


def test_the_language_is_the_choices_and_needs_no_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    grammar = pickle.loads(pickle.dumps(Grammar.from_choices(iter(TEXTS * 2), BYTES)))
    assert sorted(language(grammar.matcher())) == sorted(TEXTS)


def test_an_enum_of_strings_gives_its_values():
    colours = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"}, type=str)
    assert list(language(Grammar.from_choices(colours, BYTES).matcher())) == ["blue", "red"]


@pytest.mark.parametrize(
    ("choices", "error", "cause"),
    [
        ([], GrammarError, "choices is empty"),
        ("yes", TypeError, "a list of texts, not 'yes'"),
        (None, TypeError, "a list of texts, not None"),
        (["a", 1], TypeError, "choice 1 must be a str"),
        (["\ud800"], GrammarError, "choice 0 is not valid Unicode"),
    ],
)
def test_bad_choices_are_refused(choices, error, cause):
    with pytest.raises(error, match=cause):
        Grammar.from_choices(choices, BYTES)
