"""The compiled atomizer and its id stream."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.atoms._atomizer import Atomizer
    from atom_fast.atoms._batch import AtomBatch, Spans
    from atom_fast.atoms._packet import AtomPacket
    from atom_fast.atoms._tokenizer import AtomFractusTokenizer, AtomTokenizer

__all__ = ["AtomBatch", "AtomFractusTokenizer", "AtomPacket", "AtomTokenizer", "Atomizer", "Spans"]

__getattr__ = lazy_exports(
    __name__,
    {
        "AtomBatch": "_batch",
        "AtomFractusTokenizer": "_tokenizer",
        "AtomPacket": "_packet",
        "AtomTokenizer": "_tokenizer",
        "Atomizer": "_atomizer",
        "Spans": "_batch",
    },
)
