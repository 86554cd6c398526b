"""The texts that a caller gives, checked."""

import itertools
import operator
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from atom_fast._adapters.tokenizers import Tokenizer

Texts = str | Iterable[str]

_SHOWN_BEFORE, _SHOWN_AFTER = 12, 24


def checked_texts(texts: Texts, name: str) -> Iterator[tuple[int, str]]:
    """Those that are not empty, each after its index. Raises at the end if there was none."""
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | dict):
        raise TypeError(f"{name} must be a str or several, not {type(texts).__name__}")
    has_text = False
    for index, text in enumerate([texts] if isinstance(texts, str) else texts):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name}[{index}] has a lone surrogate at {error.start}") from None
        if text:
            has_text = True
            yield index, text
    if not has_text:
        raise ValueError(f"there is no text in {name}")


def lossless_ids(tokenizer: Tokenizer, text: str, name: str) -> NDArray[np.int32]:
    """The text's ids, if they spell it. A model pays nothing for what they leave out."""
    ids = tokenizer.text_ids(text)
    given = unicodedata.normalize("NFKC", text)
    kept = unicodedata.normalize("NFKC", tokenizer.decode(ids.tolist(), specials=True))
    # SentencePiece puts a space before a text, or takes the text's own for that one.
    readings = (kept, f" {kept}", kept.removeprefix(" "))
    if given in readings:
        return ids
    shared = [sum(itertools.takewhile(bool, map(operator.eq, given, each))) for each in readings]
    place = max(shared)
    kept = readings[shared.index(place)]
    line = given.count("\n", 0, place) + 1
    shown = slice(max(0, place - _SHOWN_BEFORE), place + _SHOWN_AFTER)
    raise ValueError(
        f"{name}, line {line:,}: the tokenizer loses text, so the score would be too good: "
        f"{given[shown]!r} comes back as {kept[shown]!r}. Score only text that it keeps whole"
    )
