"""The compiled atomizer."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.atoms._atomizer import Atomizer
    from atom_fast.atoms._batch import AtomBatch, Spans
    from atom_fast.atoms._packet import AtomPacket

__all__ = ["AtomBatch", "AtomPacket", "Atomizer", "Spans"]

__getattr__ = lazy_exports(
    __name__,
    {"AtomBatch": "_batch", "AtomPacket": "_packet", "Atomizer": "_atomizer", "Spans": "_batch"},
)
