"""Edits to a Hugging Face causal model, read from NeuronDump's JSON and applied with hooks."""

from atom_fast._base import exports as _exports

__getattr__, __dir__, __all__ = _exports.attach(__name__, __file__)
