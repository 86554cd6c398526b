"""Finds stop strings in a text that arrives in pieces, by Aho and Corasick's automaton."""

import functools
from collections.abc import Iterable

from atom_fast._base.arguments import items

MAX_STOP_CHARACTERS = 16_384  # In all of a stream's stop strings together.

Stops = str | Iterable[str] | None


def checked_stops(stop: Stops) -> tuple[str, ...]:
    """One stop string, several or none, as a tuple."""
    if stop is None:
        return ()
    is_one = isinstance(stop, str | bytes | bytearray) or not isinstance(stop, Iterable)
    stops = [stop] if is_one else items("stop", stop, MAX_STOP_CHARACTERS, ordered=False)
    texts = [each for each in stops if isinstance(each, str)]
    if len(texts) < len(stops):
        kind = next(type(each).__name__ for each in stops if not isinstance(each, str))
        raise TypeError(f"a stop string must be a str, not {kind}")
    if (total := sum(map(len, texts))) > MAX_STOP_CHARACTERS:
        limit = f"the limit is {MAX_STOP_CHARACTERS:,}"
        raise ValueError(f"the stop strings have {total:,} characters in all: {limit}")
    for text in texts:
        if not text:
            raise ValueError("a stop string is empty, so it would stop before any text")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            place = f"at character {error.start}"
            raise ValueError(f"the stop string {text!r:.60} is not valid Unicode {place}") from None
    return tuple(texts)


class StopSearch:
    """A state is the longest end of the text so far that starts a stop string. 0 is no text."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._children: list[dict[str, int]] = [{}]
        self.lengths = [0]  # Of each state's text.
        self._matches = [0]  # The length of the longest stop string that ends that text.
        for stop in stops:
            state = 0
            for length, character in enumerate(stop, 1):
                state = self._children[state].setdefault(character, len(self._children))
                if state == len(self._children):
                    self._children.append({})
                    self.lengths.append(length)
                    self._matches.append(0)
            self._matches[state] = len(stop)
        self._fallbacks = [0] * len(self._children)  # The next longest end that is a state.
        shortest_first = list(self._children[0].values())
        for state in shortest_first:
            for character, child in self._children[state].items():
                fallback = self._fallbacks[child] = self._next(self._fallbacks[state], character)
                self._matches[child] = self._matches[child] or self._matches[fallback]
                shortest_first.append(child)

    def read(self, state: int, text: str) -> tuple[int, int | None]:
        """The new state, and where the first stop string to end starts, if one ends in `text`.

        That index is negative if the stop string started before `text`.
        """
        for end, character in enumerate(text, 1):
            state = self._next(state, character)
            if self._matches[state]:
                return state, end - self._matches[state]
        return state, None

    def _next(self, state: int, character: str) -> int:
        while state and character not in self._children[state]:
            state = self._fallbacks[state]
        return self._children[state].get(character, 0)


# The rows of a batch share one.
search_for = functools.lru_cache(maxsize=4)(StopSearch)
