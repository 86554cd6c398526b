"""Small vocabularies, and walks that hold the fast matcher to the reference."""

import random

import numpy as np
import pytest

from atom_fast import Grammar, GrammarError, Vocabulary, reference
from tests.grammar import trees

EOS = 256
BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [EOS])
NOT_UTF8 = [b"\x80", b"\xc0\x80", b"\xc1", b"\xe0\x9f", b"\xed\xa0", b"\xed\xa0\x80", b"\xf0\x8f"]
NOT_UTF8 += [b"\xf4\x90", b"\xf5", b"\xff", b"a\xc3a", b"\xc3\xa9\xa9", b"ab \xe2\x82 "]

JSON = r"""
root   ::= object | array | string | number | "true" | "false" | "null"
object ::= "{" (string ":" " "? root ("," " "? string ":" " "? root)*)? "}"
array  ::= "[" (root ("," " "? root)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)?
"""

both = pytest.mark.parametrize("make", [Grammar, reference.Grammar], ids=["fast", "reference"])


def ids_in(mask):
    return np.flatnonzero(np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")).tolist()


def allowed(matcher):
    """No ids where there is no mask, because the vocabulary has no way on."""
    try:
        ids = ids_in(matcher.bitmask())
    except GrammarError as error:
        if "cannot spell" not in str(error):
            raise
        return []
    assert ids
    return ids


def after(grammar, tokens):
    matcher = grammar.matcher()
    for token in tokens:
        matcher.accept(token)
    return matcher


def is_sentence(grammar, text):
    """For a grammar whose first ids are the bytes."""
    try:
        return after(grammar, text.encode()).can_stop
    except GrammarError:
        return False


def with_first_space_stripped(tokens, eos_ids):
    first_tokens = [token and token.removeprefix(b" ") for token in tokens]
    return Vocabulary._of(tokens, eos_ids, first_tokens)


def random_vocabulary(rng, alphabet, *, long_tokens=0):
    characters = [*alphabet, *map(chr, rng.sample(trees.EDGES, 3))]
    tokens = [each.encode() for each in characters]
    tokens += [bytes([byte]) for byte in "".join(characters).encode() if byte >= 0x80]
    for _ in range(rng.randrange(30)):
        data = "".join(rng.choices([*alphabet * 4, *characters], k=rng.randint(1, 4))).encode()
        tokens.append(rng.choice([data, data, data[:-1], data[1:], data[1:-1], b" " + data]))
    for _ in range(long_tokens):
        letters = rng.choice(["ab", "abq Z7", "aé ", "語é€😀", ["a", " ", *characters]])
        length = rng.randint(1, rng.choice([4, 12, 45]))
        data = "".join(rng.choices(letters, k=length)).encode()
        tokens.append(rng.choice([data, data, data, data[:-1], data[1:], data + b'"']))
    tokens += [*rng.sample(NOT_UTF8, 4), *rng.sample(tokens, 3), b" ", None]
    rng.shuffle(tokens)
    del tokens[: rng.choice([0, 0, 5])]
    eos_ids = rng.sample(range(len(tokens)), rng.randint(1, 2))
    tokens = [None if index in eos_ids else token for index, token in enumerate(tokens)]
    return (with_first_space_stripped if rng.random() < 0.3 else Vocabulary)(tokens, eos_ids)


def walk_together(fast, slow, rng, steps, *, max_bytes=24):
    """Accepts, is refused, rolls back and forks at random. Returns how many masks had a choice."""
    texts, choices = slow.vocabulary.tokens, 0
    walks = [(fast.matcher(), slow.matcher(), [])]
    for _ in range(steps):
        ours, theirs, tokens = rng.choice(walks)
        story = [(token, texts[token]) for token in tokens]
        expected = allowed(theirs)
        assert allowed(ours) == expected, story
        assert (ours.can_stop, ours.is_finished) == (theirs.can_stop, theirs.is_finished), story
        choices += len(expected) > 1
        refused = rng.choice(sorted({*range(len(texts))} - {*expected}) or [len(texts)])
        for matcher in (ours, theirs):
            with pytest.raises(GrammarError):
                matcher.accept(refused)
        action = rng.random()
        is_long = sum(len(text or b"") for _, text in story) > max_bytes
        if action < 0.07:
            walks.append((ours.fork(), theirs.fork(), tokens.copy()))
        elif action < (0.8 if theirs.is_finished else 0.15) or is_long or not expected:
            count = rng.randint(0, len(tokens))
            ours.rollback(count)
            theirs.rollback(count)
            del tokens[len(tokens) - count :]
        else:
            tokens.append(rng.choice(expected))
            ours.accept(tokens[-1])
            theirs.accept(tokens[-1])
    return choices


def check_random_grammar(seed, *, runs=False, cache_bytes=None, steps=20):
    """Returns how many of its masks had a choice."""
    rng = random.Random(seed)
    alphabet = trees.random_alphabet(rng)
    text = trees.render(trees.random_rules(rng, alphabet, runs=runs), rng)
    vocabulary = random_vocabulary(rng, alphabet, long_tokens=20 if runs else 2)
    try:
        slow = reference.Grammar(text, vocabulary)
    except GrammarError:
        with pytest.raises(GrammarError, match="language is empty"):
            Grammar(text, vocabulary)
        return 0
    if cache_bytes is None:
        fast = Grammar(text, vocabulary)
    else:
        fast = Grammar._with_cache_bytes(text, vocabulary, cache_bytes)
    try:
        return walk_together(fast, slow, rng, steps)
    except (AssertionError, GrammarError) as error:
        raise AssertionError(f"seed {seed}, grammar {text!r}") from error
