"""Turns tokens into text as they come."""

from typing import Any

from atom_fast._adapters.tokenizers import adapted


class TextStream:
    """Decodes new tokens after the last ones that gave text, since a decoder looks back."""

    def __init__(self, tokenizer: Any) -> None:
        self._decode = adapted(tokenizer).decode
        self._shown: list[int] = []
        self._shown_text = ""
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):  # The next token may finish the character.
            return ""
        self._shown, self._held = self._held, []
        self._shown_text = self._decode(self._shown)
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        text = self._decode(self._shown + self._held)
        if text.startswith(self._shown_text):
            return text[len(self._shown_text) :]
        return self._decode(self._held)  # With byte fallback, one bad byte spoils its whole run.
