"""Pickles that name a public class as `atom_fast` exports it, and not by the file that holds it."""

import sys
from typing import Any, SupportsIndex

from atom_fast import _unpickle_v1

# Where the first release's pickles look for each class that `torch.load` could be allowed to make.
_RELEASED_HOMES = {
    "atoms": ("AtomBatch", "AtomPacket", "AtomTokenizer", "Atomizer", "Spans"),
    "corpus": ("CorpusDataset", "CorpusError", "Manifest", "Shard"),
    "decoding": ("Completion", "Delta", "Intervention", "SamplerLogitsProcessor"),
    "grammar": ("GrammarError",),
    "sampling": ("Sampler", "SamplingError", "SamplingParams"),
    "scoring": ("Score",),
}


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


class _TorchLoadNames:
    """Lets `torch.load(weights_only=True)` make the classes that its caller has allowed.

    torch knows those by their files, which no pickle names. So it is told of the names that pickles
    do use. These make only blank instances, and torch fills one only if its class is allowed.
    """

    is_told = False

    def tell(self) -> bool:
        allow = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
        if allow is not None:
            self.is_told = True
            homes = [(home, name) for home, names in _RELEASED_HOMES.items() for name in names]
            allow(
                [
                    _unpickle_v1,
                    *((_maker(name), f"atom_fast.{home}.{name}") for home, name in homes),
                ]
            )
        return self.is_told

    def find_spec(self, *_: object) -> None:
        """As a finder that finds nothing, it is woken while torch is imported."""
        if not self.is_told:
            self.tell()


def _maker(name: str) -> type:
    return type(name, (), {"__new__": lambda _, *arguments: _unpickle_v1(name, *arguments)})


if not (_names := _TorchLoadNames()).tell():
    sys.meta_path.insert(0, _names)
