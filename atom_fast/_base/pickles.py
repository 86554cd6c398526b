"""Pickles that name a public class as `atom_fast` exports it, and not by the file that holds it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex

from atom_fast import _migrations, _unpickle_v1


class PickledByName:
    """The base of every public class that can be pickled. A user's subclass pickles as usual."""

    __slots__: tuple[str, ...] = ()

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


def tell_torch() -> None:
    """If torch is imported, lets `torch.load(weights_only=True)` make the classes that are allowed.

    torch knows those by their files, which no pickle names. So it is told of the names that pickles
    do use. These make only blank instances, and torch fills one only if its class is allowed.
    """
    if allow := getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None):
        _tell_once(allow)


@functools.cache
def _tell_once(allow: Callable[[list[Any]], None]) -> None:
    allow([_unpickle_v1, *_migrations.former_classes(_unpickle_v1)])
