"""Reads the bytes of each token off a Hugging Face tokenizer's decoder."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from atom_fast._base.errors import GrammarError

_Texts = list[bytes | None]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CHECKED_TOKENS = 200

# Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1: dict[int, int] = {
    **{byte: byte for byte in range(256)},
    **dict.fromkeys(_INVISIBLE, 0xFFFD),
    **{0x100 + index: byte for index, byte in enumerate(_INVISIBLE)},
}


def token_texts(tokenizer: Any) -> tuple[_Texts, _Texts, dict[int, str]]:
    """What each id decodes to later in an output and as its first token, and some ids' names.

    Special and added tokens have names.
    """
    backend = _backend_of(tokenizer)
    if backend.decoder is None:
        _refuse(tokenizer, "it has no decoder, so it puts a space between any two tokens")
    steps = list(_flattened(json.loads(backend.decoder.__getstate__())))
    added = backend.get_added_tokens_decoder()
    pieces = _pieces(backend, added)
    # Whisper's timestamps are not marked as special, but its decode leaves them out.
    textless = [
        token for token, each in added.items() if each.special or not _text(tokenizer, [token] * 2)
    ]
    names = {token: each.content for token, each in added.items()}
    for token in (*textless, *tokenizer.all_special_ids, *_unknown_ids(backend)):
        if token is not None and token < len(pieces) and (piece := pieces[token]) is not None:
            names.setdefault(token, piece)
            pieces[token] = None
    later, first = _decoded(tokenizer, pieces, steps)
    spread = range(0, len(pieces), len(pieces) // _CHECKED_TOKENS + 1)
    _check(tokenizer, later, first, [*spread, *added])
    return later, first, names


def fingerprint(tokenizer: Any) -> object:
    """Changes when tokens are added or given a role, or the decoder is replaced."""
    backend = _backend_of(tokenizer)
    added = backend.get_added_tokens_decoder()
    return (
        backend.get_vocab_size(),
        {token: (each.content, each.special) for token, each in added.items()},
        (tokenizer.all_special_ids, tokenizer.eos_token_id, tokenizer.pad_token_id),
        backend.decoder and backend.decoder.__getstate__(),
    )


def _backend_of(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        _refuse(tokenizer, "it is not a transformers tokenizer with a backend_tokenizer")
    try:
        if backend.decoder is not None:
            backend.decoder.__getstate__()
    except Exception:  # tokenizers raises nothing narrower.
        _refuse(tokenizer, "its decoder is written in Python")
    return backend


def _refuse(tokenizer: Any, cause: str) -> NoReturn:
    raise GrammarError(
        f"cannot map the tokens of {type(tokenizer).__name__} to bytes: {cause}. "
        "If each has fixed bytes, list them in Vocabulary(tokens, eos_ids)"
    )


def _flattened(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        for each in decoder["decoders"]:
            yield from _flattened(each)
    else:
        yield decoder


def _pieces(backend: Any, added: dict[int, Any]) -> list[str | None]:
    count = max(backend.get_vocab_size(), max(added, default=0) + 1)
    pieces: list[str | None] = list(map(backend.id_to_token, range(count)))
    if None in pieces:  # The ids have gaps, so some lie past their count. This call is slow.
        pieces += map(backend.id_to_token, range(count, max(backend.get_vocab().values()) + 1))
    return pieces


def _unknown_ids(backend: Any) -> Iterator[int | None]:
    """The model's own unknown token, of which transformers may not have been told."""
    if piece := getattr(backend.model, "unk_token", None):
        yield backend.token_to_id(piece)
    # Unigram shows it only in use, and raises if there is none.
    with contextlib.suppress(Exception):
        (token,) = backend.model.tokenize("\U0010fffe")
        if backend.id_to_token(token.id) != "\U0010fffe":
            yield token.id


def _decoded(
    tokenizer: Any, pieces: list[str | None], steps: list[dict[str, Any]]
) -> tuple[_Texts, _Texts]:
    """Takes edits of single tokens, then a step to bytes, then edits of the joined text.

    In another order a step could see across tokens, and a token would have no fixed meaning.
    """

    def take(*kinds: str) -> dict[str, Any] | None:
        return steps.pop(0) if steps and steps[0]["type"] in kinds else None

    later = first = pieces
    while step := take("Replace", "Metaspace"):
        if step["type"] == "Metaspace":
            old, new = step["replacement"], " "
            # It drops every mark in the first token, not only a leading one.
            new_in_first = new if step["prepend_scheme"] == "never" else ""
        elif old := step["pattern"].get("String"):
            new = new_in_first = step["content"]
        else:
            _refuse(tokenizer, "its decoder replaces by a regular expression")
        is_alike = first is later and new == new_in_first
        later = _replaced(later, old, new)
        first = later if is_alike else _replaced(first, old, new_in_first)

    kind = (take("ByteLevel", "ByteFallback") or {}).get("type", "")
    encode = {"ByteLevel": _byte_level, "ByteFallback": _byte_fallback}.get(kind, str.encode)
    texts = [None if piece is None else encode(piece) for piece in later]
    first_texts = [
        text if piece is None or piece is usual else encode(piece)
        for piece, usual, text in zip(first, later, texts, strict=True)
    ]

    is_joined = take("Fuse") is not None or kind == "ByteLevel"
    if is_joined and (step := take("Strip")):
        # After a first token of no text, the strip would reach the second.
        if step["stop"] or step["start"] > 1 or not step["content"].isascii() or b"" in first_texts:
            _refuse(tokenizer, "its decoder strips more than the first token's first byte")
        prefix = step["content"].encode() * step["start"]
        first_texts = [text and text.removeprefix(prefix) for text in first_texts]
    if steps:
        _refuse(tokenizer, f"its {steps[0]['type']} decoder makes them depend on their neighbours")
    return texts, first_texts


def _replaced(pieces: list[str | None], old: str, new: str) -> list[str | None]:
    return [piece and piece.replace(old, new) for piece in pieces]


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # An added token, which is stored as plain text.
        return piece.encode()


def fallback_byte(piece: str | None) -> bytes:
    """The byte that a piece such as <0x0A> stands for. Empty for any other piece."""
    is_byte = piece is not None and len(piece) == 6 and _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(piece[3:5]) if piece and is_byte else b""


def _byte_fallback(piece: str) -> bytes:
    return fallback_byte(piece) or piece.encode()


def _check(tokenizer: Any, later: _Texts, first: _Texts, tokens: list[int]) -> None:
    """A subclass may decode in a way of its own, which the decoder's settings do not show."""
    whole = [token for token in tokens if _is_whole(later[token])]
    for ids in (*([token] for token in whole), *([token, token] for token in whole), whole):
        texts = ((later if place else first)[token] or b"" for place, token in enumerate(ids))
        expected = b"".join(texts).decode(errors="replace")
        found = _text(tokenizer, ids)
        if found != expected:
            _refuse(tokenizer, f"ids {ids!s:.60} decode to {found!r:.60}, not {expected!r:.60}")


def _text(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _is_whole(text: bytes | None) -> bool:
    return text is not None and text.decode(errors="ignore").encode() == text
