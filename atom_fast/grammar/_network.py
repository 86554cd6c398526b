"""Lowers parsed rules to a network of states, joined by byte ranges, tokens, jumps and calls."""

import functools
import itertools
from array import array
from collections.abc import Iterator

from atom_fast import _native
from atom_fast.grammar._vocabularies import Vocabulary
from atom_fast.reference import gbnf
from atom_fast.reference.gbnf import (
    Characters,
    Choice,
    Literal,
    Node,
    Reference,
    Repeat,
    Sequence,
    Token,
)

_RETURN = 0  # The state in which every rule ends.
_LAST_OF_EACH_LENGTH = (0x7F, 0x7FF, 0xFFFF)

_ByteRanges = tuple[tuple[int, int], ...]


def compile_network(rules: gbnf.Rules, vocabulary: Vocabulary) -> _native.Network:
    builder = _Builder(rules, vocabulary)
    start = builder.rule(rules.start)
    while builder.unbuilt:
        node, state = builder.unbuilt.pop()
        builder.jumps.extend((state, builder.build(node, _RETURN)))
    network = _native.Network(
        builder.states, start, builder.edges, builder.jumps, builder.calls, builder.token_edges
    )
    if network.is_empty:
        raise rules.empty_language()
    return network


def _utf8_sequences(first: int, last: int) -> Iterator[_ByteRanges]:
    """Splits a range of code points until each part is a product of byte ranges."""
    cuts = list(_LAST_OF_EACH_LENGTH)
    for tail in (0x3F, 0xFFF, 0x3FFFF) if last > 0x7F else ():
        if first | tail != last | tail:
            cuts += [first | tail] if first & tail else []
            cuts += [(last & ~tail) - 1] if last & tail != tail else []
    for cut in cuts:
        if first <= cut < last:
            yield from _utf8_sequences(first, cut)
            yield from _utf8_sequences(cut + 1, last)
            return
    yield tuple(zip(chr(first).encode(), chr(last).encode(), strict=True))


@functools.lru_cache(maxsize=1024)
def _sequences_of(first: int, last: int) -> tuple[_ByteRanges, ...]:
    return tuple(_utf8_sequences(first, last))


class _Builder:
    """Builds backwards: each node is given the state that follows it, and returns its first."""

    def __init__(self, rules: gbnf.Rules, vocabulary: Vocabulary) -> None:
        self._rules = rules
        self._token_ids = rules.token_ids(vocabulary)
        # Two are enough to tell whether a negation leaves any token.
        self._some_negatable = set(itertools.islice(vocabulary._negatable_ids(), 2))
        self._rule_states: dict[str, int] = {}
        self._class_states: dict[Characters, int] = {}
        self.unbuilt: list[tuple[Node, int]] = []
        self.states = 1
        self.edges = array("i")  # From, first byte, last byte, to.
        self.jumps = array("i")  # From, to.
        self.calls = array("i")  # From, the first state of the rule, to.
        self.token_edges = array("i")  # From, id, whether negated, to.

    def rule(self, name: str) -> int:
        if name not in self._rule_states:
            self._rule_states[name] = self._own_rule(self._rules[name])
        return self._rule_states[name]

    def build(self, node: Node, after: int) -> int:
        if isinstance(node, Literal):
            for byte in reversed(node.text.encode()):
                after = self._edge(self._state(), byte, byte, after)
            return after
        if isinstance(node, Characters):
            return self._characters(node, after)
        if isinstance(node, Reference):
            return self._call(self.rule(node.name), after)
        if isinstance(node, Sequence):
            for item in reversed(node.items):
                after = self.build(item, after)
            return after
        if isinstance(node, Choice):
            return self._either(self._state(), [self.build(each, after) for each in node.options])
        if isinstance(node, Token):
            return self._token(node, after)
        return self._repeat(node, after)

    def _state(self) -> int:
        self.states += 1
        return self.states - 1

    def _own_rule(self, node: Node) -> int:
        self.unbuilt.append((node, state := self._state()))
        return state

    def _edge(self, state: int, first: int, last: int, after: int) -> int:
        self.edges.extend((state, first, last, after))
        return state

    def _either(self, state: int, targets: list[int]) -> int:
        for target in targets:
            self.jumps.extend((state, target))
        return state

    def _call(self, rule: int, after: int) -> int:
        if after == _RETURN:  # The rule may as well end in its caller's place.
            return rule
        self.calls.extend((state := self._state(), rule, after))
        return state

    def _token(self, node: Token, after: int) -> int:
        state, token = self._state(), self._token_ids[node]
        if not node.is_negated or self._some_negatable - {token}:
            self.token_edges.extend((state, token, node.is_negated, after))
        return state

    def _characters(self, node: Characters, after: int) -> int:
        # A class beyond ASCII takes up to hundreds of states, so all its uses call one copy.
        if node.ranges and node.ranges[-1][1] > 0x7F:
            if node not in self._class_states:
                self._class_states[node] = self._spelled_out(node, _RETURN)
            return self._call(self._class_states[node], after)
        return self._spelled_out(node, after)

    def _spelled_out(self, node: Characters, after: int) -> int:
        start = self._state()
        tails: dict[_ByteRanges, int] = {(): after}
        for first, last in node.ranges:
            for sequence in _sequences_of(first, last):
                for index in range(len(sequence) - 1, 0, -1):
                    if sequence[index:] not in tails:
                        rest = tails[sequence[index + 1 :]]
                        tails[sequence[index:]] = self._edge(self._state(), *sequence[index], rest)
                self._edge(start, *sequence[0], tails[sequence[1:]])
        return start

    def _repeat(self, node: Repeat, after: int) -> int:
        item, least, most = node
        # Copies call one rule, so that nested counts add up and do not multiply.
        rule = self._own_rule(item) if max(least, most or 0) > 1 else None

        def copy(then: int) -> int:
            return self.build(item, then) if rule is None else self._call(rule, then)

        if most is None:
            body = copy(loop := self._state())
            self._either(loop, [body, after])
            state, least = (body, least - 1) if least else (loop, 0)
        else:
            state = after
            for _ in range(most - least):
                state = self._either(self._state(), [copy(state), after])
        for _ in range(least):
            state = copy(state)
        return state
