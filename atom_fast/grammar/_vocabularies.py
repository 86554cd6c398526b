"""What each token id means, as bytes."""

import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

from atom_fast import _native
from atom_fast._adapters.tokenizers import ID_STREAM, adapted
from atom_fast._base.errors import GrammarError as GrammarError
from atom_fast._base.pickles import PickledByName

MAX_TOKENS = 1 << 20
MAX_TOKEN_BYTES = 65_535
MAX_TOTAL_BYTES = 256 << 20

_Texts = tuple[bytes | None, ...]
_Ids = SupportsIndex | Iterable[SupportsIndex]


class Vocabulary(PickledByName):
    """`tokens[id]` is that id's bytes, or None if it is never text. An EOS id is never text."""

    __slots__ = (
        "__weakref__",
        "_eos_ids",
        "_first_tokens",
        "_markers",
        "_names",
        "_pad_id",
        "_tables",
        "_tokens",
    )

    def __init__(self, tokens: Iterable[bytes | None], eos_ids: _Ids) -> None:
        self._build(tokens, eos_ids)

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Any, size: int | None = None, *, eos_ids: _Ids | None = None
    ) -> "Vocabulary":
        """For a Hugging Face tokenizer or an `AtomTokenizer`. Others raise `GrammarError`.

        `size` is the width of the model's logits. `eos_ids` replaces the tokenizer's own EOS.
        """
        if size is not None and not 0 < operator.index(size) <= MAX_TOKENS:
            raise GrammarError(f"size must be from 1 to {MAX_TOKENS:,}, not {size}")
        tokens, first, markers, own_eos, pad_id, names = adapted(tokenizer).token_texts()
        if eos_ids is None and own_eos is None:
            raise GrammarError(
                "the tokenizer has no EOS: give eos_ids to Vocabulary.from_tokenizer"
            )
        size = len(tokens) if size is None else size
        unused = [None] * (size - len(tokens))
        return cls._of(
            tokens[:size] + unused,
            own_eos if eos_ids is None else eos_ids,
            first and first[:size] + unused,
            markers,
            pad_id,
            names,
        )

    @classmethod
    def atom_stream(cls) -> "Vocabulary":
        """`AtomTokenizer`'s 266 ids. A marker adds no text, and may only follow a character."""
        tokens, first, markers, eos_id, pad_id, names = ID_STREAM
        return cls._of(tokens, eos_id, first, markers, pad_id, names)

    @property
    def tokens(self) -> _Texts:
        return self._tokens

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self._eos_ids

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens, eos_ids={self._eos_ids}>"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "tokens": self._tokens,
            "eos_ids": self._eos_ids,
            "first_tokens": None if self._first_tokens is self._tokens else self._first_tokens,
            "markers": self._markers,
            "pad_id": self._pad_id,
            "names": self._names,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(**state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Vocabulary":
        return self

    @classmethod
    def _of(cls, *parts: Any) -> "Vocabulary":
        vocabulary = object.__new__(cls)
        vocabulary._build(*parts)
        return vocabulary

    def _build(
        self,
        tokens: Iterable[bytes | None],
        eos_ids: _Ids,
        first_tokens: Iterable[bytes | None] | None = None,
        markers: tuple[int, ...] = (),
        pad_id: int | None = None,
        names: Mapping[int, str] | None = None,
    ) -> None:
        eos = self._eos_ids = _distinct_ids(eos_ids)
        later = self._tokens = _checked(tokens, eos)
        first = later if first_tokens is None else _checked(first_tokens, eos)
        # What each id means at the start of an output, where a decoder may drop a space.
        self._first_tokens = later if first == later else first
        self._markers = tuple(each for each in markers if each < len(later) and each not in eos)
        self._pad_id = pad_id
        # Of special and added tokens.
        self._names = {token: name for token, name in (names or {}).items() if token < len(later)}
        named = list(self._names)
        table = _native.TokenTable(later, eos, named)
        self._tables = (table if first == later else _native.TokenTable(first, eos, named), table)

    def _negatable_ids(self) -> Iterator[int]:
        """Those that a grammar's `!` chooses from."""
        for token, text in enumerate(self._tokens):
            if text is not None or (token in self._names and token not in self._eos_ids):
                yield token


_Ends = tuple[int, ...] | None
_KNOWN: dict[int, tuple[object, dict[_Ends, Vocabulary]]] = {}
_KEPT_ENDS = 8


def vocabulary_of(tokenizer: Any, eos_ids: _Ends = None) -> Vocabulary:
    """`Vocabulary.from_tokenizer`, kept while the tokenizer lives and stays as it is."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    key, state = id(tokenizer), adapted(tokenizer).fingerprint()
    if (known := _KNOWN.get(key)) is None:
        weakref.finalize(tokenizer, _KNOWN.pop, key, None)
    if known is None or known[0] != state or len(known[1]) > _KEPT_ENDS:
        known = _KNOWN[key] = state, {}
    if eos_ids not in known[1]:
        known[1][eos_ids] = Vocabulary.from_tokenizer(tokenizer, eos_ids=eos_ids)
    return known[1][eos_ids]


def _distinct_ids(ids: Any) -> tuple[int, ...]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    try:
        found = tuple(
            dict.fromkeys(map(operator.index, ids if isinstance(ids, Iterable) else [ids]))
        )
    except TypeError:
        raise TypeError(f"eos_ids must be an int or several, not {ids!r:.80}") from None
    if not found:
        raise GrammarError("eos_ids is empty: an output needs a token to end with")
    return found


def _checked(tokens: Iterable[bytes | None], eos_ids: tuple[int, ...]) -> _Texts:
    texts = list(tokens)
    if len(texts) > MAX_TOKENS:
        raise GrammarError(f"a vocabulary has at most {MAX_TOKENS:,} tokens, not {len(texts):,}")
    for token in eos_ids:
        if not 0 <= token < len(texts):
            raise GrammarError(f"EOS id {token} is outside the vocabulary of {len(texts):,}")
        texts[token] = None
    if not set(map(type, texts)) <= {bytes, type(None)}:
        for token, text in enumerate(texts):
            if not isinstance(text, bytes | bytearray | None):
                raise TypeError(f"token {token} must be bytes or None, not {type(text).__name__}")
            texts[token] = None if text is None else bytes(text)
    lengths = [len(text) if text else 0 for text in texts]
    if (longest := max(lengths)) > MAX_TOKEN_BYTES:
        token = lengths.index(longest)
        raise GrammarError(f"token {token} has {longest:,} bytes: the limit is {MAX_TOKEN_BYTES:,}")
    if sum(lengths) > MAX_TOTAL_BYTES:
        raise GrammarError(f"the tokens have {sum(lengths):,} bytes in all: the limit is 256 MiB")
    return tuple(texts)
