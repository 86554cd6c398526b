"""A package's exports, read from its stub and loaded on first use."""

from collections.abc import Callable

import lazy_loader

import atom_fast


def attach(
    package: str, file: str
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """`__getattr__`, `__dir__` and `__all__`. The last two show only what is public."""
    load, _, names = lazy_loader.attach_stub(package, file)
    public = [name for name in names if name in vars(atom_fast)["__all__"]]
    return load, public.copy, public
