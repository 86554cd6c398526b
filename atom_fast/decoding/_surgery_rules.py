"""What masked ranges, UTF-8 or a grammar allow in surgery. Unlike bans, they always hold."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atom_fast._adapters.tokenizer_kinds import check_tokenizer
from atom_fast._adapters.tokenizers import ID_STREAM
from atom_fast._base import utf8
from atom_fast._base.bitmask import pack_ranges, unpack_bits
from atom_fast.grammar import Grammar, GrammarError, Vocabulary, vocabulary_of

_CONTINUATIONS = bytes(range(0x80, 0xC0))
_MOST_CONTINUATION_BYTES = 3
_BYTES = 256


class Rules:
    """Follows one run, in which only masked ranges are forbidden."""

    eos_ids: tuple[int, ...] = ()
    is_finished = False
    may_defy_engine = False  # Whether a token comes even if the engine gives each one -inf.

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._ranges = np.array(ranges, np.int64).reshape(-1, 2)

    def start(self, size: int, known: int) -> None:
        """Ids below `size` can be drawn. The engine or the tokenizer has those below `known`."""
        if (highest := self._ranges.max(initial=0)) >= known:
            raise ValueError(f"mask_ranges holds the id {highest}, but there are {known:,} tokens")
        self._unmasked = ~unpack_bits(pack_ranges(self._ranges, known), size)
        if not self._unmasked.any():
            raise ValueError("mask_ranges forbids every token")

    def allowed(self, steps_after: int) -> NDArray[np.bool_]:
        """One flag per token. If none is set, the run is over."""
        return self._unmasked

    def is_dead_end(self, token: int) -> bool:
        """Whether the ranges forbid all that may follow `token`."""
        return False

    def accept(self, token: int) -> None:
        pass


class Utf8Rules(Rules):
    """The id stream as text: whole characters, with markers and EOS only between them."""

    _state = 0

    def start(self, size: int, known: int) -> None:
        super().start(size, known)
        permitted = np.pad(self._unmasked[:_BYTES], (0, max(0, _BYTES - size)))
        self._bytes, self._moves = utf8.automaton(permitted)
        between = np.isin(np.arange(size), np.array([ID_STREAM.eos_id, *ID_STREAM.markers]))
        self._between = (self._unmasked & between)[_BYTES:]
        if not self._bytes[0].any() and not self._between.any():
            raise ValueError(
                "mask_ranges leaves no valid text: to draw what is left, pass valid_text=False"
            )

    def allowed(self, steps_after: int) -> NDArray[np.bool_]:
        ends_in_time = np.take(utf8.MISSING_BYTES, self._moves[self._state]) <= steps_after
        parts = self._bytes[self._state] & ends_in_time, self._between & (self._state == 0)
        return np.concatenate(parts)[: len(self._unmasked)]

    def accept(self, token: int) -> None:
        if token < _BYTES:
            self._state = int(self._moves[self._state, token])
            self.may_defy_engine = self._state != 0


class GrammarRules(Rules):
    """`eos_id` is the caller's own, and replaces the tokenizer's in GBNF text."""

    may_defy_engine = True

    def __init__(
        self,
        ranges: Sequence[tuple[int, int]],
        grammar: Grammar | str,
        tokenizer: Any,
        eos_id: int | None,
    ) -> None:
        super().__init__(ranges)
        if isinstance(grammar, str):
            grammar = Grammar(grammar, _vocabulary(tokenizer, eos_id))
        elif not isinstance(grammar, Grammar):
            raise TypeError(f"grammar must be a Grammar or GBNF text, not {type(grammar).__name__}")
        self._matcher = grammar.matcher()
        self._texts = grammar.vocabulary.tokens
        self.eos_ids = grammar.vocabulary.eos_ids

    def allowed(self, steps_after: int) -> NDArray[np.bool_]:
        size = len(self._unmasked)
        allowed = self._unmasked & unpack_bits(self._matcher.bitmask().numpy(), size)
        if not allowed.any() and not self._matcher.can_stop:
            raise GrammarError(
                "every token that the grammar allows next is in mask_ranges, "
                f"or outside the {size:,} ids that can be drawn"
            )
        if steps_after < _MOST_CONTINUATION_BYTES:  # The run must not end inside a character.
            allowed[: len(self._texts)] &= self._bytes_owed[:size] <= steps_after
        return allowed

    def is_dead_end(self, token: int) -> bool:
        if not len(self._ranges):
            return False
        after = self._matcher.fork()
        after.accept(token)
        following = unpack_bits(after.bitmask().numpy(), len(self._unmasked))
        return not (after.can_stop or (following & self._unmasked).any())

    def accept(self, token: int) -> None:
        self._matcher.accept(token)
        self.is_finished = self._matcher.is_finished

    @functools.cached_property
    def _bytes_owed(self) -> NDArray[np.int8]:
        return np.array([_owed(text) if text else 0 for text in self._texts], np.int8)


def _owed(text: bytes) -> int:
    """How many bytes are missing from a character that starts in `text`."""
    stem = text.rstrip(_CONTINUATIONS)
    if not stem or stem[-1] < 0xC0:
        return 0
    return 1 + (stem[-1] >= 0xE0) + (stem[-1] >= 0xF0) - min(len(text) - len(stem), 4)


def _vocabulary(tokenizer: Any, eos_id: int | None) -> Vocabulary:
    try:
        check_tokenizer(tokenizer)
    except TypeError as error:
        raise TypeError(f"for GBNF text, {error}: give grammar a Grammar instead") from None
    if eos_id is None:
        return vocabulary_of(tokenizer)
    return Vocabulary.from_tokenizer(tokenizer, eos_ids=eos_id)
