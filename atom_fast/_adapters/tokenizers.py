"""One interface to the id stream's tokenizer and to Hugging Face's."""

import itertools
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from atom_fast._adapters import token_texts as decoders
from atom_fast._adapters.generation_config import is_no_eos
from atom_fast._adapters.tokenizer_kinds import is_id_stream


class TokenTexts(NamedTuple):
    """Each id's bytes, or None if it is never text."""

    later: list[bytes | None]
    first: list[bytes | None] | None  # At the start of an output. None if the same.
    markers: tuple[int, ...]  # Ids that add no text, and may only follow a whole character.
    eos_id: int | None
    pad_id: int | None
    names: dict[int, str]  # Of special and added tokens.


ID_STREAM = TokenTexts(
    later=[bytes([token]) if token < 256 else None for token in range(266)],
    first=None,
    markers=tuple(range(259, 265)),
    eos_id=258,
    pad_id=256,
    names={},
)


class Tokenizer(Protocol):
    def prompt_ids(self, prompt: str) -> list[int]:
        """Open at the end, and with what the tokenizer puts before a text, unless it has that."""

    def text_ids(self, text: str) -> NDArray[np.int32]:
        """With no BOS or EOS. A special token's name in the text is text like any other."""

    def decode(self, ids: list[int], *, specials: bool = False) -> str:
        """Nothing is tidied, and only bad bytes become U+FFFD. `specials` shows their names."""

    def is_never_text(self, token: int) -> bool:
        """True of special and unused ids, but not of a byte that decodes to nothing alone."""

    def start_token(self, model: Any) -> int:
        """What a document's first token follows."""

    def end_tokens(self, model: Any) -> tuple[int, ...]:
        """What ends the model's output."""

    def token_texts(self) -> TokenTexts:
        """Raises `GrammarError` if tokens have no fixed bytes."""

    def fingerprint(self) -> object:
        """Changes whenever `token_texts` would."""


def adapted(tokenizer: Any) -> Tokenizer:
    return _IdStream(tokenizer) if is_id_stream(tokenizer) else _HuggingFace(tokenizer)


class _IdStream:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def prompt_ids(self, prompt: str) -> list[int]:
        return list(self._tokenizer.encode_open(prompt)[0])

    def text_ids(self, text: str) -> NDArray[np.int32]:
        return np.array(self._tokenizer.encode(text, add_specials=False), np.int32)

    def decode(self, ids: list[int], *, specials: bool = False) -> str:
        return str(self._tokenizer.decode(ids))

    def is_never_text(self, token: int) -> bool:
        return token > 255

    def start_token(self, model: Any) -> int:
        return int(self._tokenizer.bos_id)

    def end_tokens(self, model: Any) -> tuple[int, ...]:
        return (self._tokenizer.eos_id,)

    def token_texts(self) -> TokenTexts:
        return ID_STREAM

    def fingerprint(self) -> object:
        return None


class _HuggingFace:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def prompt_ids(self, prompt: str) -> list[int]:
        ids, added = (list(self._tokenizer.encode(text, verbose=False)) for text in (prompt, ""))
        for count in range(len(added), 0, -1):  # A rendered chat has its BOS already.
            if ids[: 2 * count] == added[:count] * 2:
                return ids[count:]
        return ids

    def text_ids(self, text: str) -> NDArray[np.int32]:
        options = {"add_special_tokens": False, "verbose": False}
        try:
            ids = self._tokenizer.encode(text, split_special_tokens=True, **options)
        except ValueError as error:
            # mistral-common refuses the option, as it never reads a special token from text.
            if "split_special_tokens" not in str(error):
                raise
            ids = self._tokenizer.encode(text, **options)
        return np.array(ids, np.int32)

    def decode(self, ids: list[int], *, specials: bool = False) -> str:
        options = {"skip_special_tokens": not specials, "clean_up_tokenization_spaces": False}
        text = str(self._tokenizer.decode(ids, **options))
        if "\ufffd" in text and (mended := self._with_valid_bytes(ids)) != ids:
            return str(self._tokenizer.decode(mended, **options))
        return text

    def is_never_text(self, token: int) -> bool:
        is_special = not self.decode([token]) and bool(self.decode([token], specials=True))
        return is_special or self._tokenizer.convert_ids_to_tokens([token]) == [None]

    def _with_valid_bytes(self, ids: list[int]) -> list[int]:
        """With byte fallback, one bad byte would turn its whole run of bytes into U+FFFD."""
        pieces = self._tokenizer.convert_ids_to_tokens(ids)
        mended: list[int] = []
        for is_byte, group in itertools.groupby(
            zip(ids, map(decoders.fallback_byte, pieces), strict=True), lambda pair: bool(pair[1])
        ):
            tokens, raw = zip(*group, strict=True)
            if is_byte:
                valid = b"".join(raw).decode(errors="replace").encode()
                tokens = self._tokenizer.convert_tokens_to_ids([f"<0x{x:02X}>" for x in valid])
            mended += tokens
        return mended

    def start_token(self, model: Any) -> int:
        """BOS. A model that has none saw documents begin after an EOS."""
        configured = getattr(getattr(model, "config", None), "bos_token_id", None)
        for token in (self._tokenizer.bos_token_id, configured, self._tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise ValueError("the tokenizer has no BOS or EOS, so the first token cannot be scored")

    def end_tokens(self, model: Any) -> tuple[int, ...]:
        """The model's EOS ids, or else the tokenizer's."""
        ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ids = self._tokenizer.eos_token_id if ids is None or is_no_eos(ids) else ids
        return () if ids is None else (ids,) if isinstance(ids, int) else tuple(map(int, ids))

    def token_texts(self) -> TokenTexts:
        later, first, names = decoders.token_texts(self._tokenizer)
        return TokenTexts(
            later, first, (), self._tokenizer.eos_token_id, self._tokenizer.pad_token_id, names
        )

    def fingerprint(self) -> object:
        return decoders.fingerprint(self._tokenizer)
