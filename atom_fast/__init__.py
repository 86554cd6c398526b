"""A C++ byte-span atomizer and a fused, exact, seeded sampler."""

import pkgutil
import sys

import lazy_loader

from atom_fast import _migrations

# Lets a source checkout find the extension of an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = "0.2.0"

# Each package lists its exports in its __init__.pyi. They load on first use, so that code which
# needs no tensors does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_migrations.add_former_modules()


def _unpickle_v1(name: str, *arguments: object) -> object:
    """A blank instance of a public class. Users' pickles name this function, so it stays here."""
    if name not in __all__:
        raise ImportError(
            f"atom_fast {__version__} has no {name}: a later release made this pickle"
        )
    public = getattr(sys.modules[__name__], name)
    return public.__new__(public, *arguments)
