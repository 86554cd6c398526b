"""Parses GBNF, llama.cpp's EBNF, into trees over code points. The matcher and its twin share it."""

import re
from typing import NamedTuple, NoReturn, Protocol

from atom_fast._base.errors import GrammarError

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 100
MAX_COUNT = 100_000
MAX_SIZE = 2_000_000  # Items, with a counted repetition as many items as its count.

_LAST_CODE_POINT = 0x10FFFF
_SURROGATES = range(0xD800, 0xE000)


class Literal(NamedTuple):
    text: str


class Characters(NamedTuple):
    ranges: tuple[tuple[int, int], ...]  # Inclusive, in order, apart, and with no surrogate.


class Token(NamedTuple):
    """One whole token: the one with this id or this text, or if negated any other."""

    key: int | str
    is_negated: bool


class Reference(NamedTuple):
    name: str


class Sequence(NamedTuple):
    items: tuple["Node", ...]


class Choice(NamedTuple):
    options: tuple["Node", ...]


class Repeat(NamedTuple):
    item: "Node"
    least: int
    most: int | None


Node = Literal | Characters | Token | Reference | Sequence | Choice | Repeat

_GAP = re.compile(r"\s*(?:#[^\n]*\s*)*")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_COUNTS = re.compile(r"\{\s*([0-9]*)\s*(,?)\s*([0-9]*)\s*\}")
_TOKEN = re.compile(r"(!?)(<[^>\n]*>)")
_TOKEN_ID = re.compile(r"<\[0*([0-9]{1,12})\]>")
_UNESCAPED = re.compile(r'[^"\\]*')
_RULE_ON_A_LINE = re.compile(r"\n[ \t]*[A-Za-z0-9_-]+[ \t]*::=")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_SHORTHANDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_HINTS = {
    "'": ": literals take double quotes",
    **dict.fromkeys(":=", ": a rule is written name ::= ..."),
}


class Vocabulary(Protocol):
    """What the references read of an `atom_fast.Vocabulary`."""

    _first_tokens: tuple[bytes | None, ...]
    _markers: tuple[int, ...]
    _names: dict[int, str]

    @property
    def tokens(self) -> tuple[bytes | None, ...]: ...
    @property
    def eos_ids(self) -> tuple[int, ...]: ...


class Rules(dict[str, Node]):
    """By name."""

    text: str
    start: str
    start_position: int
    token_positions: dict[Token, int]  # Of each form's first use.

    def token_ids(self, vocabulary: Vocabulary) -> dict[Token, int]:
        """The id that each token form names."""
        names = {form.key for form in self.token_positions if isinstance(form.key, str)}
        bearers = _ids_called(names, vocabulary)
        ids = {}
        for form, position in self.token_positions.items():
            found = sorted(bearers[form.key]) if isinstance(form.key, str) else [form.key]
            if cause := _objection(form, found, vocabulary):
                raise _error_at(self.text, position, cause)
            ids[form] = found[0]
        return ids

    def empty_language(self) -> GrammarError:
        cause = f"the language is empty: no text completes the rule {self.start!r}"
        return _error_at(self.text, self.start_position, cause)


def parse(text: str, start: str) -> Rules:
    if not isinstance(text, str):
        raise TypeError(f"a grammar must be a str, not {type(text).__name__}")
    if not isinstance(start, str):
        raise TypeError(f"the start rule's name must be a str, not {type(start).__name__}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _Parser(text).rules(start)


def _error_at(text: str, position: int, cause: str) -> GrammarError:
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    error = GrammarError(f"line {line}, column {column}: {cause}")
    error.line, error.column = line, column
    return error


def _ids_called(names: set[str], vocabulary: Vocabulary) -> dict[str, set[int]]:
    by_text: dict[bytes | None, set[int]] = {name.encode(): set() for name in names}
    for token, text in enumerate(vocabulary.tokens if names else ()):
        if text in by_text:
            by_text[text].add(token)
    ids = {name: by_text[name.encode()] for name in names}
    for token, name in vocabulary._names.items():
        if name in ids:
            ids[name].add(token)
    return ids


def _objection(form: Token, ids: list[int], vocabulary: Vocabulary) -> str | None:
    """Why `form`, which names `ids`, cannot be used."""
    if not ids:
        return f"no token is {form.key!r:.80}: put text in double quotes, or give an id as <[id]>"
    if len(ids) > 1:
        return f"{form.key!r:.80} is each of the tokens {ids!s:.80}: choose one with <[id]>"
    (token,) = ids
    if token >= len(vocabulary.tokens):
        return f"token {token} is outside the vocabulary of {len(vocabulary.tokens):,}"
    if token in vocabulary.eos_ids and not form.is_negated:
        return f"token {token} is EOS, which follows every sentence: leave it out"
    if token in vocabulary._markers and not form.is_negated:
        return f"token {token} is a boundary marker, which may follow any character: leave it out"
    return None


def _characters(ranges: list[tuple[int, int]], *, negated: bool) -> Characters:
    if not negated:
        ranges = _complement(ranges)
    return Characters(tuple(_complement([*ranges, (_SURROGATES[0], _SURROGATES[-1])])))


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, free = [], 0
    for first, last in [*sorted(ranges), (_LAST_CODE_POINT + 1, _LAST_CODE_POINT + 1)]:
        if first <= last:
            if free < first:
                gaps.append((free, first - 1))
            free = max(free, last + 1)
    return gaps


class _Parser:
    """Recursive descent. Each method leaves `_at` on the first character after what it read."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._first_uses: dict[str, int] = {}
        self._token_positions: dict[Token, int] = {}
        self._size = 0

    def rules(self, start: str) -> Rules:
        if len(self._text) > MAX_CHARACTERS:
            self._fail(f"over the limit of {MAX_CHARACTERS:,} characters", MAX_CHARACTERS)
        if half := re.search("[\ud800-\udfff]", self._text):
            self._fail("a lone surrogate is not text", half.start())
        rules, positions = Rules(), {}
        while self._peek():
            head = self._rule_head()
            if head is None:
                self._fail(f"expected a rule, name ::= ..., but found {self._upcoming()}")
            name, end = head
            if name in rules:
                self._fail(f"duplicate rule: {name!r:.80} is already defined")
            positions[name], self._at = self._at, end
            rules[name] = self._choice(0)[0]
            if self._peek() == ")":
                self._fail("')' closes no group")
        for name, position in self._first_uses.items():
            if name not in rules:
                self._fail(f"undefined rule {name!r:.80}", position)
        if start not in rules:
            self._fail(f"undefined start rule {start!r:.80}", 0)
        rules.text, rules.start, rules.start_position = self._text, start, positions[start]
        rules.token_positions = self._token_positions
        return rules

    def _fail(self, cause: str, position: int | None = None) -> NoReturn:
        raise _error_at(self._text, self._at if position is None else position, cause)

    def _upcoming(self) -> str:
        return repr(self._text[self._at : self._at + 20].partition("\n")[0])

    def _after_gap(self, position: int) -> int:
        gap = _GAP.match(self._text, position)
        return gap.end() if gap else position

    def _peek(self) -> str:
        """The next character that is neither space nor comment. Empty at the end."""
        self._at = self._after_gap(self._at)
        return self._text[self._at : self._at + 1]

    def _rule_head(self) -> tuple[str, int] | None:
        if name := _NAME.match(self._text, self._at):
            after = self._after_gap(name.end())
            if self._text.startswith("::=", after):
                return name[0], after + 3
        return None

    def _choice(self, depth: int) -> tuple[Node, int]:
        """The node, and the deepest level of groups and repetitions within it."""
        options: list[Node] = []
        deepest = depth
        while True:
            items = []
            while self._peek() not in ("", "|", ")") and not self._rule_head():
                item, reached = self._repeated(depth)
                items.append(item)
                deepest = max(deepest, reached)
            options.append(items[0] if len(items) == 1 else Sequence(tuple(items)))
            if self._peek() != "|":
                return options[0] if len(options) == 1 else Choice(tuple(options)), deepest
            self._at += 1

    def _repeated(self, depth: int) -> tuple[Node, int]:
        node, depth = self._item(depth)
        self._size += 1
        stacked = 0
        while (operator := self._peek()) in ("*", "+", "?", "{"):
            self._check_depth(depth + stacked)
            stacked += 1
            if operator == "{":
                node = Repeat(node, *self._counts())
            else:
                node = Repeat(node, *_SHORTHANDS[operator])
                self._at += 1
        return node, depth + max(stacked - 1, 0)

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_NESTING:
            self._fail(f"nesting is over the limit of {MAX_NESTING} levels")

    def _counts(self) -> tuple[int, int | None]:
        found = _COUNTS.match(self._text, self._at)
        if not found or not (found[1] or found[3]) or (found[3] and not found[2]):
            self._fail(f"expected {{n}}, {{m,}} or {{m,n}}, but found {self._upcoming()}")
        low, high = (digits.lstrip("0")[:12] or "0" for digits in (found[1], found[3]))
        least = int(low)
        most = int(high) if found[3] else None if found[2] else least
        if max(least, most or 0) > MAX_COUNT:
            self._fail(f"the repetition is over the limit of {MAX_COUNT:,}")
        if most is not None and most < least:
            self._fail(f"the repetition's minimum, {least}, is above its maximum, {most}")
        self._size += max(least, most or 0)
        if self._size > MAX_SIZE:
            self._fail(f"with repetitions written out, over the limit of {MAX_SIZE:,} items")
        self._at = found.end()
        return least, most

    def _item(self, depth: int) -> tuple[Node, int]:
        start, first = self._at, self._text[self._at]
        if name := _NAME.match(self._text, start):
            self._at = name.end()
            self._first_uses.setdefault(name[0], start)
            return Reference(name[0]), depth
        if first in "<!":
            return self._token(), depth
        if first in "*+?{":
            self._fail(f"{first!r} has nothing before it to repeat")
        if first not in '"[.(':
            self._fail(f"unexpected {first!r}{_HINTS.get(first, '')}")
        self._check_depth(depth + (first == "("))
        self._at += 1
        if first in '"[':
            node = self._literal(start) if first == '"' else self._class(start)
            if _RULE_ON_A_LINE.search(self._text, start, self._at):
                self._fail(f"{first!r} is never closed before the next rule", start)
            return node, depth
        if first == ".":
            return _characters([], negated=True), depth
        group = self._choice(depth + 1)
        if self._peek() != ")":
            self._fail("the group is never closed: expected ')'", start)
        self._at += 1
        return group

    def _token(self) -> Token:
        found = _TOKEN.match(self._text, self._at)
        if not found and self._text.startswith(("<", "!<"), self._at):
            self._fail("the token is never closed: expected '>'")
        if not found:
            self._fail("'!' goes directly before a token, as in !<name> or !<[id]>")
        number = _TOKEN_ID.fullmatch(found[2])
        if not number and found[2].startswith("<["):
            self._fail(f"expected a token's id, as in <[1000]>, but found {self._upcoming()}")
        form = Token(int(number[1]) if number else found[2], is_negated=bool(found[1]))
        self._token_positions.setdefault(form, self._at)
        self._at = found.end()
        return form

    def _literal(self, start: int) -> Literal:
        parts = []
        while plain := _UNESCAPED.match(self._text, self._at):
            parts.append(plain[0])
            self._at = position = plain.end()
            if self._take('"'):
                break
            code = self._code_point("literal", start)
            if code in _SURROGATES:
                self._fail("a surrogate is not a character: write the whole one with \\U", position)
            parts.append(chr(code))
        return Literal("".join(parts))

    def _class(self, start: int) -> Characters:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            first = last = self._code_point("class", start)
            if not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._code_point("class", start)
            ranges.append((first, last))
        return _characters(ranges, negated=negated)

    def _take(self, expected: str) -> bool:
        is_there = self._text.startswith(expected, self._at)
        self._at += is_there
        return is_there

    def _code_point(self, within: str, start: int) -> int:
        position = self._at
        first, kind = self._text[position : position + 1], self._text[position + 1 : position + 2]
        if not first or (first == "\\" and not kind):
            self._fail(f"the {within} is never closed", start)
        if first != "\\":
            self._at += 1
            return ord(first)
        self._at += 2 + _HEX_DIGITS.get(kind, 0)
        if kind not in _HEX_DIGITS:
            if kind not in _CONTROLS and (kind.isalnum() or not " " < kind < "\x7f"):
                self._fail(f"unknown escape: a backslash before {kind!r}", position)
            return ord(_CONTROLS.get(kind, kind))
        digits = self._text[position + 2 : self._at]
        if not re.fullmatch(f"[0-9A-Fa-f]{{{_HEX_DIGITS[kind]}}}", digits):
            self._fail(
                f"the escape \\{kind} needs {_HEX_DIGITS[kind]} hexadecimal digits", position
            )
        if int(digits, 16) > _LAST_CODE_POINT:
            self._fail(f"the escape \\U{digits} is past the last code point, U+10FFFF", position)
        return int(digits, 16)
