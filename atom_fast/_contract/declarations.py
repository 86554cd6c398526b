"""How a sampling parameter is declared: its default, its check, and where backends find it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, TypeVar

_Given = TypeVar("_Given")
_Kept = TypeVar("_Kept")

Check = Callable[[str, Any], Any]  # From the name and a given value to the value that is kept.


class Field(NamedTuple):
    """A number in the row's header.

    By default it has the parameter's name and value, a float rounded to float32. Otherwise `pack`
    works it out from all the parameters and the vocabulary's size.
    """

    type: Literal["i8", "f8"]
    pack: Callable[[Any, int], float] | None = None
    name: str | None = None


class Entries(NamedTuple):
    """A run of int32 pairs in the row's entries. The header's field `end` says where it ends."""

    order: int  # A run starts where the one before it ends.
    end: str
    pack: Callable[[Any], Iterable[tuple[int, int]]]


class Forbids(NamedTuple):
    """Ids that are cleared in the row's fixed mask."""

    pack: Callable[[Any], Sequence[int]]


class ForbidsRanges(NamedTuple):
    """Inclusive ranges of ids that are cleared in the row's fixed mask."""

    pack: Callable[[Any], Iterable[tuple[int, int]]]


class Permits(NamedTuple):
    """The only ids that stay set in the row's fixed mask, or None for all."""

    pack: Callable[[Any], Sequence[int] | None]


Place = Field | Entries | Forbids | ForbidsRanges | Permits


class Option(NamedTuple):
    """An option of `atom-fast generate`, by default with the parameter's name and type."""

    help: str | None = None
    type: "type | None" = None
    flag: str | None = None


class Declaration(NamedTuple):
    default: Any
    check: Check
    places: tuple[Place, ...]
    ids: Callable[[Any], Iterable[int]] | None
    option: Option | None
    keeps_bound: bool


def parameter(
    default: Any,
    check: Check,
    *places: Place,
    ids: Callable[[Any], Iterable[int]] | None = None,
    option: Option | None = None,
    keeps_bound: bool = False,
) -> Any:
    """A dataclass field. `ids` lists the token ids in a value, to be held to the vocabulary.

    An output head gives a step upper bounds in place of the logits that top-k or min-p must cut.
    `keeps_bound` says that the stage does no harm there: before those filters it never scores a
    higher logit lower, and reads no other token's logit. A row that uses a stage without it gets
    every logit computed.
    """
    declaration = Declaration(default, check, places, ids, option, keeps_bound)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


def declarations_of(cls: Any) -> dict[str, Declaration]:
    return {field.name: field.metadata["declaration"] for field in dataclasses.fields(cls)}


if TYPE_CHECKING:

    class Converted(Generic[_Given, _Kept]):
        """Tells type checkers that a field is given as one type and kept as another."""

        def __get__(self, instance: object, owner: type | None = None) -> _Kept: ...
        def __set__(self, instance: object, value: _Given) -> None: ...

else:

    class Converted:
        def __class_getitem__(cls, types: tuple[type, type]) -> Any:
            return Annotated[types[1], "given as", types[0]]
