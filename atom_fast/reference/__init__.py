"""The oracles: plain Python and NumPy that define the right answer, written to be read."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.reference.atomizer import Atomizer

__all__ = ["Atomizer"]

__getattr__ = lazy_exports(__name__, {"Atomizer": "atomizer"})
