"""A token's logits with the same bits in any pass."""

from atom_fast._base import exports as _exports

__getattr__, __dir__, __all__ = _exports.attach(__name__, __file__)
