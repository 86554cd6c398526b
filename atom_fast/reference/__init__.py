"""The oracles: plain Python and NumPy that define the right answer, written to be read."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
