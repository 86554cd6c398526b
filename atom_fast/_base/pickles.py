"""Pickles that name a public class as `atom_fast` exports it, and not by the file that holds it."""

import sys
from typing import Any, SupportsIndex

from atom_fast import _unpickle_v1

# Classes that torch has yet to be told of, by the names that the first release pickled them under.
_UNTOLD: dict[str, type] = {}


class PickledByName:
    """The base of every public class that can be pickled. A user's subclass pickles as usual."""

    __slots__: tuple[str, ...] = ()

    def __init_subclass__(cls, *, once_in: str | None = None, **options: Any) -> None:
        """`once_in` is the sub-package that the first release's pickles name for the class."""
        super().__init_subclass__(**options)
        if once_in is not None:
            _UNTOLD[f"atom_fast.{once_in}.{cls.__name__}"] = cls
            _tell_torch()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _by_name(type(self), super().__reduce_ex__(2))


class PickledError(PickledByName, ValueError):
    # Once Dask is imported, tblib pickles every exception, and it asks only this method.
    def __reduce__(self) -> Any:
        return _by_name(type(self), super().__reduce__())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__reduce__()


def _by_name(cls: type, usual: Any) -> Any:
    if cls.__module__.partition(".")[0] != "atom_fast":
        return usual
    make, arguments, *state = usual
    # An exception is made by its class, and anything else by a function that takes the class.
    return _unpickle_v1, (cls.__name__, *(arguments if make is cls else arguments[1:])), *state


def _tell_torch() -> None:
    """`torch.load(weights_only=True)` knows an allowed class only by its file's name."""
    if (serialization := sys.modules.get("torch.serialization")) is not None:
        aliases = [(cls, name) for name, cls in _UNTOLD.items()]
        serialization.add_safe_globals([_unpickle_v1, *aliases])
        _UNTOLD.clear()
