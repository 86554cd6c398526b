"""Turns the texts that some sampling stages take into a tokenizer's ids."""

import reprlib
import weakref
from collections.abc import Iterable
from typing import Any

from atom_fast._adapters.tokenizer_kinds import is_id_stream

USUAL_BREAKERS = ("\n", ":", '"', "*")  # llama.cpp's
MOST_BREAKERS = 256

_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>", "<channel|>"),
)
_KEPT_TEXTS = 1024

# With the tokenizer's size, each token's text, and the ids that hold each text asked for.
_Known = tuple[int, list[str], dict[str, list[int]]]
_KNOWN: "weakref.WeakKeyDictionary[Any, _Known]" = weakref.WeakKeyDictionary()


def usual_breakers(tokenizer: Any) -> list[int]:
    return [token for text in USUAL_BREAKERS for token in _holders(tokenizer, text)]


def breakers(tokenizer: Any, texts: Iterable[Any]) -> list[int]:
    """Each text stands for every token whose text contains it."""
    found = []
    for text in texts:
        if not isinstance(text, str) or not text:
            raise ValueError(
                f"a breaker must be a text that is not empty, not {reprlib.repr(text)}"
            )
        if not (holders := _holders(tokenizer, text)) and text not in USUAL_BREAKERS:
            raise ValueError(
                f"no token contains the breaker {reprlib.repr(text)}: give a shorter text, as a "
                "breaker must lie within one token"
            )
        found += holders
    return found


def _holders(tokenizer: Any, text: str) -> list[int]:
    if is_id_stream(tokenizer):
        return [ord(text)] if len(text) == 1 and text.isascii() else []
    if (known := _KNOWN.get(tokenizer)) is None or known[0] != len(tokenizer):
        # Twice, since a decoder may strip the space from an output's first token.
        pairs = [[token, token] for token in range(len(tokenizer))]
        doubled = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        known = _KNOWN[tokenizer] = len(pairs), [each[len(each) // 2 :] for each in doubled], {}
    _, pieces, holders = known
    if (found := holders.get(text)) is None:
        if len(holders) >= _KEPT_TEXTS:
            holders.clear()
        found = holders[text] = [token for token, piece in enumerate(pieces) if text in piece]
    return found


def thinking_tags(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Only tags that are tokens of their own. Any other may merge with the text beside it."""
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    for start, end in _THINKING_TAGS:
        if start in added and end in added:
            return [added[start]], [added[end]]
    raise ValueError(
        "a thinking budget needs thinking_end, as the tokenizer has no tokens such as <think> and "
        "</think>"
    )


def ids_of(tokenizer: Any, text: str) -> list[int]:
    """A special token's name stands for that token."""
    if is_id_stream(tokenizer):
        return list(text.encode())
    return list(tokenizer.encode(text, add_special_tokens=False))


def spellings(tokenizer: Any, word: str) -> list[list[int]]:
    """At the start of a text, and after a space."""
    if not (bare := word.lstrip()):
        raise ValueError(f"a word in bad_words must not be blank, as {reprlib.repr(word)} is")
    first, second = ids_of(tokenizer, bare), ids_of(tokenizer, f" {bare}")
    return [first] if first == second else [first, second]
