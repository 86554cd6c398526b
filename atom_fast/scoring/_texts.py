"""Texts as the ids that are scored."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atom_fast.atoms import AtomTokenizer

Texts = str | Iterable[str]
Ids = NDArray[np.int32]


def check_tokenizer(tokenizer: Any) -> None:
    if not (isinstance(tokenizer, AtomTokenizer) or hasattr(tokenizer, "eos_token_id")):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer must be Hugging Face's or an AtomTokenizer, not {kind}")


def checked_texts(texts: Texts, name: str) -> Iterator[str]:
    """Those that are not empty. Raises at the end if there was none."""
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
            yield text
    if not has_text:
        raise ValueError(f"there is no text in {name}")


def ids_of(text: str, tokenizer: Any) -> Ids:
    """With no BOS or EOS. A special token's name in the text is text like any other."""
    if isinstance(tokenizer, AtomTokenizer):
        return tokenizer.encode_array(text, add_specials=False).astype(np.int32)
    ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return np.array(ids, np.int32)


def start_token(model: Any, tokenizer: Any) -> int:
    """BOS. A model that has none saw documents begin after an EOS."""
    if isinstance(tokenizer, AtomTokenizer):
        return tokenizer.bos_id
    config = getattr(model, "config", None)
    known = (tokenizer.bos_token_id, getattr(config, "bos_token_id", None), tokenizer.eos_token_id)
    for token in known:
        if token is not None:
            return int(token)
    raise ValueError("the tokenizer has no BOS or EOS, so the first token cannot be scored")
