"""What a grammar and masked ranges allow at each step of surgery. Unlike bans, they always hold."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atom_fast._adapters.tokenizers import check_tokenizer
from atom_fast._base.bitmask import pack_ranges, unpack_bits
from atom_fast.grammar import Grammar, GrammarError, Vocabulary, vocabulary_of

_CONTINUATIONS = bytes(range(0x80, 0xC0))
_MOST_CONTINUATION_BYTES = 3


class Rules:
    """Follows one run. `eos_id` is the caller's own, and replaces the tokenizer's in GBNF text."""

    def __init__(
        self,
        grammar: Grammar | str | None,
        ranges: Sequence[tuple[int, int]],
        tokenizer: Any,
        eos_id: int | None,
    ) -> None:
        if isinstance(grammar, str):
            grammar = Grammar(grammar, _vocabulary(tokenizer, eos_id))
        elif not isinstance(grammar, Grammar | None):
            raise TypeError(f"grammar must be a Grammar or GBNF text, not {type(grammar).__name__}")
        self._matcher = None if grammar is None else grammar.matcher()
        self._texts = () if grammar is None else grammar.vocabulary.tokens
        self.eos_ids = () if grammar is None else grammar.vocabulary.eos_ids
        self._ranges = np.array(ranges, np.int64).reshape(-1, 2)

    @property
    def has_grammar(self) -> bool:
        return self._matcher is not None

    @property
    def is_finished(self) -> bool:
        return self._matcher is not None and self._matcher.is_finished

    def start(self, size: int, known: int) -> None:
        """Ids below `size` can be drawn. The engine or the tokenizer has those below `known`."""
        if (highest := self._ranges.max(initial=0)) >= known:
            raise ValueError(f"mask_ranges holds the id {highest}, but there are {known:,} tokens")
        self._unmasked = ~unpack_bits(pack_ranges(self._ranges, known), size)
        if not self._unmasked.any():
            raise ValueError("mask_ranges forbids every token")

    def allowed(self, steps_after: int) -> NDArray[np.bool_]:
        """One flag per token. If none is set, the run is over."""
        if self._matcher is None:
            return self._unmasked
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
        """Whether the ranges forbid all that the grammar allows after `token`."""
        if self._matcher is None or not len(self._ranges):
            return False
        after = self._matcher.fork()
        after.accept(token)
        following = unpack_bits(after.bitmask().numpy(), len(self._unmasked))
        return not (after.can_stop or (following & self._unmasked).any())

    def accept(self, token: int) -> None:
        if self._matcher is not None:
            self._matcher.accept(token)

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
