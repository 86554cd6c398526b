"""A package's exports, read from its stub and loaded on first use."""

from collections.abc import Callable

import lazy_loader

import atom_fast
from atom_fast._base.pickles import tell_torch


def attach(
    package: str, file: str
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """`__getattr__`, `__dir__` and `__all__`. The last two show only what is public."""
    load, _, names = lazy_loader.attach_stub(package, file)
    public = [name for name in names if name in vars(atom_fast)["__all__"]]

    def exported(name: str) -> object:
        value = load(name)
        tell_torch()  # This export, or the caller, may have imported torch by now.
        return value

    return exported, public.copy, public
