"""Two languages for the grammar benchmarks, each in GBNF and Lark, and documents in them.

Both allow a space at the start, so that an engine need not know that SentencePiece drops one.
Neither has a newline, which XLM-RoBERTa cannot spell.
"""

import functools
import json
import random
import re
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import texts

JSON_GBNF = r"""
root   ::= ws value
value  ::= object | array | string | number | "true" | "false" | "null"
object ::= "{" ws (member ("," ws member)*)? "}"
member ::= string ws ":" ws value ws
array  ::= "[" ws (value ws ("," ws value ws)*)? "]"
string ::= "\"" ([^"\\\x00-\x1F\x7F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
ws     ::= " "*
"""

JSON_LARK = r"""
start: WS? value
value: object | array | STRING | NUMBER | "true" | "false" | "null"
object: "{" WS? (member ("," WS? member)*)? "}"
member: STRING WS? ":" WS? value WS?
array: "[" WS? (value WS? ("," WS? value WS?)*)? "]"
STRING: /"([^"\\\x00-\x1F\x7F]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4}))*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
WS: / +/
"""

COMMANDS_GBNF = r"""
root    ::= " "? (command "; ")* command
command ::= move | paint | wait | say | repeat
move    ::= "move " name " to " number ", " number
paint   ::= "paint " name " " colour
wait    ::= "wait " number " " ("seconds" | "minutes")
say     ::= "say " quoted
repeat  ::= "repeat " number " (" (command "; ")* command ")"
name    ::= [a-z] [a-z0-9_]*
colour  ::= "red" | "green" | "blue" | "yellow" | "black"
number  ::= "-"? [0-9]+
quoted  ::= "\"" [^"\\\x00-\x1F\x7F]* "\""
"""

COMMANDS_LARK = r"""
start: " "? (command "; ")* command
command: SIMPLE | REPEAT (command "; ")* command ")"
SIMPLE: "move " NAME " to " NUMBER ", " NUMBER
      | "paint " NAME " " COLOUR
      | "wait " NUMBER " " ("seconds" | "minutes")
      | "say " QUOTED
REPEAT: "repeat " NUMBER " ("
NAME: /[a-z][a-z0-9_]*/
COLOUR: "red" | "green" | "blue" | "yellow" | "black"
NUMBER: /-?[0-9]+/
QUOTED: /"[^"\\\x00-\x1F\x7F]*"/
"""


class Language(NamedTuple):
    gbnf: str
    lark: str
    document: Callable[[random.Random], str]  # Of well over 200 tokens.


@functools.cache
def _words(language: str) -> list[str]:
    return re.findall(r"[A-Za-zéèàç]+[,.]?", texts.text(language, 200_000).decode(errors="ignore"))


def _phrase(rng: random.Random, longest: int) -> str:
    words = _words(rng.choice(["english"] * 4 + ["french"]))
    first = rng.randrange(len(words) - longest)
    return " ".join(words[first : first + rng.randint(1, longest)])


def _name(rng: random.Random) -> str:
    words = rng.choices(_words("english"), k=rng.randint(1, 2))
    return "_".join(word.lower().strip(",.") for word in words)


def _json_document(rng: random.Random) -> str:
    def value(depth: int) -> object:
        kind = rng.random() * (1 if depth else 0.75)
        if kind < 0.45:
            return _phrase(rng, 12)
        if kind < 0.75:
            return rng.choice([rng.randrange(5000), round(rng.gauss(0, 50), 2), True, False, None])
        if kind < 0.87:
            return [value(depth - 1) for _ in range(rng.randrange(5))]
        return {_name(rng): value(depth - 1) for _ in range(rng.randint(1, 5))}

    return json.dumps({_name(rng): value(3) for _ in range(60)}, ensure_ascii=False)


def _commands_document(rng: random.Random) -> str:
    def command(depth: int) -> str:
        options = [
            f"move {_name(rng)} to {rng.randint(-500, 500)}, {rng.randint(-500, 500)}",
            f"paint {_name(rng)} {rng.choice(['red', 'green', 'blue', 'yellow', 'black'])}",
            f"wait {rng.randint(1, 90)} {rng.choice(['seconds', 'minutes'])}",
            f'say "{_phrase(rng, 8)}"',
        ]
        if depth and rng.random() < 0.15:
            return f"repeat {rng.randint(2, 9)} ({commands(rng.randint(1, 3), depth - 1)})"
        return rng.choice(options)

    def commands(count: int, depth: int) -> str:
        return "; ".join(command(depth) for _ in range(count))

    return commands(60, 2)


LANGUAGES = {
    "JSON": Language(JSON_GBNF, JSON_LARK, _json_document),
    "commands": Language(COMMANDS_GBNF, COMMANDS_LARK, _commands_document),
}
