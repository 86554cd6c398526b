"""Each stated limit from both sides, long outputs, and the bound on the caches."""

import random

import pytest

from atom_fast import Grammar, GrammarError, Vocabulary
from tests.grammar.walks import BYTES, EOS, JSON, after, allowed, is_sentence


def test_length_of_the_text():
    text = 'root ::= "a" #'.ljust(1_000_000, "x")
    assert is_sentence(Grammar(text, BYTES), "a")
    with pytest.raises(GrammarError, match="1,000,000 characters"):
        Grammar(text + "x", BYTES)


@pytest.mark.parametrize(("opening", "closing"), [("(", ")"), ('("b" | "" ', ' "")*')])
def test_nested_groups(opening, closing):
    def nested(depth):
        return f'root ::= {opening * depth}"a"{closing * depth}'

    assert is_sentence(Grammar(nested(100), BYTES), "a")
    for depth in (101, 50_000):
        with pytest.raises(GrammarError, match="100 levels"):
            Grammar(nested(depth), BYTES)


def test_repetitions_of_repetitions():
    assert is_sentence(Grammar('root ::= "a"' + "+" * 100, BYTES), "aa")
    for body in ('"a"' + "+" * 50_000, "(" * 60 + '"a"' + (")" + "?" * 60) * 60):
        with pytest.raises(GrammarError, match="100 levels"):
            Grammar(f"root ::= {body}", BYTES)


@pytest.mark.parametrize("link", ["r{}", 'r{} "b"?'], ids=["in last place", "in first place"])
def test_rules_refer_to_each_other_to_any_depth(link):
    rules = [f"r{index} ::= {link.format(index + 1)}" for index in range(10_000)]
    grammar = Grammar("\n".join([*rules, 'r10000 ::= "a"']), BYTES, start="r0")
    assert allowed(grammar.matcher()) == [*b"a"]
    assert after(grammar, b"a").can_stop


def test_the_largest_count_is_kept_exactly():
    vocabulary = Vocabulary([b"a", b"a" * 100, None], [2])
    matcher = after(Grammar('root ::= "a"{100000}', vocabulary), [1] * 999 + [0] * 99)
    assert allowed(matcher) == [0]
    matcher.accept(0)
    assert allowed(matcher) == [2]


@pytest.mark.parametrize("counts", ["100001", "0,100001", "100001,", "9" * 5000], ids=len)
def test_a_count_over_the_limit(counts):
    with pytest.raises(GrammarError, match="limit of 100,000"):
        Grammar(f'root ::= "a"{{{counts}}}', BYTES)


def test_items_written_out():
    text = 'root ::= "a"\nunused ::=' + ' "a"{100000}' * 19
    assert is_sentence(Grammar(text, BYTES), "a")
    with pytest.raises(GrammarError, match="2,000,000 items"):
        Grammar(text + ' "a"{100000}', BYTES)


def test_nested_counts_and_doubling_rules_are_not_multiplied_out():
    doubling = "".join(f"\nr{index} ::= r{index + 1} r{index + 1}" for index in range(60))
    for body in ('(("a"{1000}){1000}){1000}', f'r0{doubling}\nr60 ::= "a"'):
        assert allowed(after(Grammar(f"root ::= {body}", BYTES), b"a" * 1500)) == [*b"a"]


def test_too_much_work_is_an_error_that_leaves_the_matcher_as_it_was():
    vocabulary = Vocabulary([b"a", b"a" * 20_000, b"b", None], [3])
    text = 'root ::= x "b" | "b"\nx ::= x x x | x "a" x | "a"'
    matcher = Grammar(text, vocabulary).matcher()
    with pytest.raises(GrammarError, match="limit"):
        matcher.accept(1)
    with pytest.raises(GrammarError, match="limit"):
        matcher.bitmask()
    matcher.accept(2)
    assert allowed(matcher) == [3]


@pytest.mark.parametrize(
    "text",
    [
        'root ::= "a" root | "b"',
        'root ::= "a" x | "b"\nx ::= "a" root | "b"',
        'root ::= x "b"\nx ::= ("a" x)?',
        'root ::= x "b"\nx ::= x "a" |',
        'root ::= ("a"+)* "b"',
    ],
)
def test_recursion_at_either_end_comes_back_to_the_same_states(text):
    grammar = Grammar(text, BYTES)
    matcher = after(grammar, b"a" * 100)
    size = grammar._cache_bytes()
    for _ in range(20_000):
        matcher.accept(ord("a"))
    assert grammar._cache_bytes() == size
    assert allowed(matcher) == [*b"ab"]
    matcher.accept(ord("b"))
    assert allowed(matcher) == [EOS]


@pytest.mark.parametrize("limit", [1 << 16, 1 << 27])
def test_deep_nesting_in_the_output(limit):
    grammar = Grammar._with_cache_bytes('root ::= "(" root ")" | "[" root "]" | "x"', BYTES, limit)
    opened = bytes(random.Random(0).choices(b"([", k=30_000))
    matcher = after(grammar, opened + b"x")
    for index, byte in enumerate(opened[::-1].translate(bytes.maketrans(b"([", b")]"))):
        if index % 1000 == 0:
            assert allowed(matcher) == [byte]
        matcher.accept(byte)
    assert allowed(matcher) == [EOS]
    matcher.rollback(60_000)
    assert allowed(matcher) == [*b"([x"]


def test_caches_stay_bounded_and_masks_exact():
    limit, rng = 100_000, random.Random(0)
    vocabulary = Vocabulary([*BYTES.tokens, *[None] * 8000], [EOS])
    bounded = Grammar._with_cache_bytes(JSON, vocabulary, limit)
    roomy = Grammar(JSON, vocabulary)
    bystander = after(bounded, b'[{"a":[1')
    for _ in range(60):
        ours, theirs = bounded.matcher(), roomy.matcher()
        for byte in b"".join(rng.choices([b"[", b'{"k":', b"[1,"], k=20)):
            assert ours.bitmask().equal(theirs.bitmask())
            ours.accept(byte)
            theirs.accept(byte)
            # A cache is dropped by the call after the one that takes it over.
            assert bounded._cache_bytes() < 2 * limit
    assert roomy._cache_bytes() > 5 * limit
    assert allowed(bystander) == [*b",.0123456789]"]
    bystander.rollback(3)
    assert allowed(bystander) == [*b":"]
