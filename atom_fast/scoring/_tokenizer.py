"""A tokenizer with new words, which stand in for the runs of pieces that spell them."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from atom_fast._base.pickles import PickledByName
from atom_fast.scoring._phrases import merge_phrases

_SHARED = frozenset(
    f"{role}_token{suffix}" for role in ("bos", "eos", "pad", "unk") for suffix in ("", "_id")
)


class MergingTokenizer(PickledByName):
    """`encode`, `decode` and `len`, over a Hugging Face tokenizer that is left as it is.

    `add_tokens` would not do: it cuts the text around each word, which changes the other tokens.
    """

    def __init__(self, tokenizer: Any, pieces: dict[str, list[int]], first_id: int) -> None:
        self._tokenizer = tokenizer
        self._pieces = dict(enumerate(pieces.values(), first_id))
        self._size = first_id + len(pieces)
        self.new_ids = dict(zip(pieces, self._pieces, strict=True))

    def encode(self, text: str, **options: Any) -> list[int]:
        if "return_tensors" in options:
            raise TypeError("this tokenizer's encode returns a list: leave out return_tensors")
        ids = self._tokenizer.encode(text, **options)
        merged: list[int] = merge_phrases(ids, [*self._pieces.values()], [*self._pieces]).tolist()
        return merged

    def decode(self, ids: Iterable[int], **options: Any) -> str:
        pieces = (self._pieces.get(token, [token]) for token in map(operator.index, ids))
        return str(self._tokenizer.decode([piece for each in pieces for piece in each], **options))

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        """A new token's piece is its word."""
        old = self._tokenizer.convert_ids_to_tokens
        return [self._words[token] if token in self._words else old(token) for token in ids]

    def convert_tokens_to_ids(self, pieces: Iterable[str]) -> list[int]:
        old = self._tokenizer.convert_tokens_to_ids
        return [self.new_ids[piece] if piece in self.new_ids else old(piece) for piece in pieces]

    @functools.cached_property
    def _words(self) -> dict[int, str]:
        return {token: word for word, token in self.new_ids.items()}

    def __len__(self) -> int:
        return self._size

    def __getattr__(self, name: str) -> Any:
        # The rest of the old tokenizer would answer as if there were no new words.
        if name in _SHARED:
            return getattr(self._tokenizer, name)
        raise AttributeError(f"a tokenizer with new words has encode, decode and len, not {name}")
