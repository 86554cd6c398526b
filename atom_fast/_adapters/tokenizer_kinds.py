"""Which kind of tokenizer a user gave. Unlike `tokenizers`, this loads no NumPy."""

from typing import Any


def is_id_stream(tokenizer: Any) -> bool:
    """Not by class, so that the reference tokenizer and Fractus's own count too."""
    return hasattr(tokenizer, "encode_open")


def check_tokenizer(tokenizer: Any) -> None:
    if not (is_id_stream(tokenizer) or hasattr(tokenizer, "eos_token_id")):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer must be Hugging Face's or an AtomTokenizer, not {kind}")
