"""What GBNF text means, and where and why it is refused."""

import pickle
import random

import pytest

from atom_fast import Grammar, GrammarError
from tests.grammar import trees
from tests.grammar.walks import BYTES, JSON, allowed, both, is_sentence


@both
@pytest.mark.parametrize(
    ("body", "sentences", "others"),
    [
        (r'"\n\r\t\\\"\[\]"', ['\n\r\t\\"[]'], ["nrt"]),
        (r'"\xe9\u20AC\U0001f600"', ["é€😀"], ["é€"]),
        (r'"\x411"', ["A1"], ["\u0411"]),
        (r'"\x00"', ["\0"], [""]),
        (r"[\x41-\u0043\]\\]", [*"ABC]\\"], [*"@D-"]),
        ("[-a] [a-] [a^]", ["--^", "aaa"], ["baa", "aba", "aab"]),
        (r"[a\-c]", [*"a-c"], ["b"]),
        ("[z-a0]", ["0"], [*"zam-"]),
        ("[^z-a]", [*"zam"], [""]),
        ("[^a-cé]", [*"d\nè😀"], [*"abcé", ""]),
        (".", [*"\0\n\U0010ffff"], ["", "ab"]),
        ('"#" [#] # "c"', ["##"], ["##c"]),
        ('"x ::= y"', ["x ::= y"], ["x"]),
        ('"a" "b" | "c"', ["ab", "c"], ["ac"]),
        ('"a" ("b" | "c")', ["ab", "ac"], ["c"]),
        ('| "a" || "b"', ["", "a", "b"], ["ab"]),
        ('() "" "a"', ["a"], [""]),
        ('"ab"*', ["", "abab"], ["abb"]),
        ('"a"+ "b"?', ["a", "aab"], ["b", "abb"]),
        ('"a"{2}', ["aa"], ["a", "aaa"]),
        ('"a"{2,}', ["aa", "a" * 9], ["a"]),
        ('"a"{ 1 , 3 }', ["a", "aaa"], ["", "aaaa"]),
        ('"a"{,2}', ["", "aa"], ["aaa"]),
        ('"a"{0} "b"', ["b"], ["ab"]),
        ('"a"{2}{2,3}', ["a" * 4, "a" * 6], ["aa", "a" * 5, "a" * 8]),
        ('"a"\n  "b"\n\n| my-rule_2\nmy-rule_2\n::=\n"c"', ["ab", "c"], ["a"]),
    ],
)
def test_meaning(make, body, sentences, others):
    grammar = make(f"root ::= {body}", BYTES)
    assert [text for text in sentences + others if is_sentence(grammar, text)] == sentences


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", ["", "\n", " # the end"])
def test_the_form_of_the_file_changes_nothing(mark, newline, ending):
    def form(text):
        return mark + (text + ending).replace("\n", newline)

    grammar = Grammar(form('root ::= x # one\n  "b"\nx ::= "a"'), BYTES)
    assert [text for text in ("a", "ab", "ab\r") if is_sentence(grammar, text)] == ["ab"]
    with pytest.raises(GrammarError, match="line 1, column 10"):
        Grammar(form("root ::= y\nx ::= x"), BYTES)
    with pytest.raises(GrammarError, match="line 2, column 7"):
        Grammar(form("root ::= x\nx ::= y"), BYTES)


@both
def test_another_start_rule(make):
    grammar = make('root ::= "a" x\nx ::= "b"', BYTES, start="x")
    assert allowed(grammar.matcher()) == [*b"b"]


@both
@pytest.mark.parametrize(
    ("text", "line", "column", "cause"),
    [
        ('root ::= "a"{5,0}', 1, 13, "minimum, 5, is above its maximum, 0"),
        ('root ::= "é😀" x', 1, 15, "undefined rule 'x'"),
        ('root ::= "a"\nunused ::=\n  y y', 3, 3, "undefined rule 'y'"),
        ('root ::= "a"\n\n root ::= "b"', 3, 2, "duplicate rule: 'root'"),
        ('x ::= "a"', 1, 1, "undefined start rule 'root'"),
        ("", 1, 1, "undefined start rule"),
        ('x ::= "a" x\nroot ::= x', 2, 1, "language is empty"),
        ("root ::= root", 1, 1, "language is empty"),
        ("root ::= [z-a]", 1, 1, "language is empty"),
        (r"root ::= [^\x00-\uD7FF\uE000-\U0010FFFF]", 1, 1, "language is empty"),
        ('root ::= "a', 1, 10, "literal is never closed"),
        ('root ::= "a\\', 1, 10, "literal is never closed"),
        ("root ::= [a-", 1, 10, "class is never closed"),
        ('root ::= ("a"\nx ::= "b")', 1, 10, "group is never closed"),
        ('root ::= "a")', 1, 13, "closes no group"),
        ('root ::= "a" | *', 1, 16, "nothing before it"),
        ('root ::= "a"{}', 1, 13, "expected {n}"),
        ('root ::= "a"{1 2}', 1, 13, "expected {n}"),
        ('root ::= "a"{-1}', 1, 13, "expected {n}"),
        (r'root ::= "a\q"', 1, 12, "unknown escape"),
        (r'root ::= "\x4"', 1, 11, "2 hexadecimal digits"),
        (r"root ::= [\U00110000]", 1, 11, "past the last code point"),
        (r'root ::= "\uD83D\uDE00"', 1, 11, "surrogate"),
        ('root ::= "\ud800"', 1, 11, "surrogate"),
        ("root ::= 'a'", 1, 10, "double quotes"),
        ("root ::= <think>", 1, 10, "no token is '<think>'"),
        ('root ::= "a"\nunused ::= !<x> !<x>', 2, 12, "no token is '<x>'"),
        ("root ::= <[257]>", 1, 10, "token 257 is outside the vocabulary of 257"),
        ("root ::= !<[99999999999]>", 1, 10, "outside the vocabulary"),
        ('root ::= "a" <[256]>', 1, 14, "token 256 is EOS"),
        ("root ::= <[-1]>", 1, 10, "expected a token's id"),
        ("root ::= <[]>", 1, 10, "expected a token's id"),
        ("root ::= <think\nx ::= <[1]>", 1, 10, "token is never closed"),
        ('root ::= !"a"', 1, 10, "directly before a token"),
        ('# rules\nroot = "a"', 2, 1, "expected a rule"),
    ],
)
def test_errors_give_line_column_and_cause(make, text, line, column, cause):
    with pytest.raises(GrammarError) as caught:
        make(text, BYTES)
    assert (caught.value.line, caught.value.column) == (line, column)
    assert str(caught.value).startswith(f"line {line}, column {column}: ")
    assert cause in str(caught.value)


def test_an_error_is_a_value_error_that_survives_pickling():
    with pytest.raises(ValueError, match="undefined") as caught:
        Grammar("\nroot ::= x", BYTES)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.line, copy.column) == (
        GrammarError,
        str(caught.value),
        2,
        10,
    )


@pytest.mark.parametrize(
    "arguments", [(b"root ::=", BYTES), ("root ::=", [b"a"]), ("root ::=", BYTES, None)]
)
def test_arguments_of_the_wrong_type(arguments):
    with pytest.raises(TypeError):
        Grammar(*arguments)


def check_damaged_grammar(seed):
    """It must work, or be refused at a place in its text. Returns whether it worked."""
    rng = random.Random(seed)
    rules = trees.random_rules(rng, trees.random_alphabet(rng))
    text = rng.choice([JSON, trees.render(rules, rng)])
    pieces = [*'"[]()|*+?{},^-.#\\\n\r\0 09é²\ufeff\udc80', "::=", "\\x", "\\U", "root", "{2,", ""]
    pieces += [*"<>!", "<[97]>", "!<[97]>", "<[256]>"]
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 1, 4, 999]) :]
    try:
        grammar = Grammar(text, BYTES)
    except GrammarError as error:
        line, column = error.line, error.column
    else:
        assert allowed(grammar.matcher()), text
        return True
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    assert 1 <= line <= len(lines), text
    assert 1 <= column <= len(lines[line - 1]) + 1, text
    return False


def test_fuzzed_grammars_work_or_are_refused_at_a_place():
    assert 100 < sum(map(check_damaged_grammar, range(2000))) < 1900
