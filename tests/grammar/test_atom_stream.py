"""Grammars over the 266-id stream, whose boundary markers add no text."""

import random

import pytest

from atom_fast import AtomTokenizer, Grammar, Vocabulary, reference
from tests.grammar.walks import JSON, after, allowed, both, walk_together

STREAM = Vocabulary.atom_stream()
(EOS,) = STREAM.eos_ids
MARKERS = list(range(259, 265))


@both
@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([], [EOS]),
        ([*b"a"], [EOS, *MARKERS]),
        ([*b"a", 259], [EOS]),
        ([*b"a", 259, 0], [EOS, *MARKERS]),
        ([*b"a", EOS], [EOS]),
        *(([*b"a", *"😀".encode()[:end]], []) for end in (1, 2, 3)),
        ([*"é€".encode()[:-1]], []),
        *(([*text.encode()], [EOS, *MARKERS]) for text in ("é", "€", "😀", "😀é")),
    ],
)
def test_a_marker_comes_only_directly_after_a_whole_character(make, tokens, expected):
    ids = allowed(after(make("root ::= .*", STREAM), tokens))
    assert [token for token in ids if token > 255] == expected


@both
def test_the_tokenizers_own_ids_are_a_sentence(make):
    text = '{"clé": ["Привет, мир. 語😀", 1.5]}'
    ids = AtomTokenizer().encode_array(text, add_specials=False).tolist()
    assert set(ids) & set(MARKERS)
    assert after(make(JSON, STREAM), [*ids, EOS]).is_finished


@pytest.mark.parametrize("text", ["root ::= .*", 'root ::= ("é" | "😀" | "a"){2,5}'])
def test_walks_agree_with_the_reference(text):
    grammars = Grammar(text, STREAM), reference.Grammar(text, STREAM)
    assert walk_together(*grammars, random.Random(0), 100) > 30


def test_any_text_is_valid_utf8():
    rng, matcher, data = random.Random(0), Grammar("root ::= .*", STREAM).matcher(), bytearray()
    while len(data) < 3000 or not matcher.can_stop:
        token = rng.choice([token for token in allowed(matcher) if token != EOS])
        matcher.accept(token)
        data.extend([token] * (token < 256))
    assert {len(character.encode()) for character in data.decode()} == {1, 2, 3, 4}
