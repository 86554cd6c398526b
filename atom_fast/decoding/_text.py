"""Turns tokens into text as they come, in time linear in their number."""

import functools
from collections.abc import Sequence
from typing import Any

from atom_fast._adapters.tokenizers import adapted

_REPLACEMENT = "\ufffd"  # What the start of a character decodes to, and also a character itself.
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
_MOST_BEFORE = 2 * _LONGEST_CHARACTER


class TextStream:
    """Decodes new tokens after the last ones that gave text, since a decoder looks back.

    The text continues `prompt`: the two together are the decoding of all the ids.
    """

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int] = (), *, specials: bool = False
    ) -> None:
        self._tokenizer = adapted(tokenizer)
        self._decode = functools.partial(self._tokenizer.decode, specials=specials)
        self._held: list[int] = []
        self._held_text = ""
        self._settle(self._end_of(list(prompt)))

    def add(self, token: int) -> str:
        text = self._text_of([*self._held, token])
        if text == self._held_text and self._tokenizer.is_never_text(token):
            return ""  # No decoder looks back to it.
        self._held.append(token)
        self._held_text = text
        if not text.endswith(_REPLACEMENT) or self._is_whole(token):
            # ByT5 decodes the start of a character to nothing, so those tokens are kept too.
            self._settle(self._held if text else (self._before + self._held)[-_MOST_BEFORE:])
            self._held, self._held_text = [], ""
            return text
        return self._release_oldest() if len(self._held) == _LONGEST_CHARACTER else ""

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._held_text

    def _settle(self, tokens: list[int]) -> None:
        self._before, self._before_text = tokens, self._decode(tokens)

    def _text_of(self, tokens: list[int]) -> str:
        text, known = self._decode(self._before + tokens), self._before_text
        if not text.startswith(known):  # A prompt of ids may end inside a character.
            known = known.removesuffix(_REPLACEMENT)
        return text[len(known) :] if text.startswith(known) else self._decode(tokens)

    def _is_whole(self, token: int) -> bool:
        """Whether the token is how the tokenizer writes its text, so that no byte of it waits."""
        *lead, last = self._tokenizer.text_ids(self._decode([token])).tolist() or [None]
        return bool(last == token) and not self._decode(lead)

    def _release_oldest(self) -> str:
        """Every character that starts in the oldest held token has ended by now, or never will."""
        oldest, *self._held = self._held
        # A character's start counts as one character, as it will once it is whole.
        length = len(self._text_of([oldest]))
        text, self._held_text = self._held_text[:length], self._held_text[length:]
        self._settle([*self._before, oldest][-_LONGEST_CHARACTER:])
        self._before_text = self._decode(self._before + self._held)[: len(self._before_text)]
        return text

    def _end_of(self, prompt: list[int]) -> list[int]:
        """Enough of the last tokens to hold some text, and to start on a whole character."""
        count = 1
        while count < len(prompt) and self._decode(prompt[-count:])[:1] in ("", _REPLACEMENT):
            count += 1 if count < 2 * _LONGEST_CHARACTER else count
        return prompt[-count:]
