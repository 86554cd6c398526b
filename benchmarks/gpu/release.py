"""Makes a process use the release's `atom_fast`, if its stage asks for that."""

import importlib
import os
import sys

from benchmarks import baseline
from benchmarks.gpu.stages import RELEASE_VARIABLE

IS_RELEASE = RELEASE_VARIABLE in os.environ


def import_atom_fast() -> None:
    """Call before anything else imports it. The benchmarks themselves stay today's."""
    if IS_RELEASE:
        folder = str(baseline.tree())
        sys.path.insert(0, folder)
        package = importlib.import_module("atom_fast")
        sys.path.remove(folder)
        if not str(package.__file__).startswith(folder):
            raise ImportError(f"atom_fast was already imported, from {package.__file__}")
        del package.__path__[1:]  # Or today's modules would fill its gaps.
