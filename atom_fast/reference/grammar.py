"""Which tokens a grammar allows, by Earley's recogniser over code points.

The rules become plain productions, less those that no text completes. Every item of a row can then
lead to a sentence, so a text can be completed exactly when its row has an item.
"""

import copy
import itertools
import operator
from collections import defaultdict
from typing import NamedTuple, Protocol, SupportsIndex

import numpy as np
import torch

from atom_fast._base.errors import GrammarError
from atom_fast.reference import gbnf
from atom_fast.reference.gbnf import Characters

Symbol = str | Characters  # A rule's name, or one character of a class.
Productions = dict[str, list[tuple[Symbol, ...]]]

SENTENCE = "<sentence>"  # No rule of a grammar can have this name.

# By a character's length in UTF-8: its lead bytes, and the code points that take that length.
UTF8 = {
    1: (range(0x00, 0x80), 0x00, 0x7F),
    2: (range(0xC0, 0xE0), 0x80, 0x7FF),
    3: (range(0xE0, 0xF0), 0x800, 0xFFFF),
    4: (range(0xF0, 0xF8), 0x10000, 0x10FFFF),
}


class Vocabulary(Protocol):
    """What is read here of an `atom_fast.Vocabulary`."""

    _first_tokens: tuple[bytes | None, ...]
    _markers: tuple[int, ...]

    @property
    def tokens(self) -> tuple[bytes | None, ...]: ...
    @property
    def eos_ids(self) -> tuple[int, ...]: ...


def productions_of(rules: gbnf.Rules) -> Productions:
    """Gives each choice and repetition a rule of its own."""
    productions: Productions = {SENTENCE: [(rules.start,)]}
    names = (f"<{number}>" for number in itertools.count())

    def new_rule(*bodies: tuple[Symbol, ...]) -> str:
        productions[name := next(names)] = list(bodies)
        return name

    def symbols(node: gbnf.Node) -> tuple[Symbol, ...]:
        if isinstance(node, Characters):
            return (node,)
        if isinstance(node, gbnf.Literal):
            return tuple(Characters(((code, code),)) for code in map(ord, node.text))
        if isinstance(node, gbnf.Reference):
            return (node.name,)
        if isinstance(node, gbnf.Sequence):
            return tuple(symbol for item in node.items for symbol in symbols(item))
        if isinstance(node, gbnf.Choice):
            return (new_rule(*map(symbols, node.options)),)
        item, more = new_rule(symbols(node.item)), new_rule(())
        if node.most is None:
            productions[more].append((more, item))
        else:
            for _ in range(node.most - node.least):
                more = new_rule((), (item, more))
        return (item,) * node.least + (more,)

    for name, node in rules.items():
        productions[name] = [symbols(node)]
    return productions


def derivable_from(given: set[Symbol], productions: Productions) -> set[Symbol]:
    """`given`, and the rules that can become a string of those symbols alone."""
    found = set(given)
    while True:
        before = len(found)
        for name, bodies in productions.items():
            if any(found.issuperset(body) for body in bodies):
                found.add(name)
        if len(found) == before:
            return found


def code_points(start: bytes) -> tuple[range, bool]:
    """Those whose UTF-8 begins with `start`, and whether it is the whole of one.

    Surrogates need no care here, since no class holds one.
    """
    for length, (leads, lowest, highest) in UTF8.items():
        if start[0] in leads and all(0x80 <= byte < 0xC0 for byte in start[1:]):
            bits = start[0] - leads.start
            for byte in start[1:]:
                bits = bits * 64 + byte - 0x80
            endings = 64 ** (length - len(start))
            first, last = max(bits * endings, lowest), min((bits + 1) * endings - 1, highest)
            return range(first, last + 1), len(start) == length
    return range(0), False


class Item(NamedTuple):
    """Production `number` of `rule` began at the row `origin`, and has read `dot` symbols."""

    rule: str
    number: int
    dot: int
    origin: "Row"

    def advanced(self) -> "Item":
        return Item(self.rule, self.number, self.dot + 1, self.origin)


class Row:
    """The items that hold after some whole characters, by the symbol that each needs next."""

    def __init__(self) -> None:
        self.waiting: dict[Symbol, list[Item]] = defaultdict(list)
        self.is_sentence = False

    def scan(self, codes: range) -> list[Item]:
        """The items that can read one of `codes`, once they have."""
        return [
            item.advanced()
            for symbol, items in self.waiting.items()
            if isinstance(symbol, Characters)
            if any(max(low, codes.start) < min(high + 1, codes.stop) for low, high in symbol.ranges)
            for item in items
        ]


class Grammar:
    """The twin of `atom_fast.Grammar`, with no cache and no limit on its work."""

    def __init__(self, text: str, vocabulary: Vocabulary, start: str = "root") -> None:
        self.vocabulary = vocabulary
        rules = gbnf.parse(text, start)
        productions = productions_of(rules)
        classes: set[Symbol] = {
            symbol
            for bodies in productions.values()
            for symbol in itertools.chain(*bodies)
            if isinstance(symbol, Characters) and symbol.ranges
        }
        productive = derivable_from(classes, productions)
        if SENTENCE not in productive:
            raise rules.empty_language()
        self._productions = {
            name: [body for body in bodies if productive.issuperset(body)]
            for name, bodies in productions.items()
        }
        self._nullable = derivable_from(set(), self._productions)

    def matcher(self) -> "Matcher":
        """A matcher at the start of an output."""
        row = Row()
        return Matcher(self, self._filled(row, [Item(SENTENCE, 0, 0, row)]))

    def _filled(self, row: Row, agenda: list[Item]) -> Row:
        """Gives `row` the items of `agenda`, and all that they predict and complete."""
        seen = set()
        while agenda:
            item = agenda.pop()
            if item in seen:
                continue
            seen.add(item)
            body = self._productions[item.rule][item.number]
            if item.dot == len(body):
                row.is_sentence |= item.rule == SENTENCE
                agenda += [caller.advanced() for caller in item.origin.waiting[item.rule]]
                continue
            symbol = body[item.dot]
            row.waiting[symbol].append(item)
            if isinstance(symbol, str):
                agenda += [Item(symbol, n, 0, row) for n in range(len(self._productions[symbol]))]
                # The rule may have been completed as empty before this item came to wait for it.
                if symbol in self._nullable:
                    agenda.append(item.advanced())
        return row

    def _read(self, row: Row, data: bytes) -> tuple[Row, bytes] | None:
        """The row after `data`, and the bytes of an unfinished character. None at a dead end."""
        partial = b""
        for byte in data:
            partial += bytes([byte])
            codes, is_whole = code_points(partial)
            items = row.scan(codes)
            if not items:
                return None
            if is_whole:
                row, partial = self._filled(Row(), items), b""
        return row, partial


class Place(NamedTuple):
    """Where an output stands after some tokens."""

    row: Row
    partial: bytes = b""
    has_begun: bool = False  # Some token was text, even if empty.
    just_ended_a_character: bool = False
    is_finished: bool = False

    @property
    def is_sentence(self) -> bool:
        return self.row.is_sentence and not self.partial


class Matcher:
    """The twin of `atom_fast.grammar.Matcher`. It keeps the place after each token."""

    def __init__(self, grammar: Grammar, first_row: Row) -> None:
        self._grammar, self._size = grammar, len(grammar.vocabulary.tokens)
        self._places = [Place(first_row)]

    @property
    def can_stop(self) -> bool:
        return self._places[-1].is_sentence

    @property
    def is_finished(self) -> bool:
        return self._places[-1].is_finished

    def bitmask(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """int32 `[words]`: token t may come next if bit t % 32 of word t // 32 is set."""
        allowed = [self._after(token) is not None for token in range(self._size)]
        if not any(allowed):
            raise GrammarError("the vocabulary cannot spell what comes next")
        allowed += [False] * (-self._size % 32)
        mask = torch.from_numpy(np.packbits(allowed, bitorder="little").view("<i4"))
        if out is None:
            return mask
        out[: len(mask)] = mask
        out[len(mask) :] = 0
        return out

    def accept(self, token: SupportsIndex) -> None:
        token = operator.index(token)
        if not 0 <= token < self._size:
            raise GrammarError(f"token {token} is outside the vocabulary of {self._size:,}")
        place = self._after(token)
        if place is None:
            raise GrammarError(f"token {token} is not allowed")
        self._places.append(place)

    def rollback(self, count: SupportsIndex) -> None:
        count, accepted = operator.index(count), len(self._places) - 1
        if not 0 <= count <= accepted:
            raise ValueError(f"cannot roll back {count} tokens: {accepted} were accepted")
        del self._places[len(self._places) - count :]

    def fork(self) -> "Matcher":
        twin = copy.copy(self)
        twin._places = self._places.copy()
        return twin

    def _after(self, token: int) -> Place | None:
        """Where `token` would lead, or None if it is not allowed."""
        place, vocabulary = self._places[-1], self._grammar.vocabulary
        if token in vocabulary.eos_ids:
            return place._replace(is_finished=True) if place.is_sentence else None
        if place.is_finished:
            return None
        if token in vocabulary._markers:
            is_allowed = place.just_ended_a_character
            return place._replace(just_ended_a_character=False) if is_allowed else None
        text = (vocabulary.tokens if place.has_begun else vocabulary._first_tokens)[token]
        if text is None or (read := self._grammar._read(place.row, place.partial + text)) is None:
            return None
        row, partial = read
        return Place(
            row, partial, has_begun=True, just_ended_a_character=bool(text) and not partial
        )
