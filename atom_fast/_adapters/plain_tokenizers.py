"""What surgery asks of a tokenizer, under the names that the common libraries give it."""

from collections.abc import Sized
from typing import Any

from atom_fast._adapters.tokenizer_kinds import is_id_stream
from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import integer, items


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a str, not {type(prompt).__name__}")
    for name in ("encode", "decode"):
        if not hasattr(tokenizer, name):
            raise TypeError(f"tokenizer must have {name}, which {type(tokenizer).__name__} lacks")
    is_known = is_id_stream(tokenizer) or hasattr(tokenizer, "chat_template")
    ids: Any = adapted(tokenizer).prompt_ids(prompt) if is_known else tokenizer.encode(prompt)
    if getattr(ids, "ndim", None) == 2 and len(ids) == 1:
        ids = ids[0]
    listed = items("the result of tokenizer.encode", ids)
    return [integer("an id from tokenizer.encode", token, 0) for token in listed]


def eos_of(tokenizer: Any) -> int | None:
    return _first_number(tokenizer, "eos_token_id", "eos_id", "eot_token")


def size_of(tokenizer: Any) -> int | None:
    # A Hugging Face tokenizer's vocab_size leaves out its added tokens.
    if isinstance(tokenizer, Sized):
        return len(tokenizer)
    return _first_number(tokenizer, "vocab_size", "n_vocab")


def _first_number(tokenizer: Any, *names: str) -> int | None:
    for name in names:
        value = getattr(tokenizer, name, None)
        if callable(value):  # SentencePiece has methods, and -1 for a token that it lacks.
            value = value()
        if value is not None and value != -1:
            return integer(f"tokenizer.{name}", value, 0)
    return None
