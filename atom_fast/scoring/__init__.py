"""Nats per character, and the phrases and new tokens whose effect it measures."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.scoring._nats import token_nats
    from atom_fast.scoring._new_tokens import new_tokens, sign_code
    from atom_fast.scoring._phrases import count_phrases, merge_phrases
    from atom_fast.scoring._score import Score, score

__all__ = [
    "Score",
    "count_phrases",
    "merge_phrases",
    "new_tokens",
    "score",
    "sign_code",
    "token_nats",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Score": "_score",
        "count_phrases": "_phrases",
        "merge_phrases": "_phrases",
        "new_tokens": "_new_tokens",
        "score": "_score",
        "sign_code": "_new_tokens",
        "token_nats": "_nats",
    },
)
