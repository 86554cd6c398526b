"""Strict JSON, and checks of its values. Each error says where in the document it is."""

import json
import numbers
import reprlib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from atom_fast._base.arguments import integer

MAX_LENGTH = 1 << 24
MAX_INDEX = (1 << 32) - 1
MAX_FLOAT32 = 3.4028235e38

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80
_SHORT.maxlevel = 2


def shown(value: Any) -> str:
    """A user's value, escaped and cut to fit a line."""
    return _SHORT.repr(value)


def hint(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name[:200].lower(), known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def load(what: str, document: str | bytes) -> Any:
    if not isinstance(document, str | bytes):
        raise TypeError(f"{what} must be JSON as str or bytes, not {type(document).__name__}")
    if len(document) > MAX_LENGTH:
        raise ValueError(f"{what} is longer than the limit of {MAX_LENGTH:,} characters")
    if isinstance(document, str):
        document = document.removeprefix("\ufeff")
    try:
        return json.loads(document, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the field {shown(key)} appears twice")
        found[key] = value
    return found


def members(where: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """An object's fields, less the null ones: Rust writes null for a value that is absent."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} must be an object, not {shown(value)}")
    for key in value:
        if key not in known:
            advice = hint(str(key), known) or f"; its fields are {', '.join(known)}"
            raise ValueError(f"{where} has the unknown field {shown(key)}{advice}")
    return {key: member for key, member in value.items() if member is not None}


def array(where: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | range):
        raise ValueError(f"{where} must be an array, not {shown(value)}")
    return list(value)


def index(where: str, value: Any, high: int = MAX_INDEX) -> int:
    return integer(where, value, 0, high, error=ValueError)


def number(where: str, value: Any) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not abs(value) <= MAX_FLOAT32:
        raise ValueError(f"{where} must be a finite float32 number, not {shown(value)}")
    return float(value)


def flag(where: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{where} must be true or false, not {shown(value)}")
    return value


def text(where: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where} must be a string, not {shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where} holds half of a surrogate pair: {shown(value)}") from None
    return value
