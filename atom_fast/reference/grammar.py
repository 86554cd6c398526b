"""Which tokens a grammar allows, by Earley's recogniser over code points.

The rules become plain productions, less those that no text completes. Every item of a row can then
lead to a sentence, so a text can be completed exactly when its row has an item. A token
form reads a whole token between two characters, so an output may have several readings at once.
"""

import contextlib
import copy
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, SupportsIndex

import numpy as np
import torch

from atom_fast._base.errors import GrammarError
from atom_fast._migrations import Place as Place  # Stored pickles look for it here.
from atom_fast.reference import gbnf
from atom_fast.reference.gbnf import Characters, Token, Vocabulary

Symbol = str | Characters | Token  # A rule's name, one character of a class, or a token by id.
Productions = dict[str, list[tuple[Symbol, ...]]]

SENTENCE = "<sentence>"  # No rule of a grammar can have this name.
MAX_FORCED_BYTES = 256

# By a character's length in UTF-8: its lead bytes, and the code points that take that length.
UTF8 = {
    1: (range(0x00, 0x80), 0x00, 0x7F),
    2: (range(0xC0, 0xE0), 0x80, 0x7FF),
    3: (range(0xE0, 0xF0), 0x800, 0xFFFF),
    4: (range(0xF0, 0xF8), 0x10000, 0x10FFFF),
}


def productions_of(rules: gbnf.Rules, token_ids: dict[Token, int]) -> Productions:
    """Gives each choice and repetition a rule of its own."""
    productions: Productions = {SENTENCE: [(rules.start,)]}
    names = (f"<{number}>" for number in itertools.count())

    def new_rule(*bodies: tuple[Symbol, ...]) -> str:
        productions[name := next(names)] = list(bodies)
        return name

    def symbols(node: gbnf.Node) -> tuple[Symbol, ...]:
        if isinstance(node, Characters):
            return (node,)
        if isinstance(node, Token):
            return (Token(token_ids[node], node.is_negated),)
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


def ends_a_character(data: bytes) -> bool:
    """Whether the last bytes are the whole of one, whatever came before them."""
    last = data.decode(errors="surrogateescape")[-1:]
    return bool(last) and not "\ud800" <= last <= "\udfff"


def fits(form: Token, token: int, vocabulary: Vocabulary) -> bool:
    if not form.is_negated:
        return token == form.key
    is_in_use = vocabulary.tokens[token] is not None or token in vocabulary._names
    return token != form.key and is_in_use and token not in vocabulary.eos_ids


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

    def scan_token(self, token: int, vocabulary: Vocabulary) -> list[Item]:
        """The items that can read `token` by its id, once they have."""
        return [
            item.advanced()
            for symbol, items in self.waiting.items()
            if isinstance(symbol, Token) and fits(symbol, token, vocabulary)
            for item in items
        ]

    def joined(self, other: "Row") -> "Row":
        """A row with the items of both. They keep their origins."""
        row = Row()
        row.is_sentence = self.is_sentence or other.is_sentence
        for symbol, items in (*self.waiting.items(), *other.waiting.items()):
            row.waiting[symbol] = list(dict.fromkeys(row.waiting[symbol] + items))
        return row


Readings = dict[bytes, Row]  # By the bytes of an unfinished character, which may be none.


class Grammar:
    """The twin of `atom_fast.Grammar`, with no cache and no limit on its work."""

    def __init__(self, text: str, vocabulary: Vocabulary, start: str = "root") -> None:
        self.vocabulary = vocabulary
        rules = gbnf.parse(text, start)
        productions = productions_of(rules, rules.token_ids(vocabulary))
        ids = range(len(vocabulary.tokens))
        readable: set[Symbol] = {
            symbol
            for bodies in productions.values()
            for symbol in itertools.chain(*bodies)
            if (isinstance(symbol, Characters) and symbol.ranges)
            or (isinstance(symbol, Token) and any(fits(symbol, each, vocabulary) for each in ids))
        }
        productive = derivable_from(readable, productions)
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

    def _read_token(self, readings: Readings, token: int | None, text: bytes | None) -> Readings:
        """Every way to go on: by the token's bytes, and between characters by its id, if any."""
        ways = [
            self._read(row, partial + text) for partial, row in readings.items() if text is not None
        ]
        whole = readings.get(b"")
        if token is not None and whole and (items := whole.scan_token(token, self.vocabulary)):
            ways.append((self._filled(Row(), items), b""))
        after: Readings = {}
        for row, partial in filter(None, ways):
            after[partial] = after[partial].joined(row) if partial in after else row
        return after


class Position(NamedTuple):
    """Where an output stands after some tokens."""

    readings: Readings
    has_begun: bool = False  # The grammar has read a token, even an empty one.
    last_bytes: bytes = b""  # Up to four, since the last token that had none.
    is_finished: bool = False

    @property
    def is_sentence(self) -> bool:
        return b"" in self.readings and self.readings[b""].is_sentence


class Matcher:
    """The twin of `atom_fast.grammar.Matcher`. It keeps the place after each token."""

    def __init__(self, grammar: Grammar, first_row: Row) -> None:
        self._grammar, self._size = grammar, len(grammar.vocabulary.tokens)
        self._places = [Position({b"": first_row})]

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

    def bitmasks(self, drafts: Iterable[SupportsIndex]) -> torch.Tensor:
        """int32 `[len(drafts) + 1, words]`: the mask here, and after each draft."""
        tokens, ahead, masks = list(map(operator.index, drafts)), self.fork(), [self.bitmask()]
        # -1, a refused draft and a dead end all raise, and the remaining rows allow nothing.
        with contextlib.suppress(GrammarError):
            for token in tokens:
                ahead.accept(token)
                masks.append(ahead.bitmask())
        return torch.stack(masks + [torch.zeros_like(masks[0])] * (len(tokens) + 1 - len(masks)))

    def forced_bytes(self) -> bytes:
        """The bytes that every sentence goes on with from here, or the first 256 of them."""
        readings, forced = self._places[-1].readings, b""
        while len(forced) < MAX_FORCED_BYTES:
            whole = readings.get(b"", Row())
            if whole.is_sentence or any(isinstance(symbol, Token) for symbol in whole.waiting):
                break
            ways = {
                byte: after
                for byte in range(256)
                if (after := self._grammar._read_token(readings, None, bytes([byte])))
            }
            if len(ways) != 1:
                break
            byte, readings = ways.popitem()
            forced += bytes([byte])
        return forced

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

    def _after(self, token: int) -> Position | None:
        """Where `token` would lead, or None if it is not allowed."""
        place, vocabulary = self._places[-1], self._grammar.vocabulary
        if token in vocabulary.eos_ids:
            return place._replace(is_finished=True) if place.is_sentence else None
        if place.is_finished:
            return None
        if token in vocabulary._markers:
            return place._replace(last_bytes=b"") if ends_a_character(place.last_bytes) else None
        text = (vocabulary.tokens if place.has_begun else vocabulary._first_tokens)[token]
        readings = self._grammar._read_token(place.readings, token, text)
        last_bytes = (place.last_bytes + text)[-4:] if text else b""
        return Position(readings, has_begun=True, last_bytes=last_bytes) if readings else None
