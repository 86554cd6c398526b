"""The oracles: plain Python and NumPy that define the right answer, written to be read."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.reference.atomizer import Atomizer
    from atom_fast.reference.grammar import Grammar
    from atom_fast.reference.nats import token_nats
    from atom_fast.reference.phrases import count_phrases, merge_phrases
    from atom_fast.reference.tokenizer import AtomTokenizer

__all__ = ["AtomTokenizer", "Atomizer", "Grammar", "count_phrases", "merge_phrases", "token_nats"]

__getattr__ = lazy_exports(
    __name__,
    {
        "AtomTokenizer": "tokenizer",
        "Atomizer": "atomizer",
        "Grammar": "grammar",
        "count_phrases": "phrases",
        "merge_phrases": "phrases",
        "token_nats": "nats",
    },
)
