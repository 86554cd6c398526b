"""Guesses a row's next tokens from its own earlier ones, and from what its grammar forces."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator

from atom_fast._base.errors import GrammarError
from atom_fast.decoding._odds import Guess, Kind
from atom_fast.decoding._output import Output

# Guesses are told apart by the tokens that matched before them: from so many on, with this chance.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.5, 4: 0.65, 6: 0.8, 10: 0.9, 20: 0.95}
_LENGTHS = list(_PRIORS)
_FORCED, _FORCED_END = Kind("forced", 0.9), Kind("forced end", 0.7)

_INDEXED = (3, 2, 1)  # Lengths of n-grams.
_MOST_TRIED = 16  # Of an n-gram's places, the latest.
_RECENT = 256  # Tokens that are searched for one that goes on past the forced bytes.

Spell = Callable[[bytes], list[int]]


class Lookup:
    """`spell` gives the tokenizer's own ids for some bytes, or none."""

    def __init__(self, row: Output, spell: Spell) -> None:
        self._row, self._spell = row, spell
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = 0
        self._source = 0  # Where the last long match was copied from.

    def guesses(self) -> Generator[Guess, None, None]:
        """Each follows those before it. Close the iterator, which puts the row back as it was."""
        ids, matcher = self._row.ids, self._row.matcher
        for place in range(self._indexed, len(ids)):
            for size in _INDEXED:
                if size <= place:
                    self._followers[tuple(ids[place - size : place])].append(place)
        known = self._indexed = len(ids)
        place, matched = self._match()
        if matched >= _INDEXED[0]:
            self._source = place
        try:
            while guess := self._accepted(self._options(place, matched)):
                ids.append(guess.token)
                yield guess
                goes_on = matched > 0 and ids[place] == guess.token
                place, matched = (place + 1, matched + 1) if goes_on else self._match()
        except GrammarError:
            return  # The grammar met a limit, where the row itself may never go.
        finally:
            if matcher is not None:
                matcher.rollback(len(ids) - known)
            del ids[known:]

    def _match(self) -> tuple[int, int]:
        """The place that follows the longest earlier copy of the last tokens, and its length.

        Of equals it takes the nearest after the last source, where a copy resumes past an edit.
        """
        ids = self._row.ids
        for size in _INDEXED:
            if places := self._followers.get(tuple(ids[-size:])):
                onward = bisect.bisect_left(places, self._source)
                tried = (*places[onward : onward + 1], *reversed(places[-_MOST_TRIED:]))
                place = max(tried, key=self._matched_before)
                return place, self._matched_before(place)
        return 0, 0

    def _matched_before(self, place: int) -> int:
        ids, most, count = self._row.ids, min(place, _LENGTHS[-1]), 0
        while count < most and ids[place - 1 - count] == ids[-1 - count]:
            count += 1
        return count

    def _options(self, place: int, matched: int) -> Iterator[Guess]:
        """Best first."""
        matcher, copied = self._row.matcher, None
        if matched:
            length = _LENGTHS[bisect.bisect_right(_LENGTHS, matched) - 1]
            copied = Guess(self._row.ids[place], Kind(length, _PRIORS[length]))
        if matcher is not None and (forced := matcher.forced_bytes()):
            if copied is not None and matched >= _INDEXED[0]:
                yield Guess(copied.token, _FORCED)
            spelled = self._spell(forced)
            if len(spelled) > 1:
                yield Guess(spelled[0], _FORCED)
            # The last forced bytes often share a token with what comes after them.
            for token in dict.fromkeys(reversed(self._row.ids[-_RECENT:])):
                if matcher._spells(token, forced):
                    yield Guess(token, _FORCED_END)
            yield from (Guess(token, _FORCED_END) for token in spelled[:1])
        if copied is not None:
            yield copied

    def _accepted(self, options: Iterator[Guess]) -> Guess | None:
        """The first that the grammar takes. The matcher moves on with it."""
        for guess in options:
            if guess.token in self._row.stops:
                return None
            try:
                if self._row.matcher is not None:
                    self._row.matcher.accept(guess.token)
            except GrammarError:
                continue
            return guess
        return None
