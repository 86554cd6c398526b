"""Edits to a Hugging Face causal model, read from NeuronDump's JSON and applied with hooks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
