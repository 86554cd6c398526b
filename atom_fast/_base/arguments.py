"""Checks of plain arguments. Each error names the argument."""

import itertools
import math
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

MAX_COUNT = (1 << 63) - 1
MAX_SEED = (1 << 64) - 1

# Larger doubles round to a float32 infinity.
_FLOAT32_BOUND = 2.0**128 - 2.0**103
# An array of up to this many values is listed in no time, so its items can speak for themselves.
_FEW_VALUES = 1 << 16
# Text is refused as bytes too: a byte's value is seldom its token's id.
_NOT_SEQUENCES = (str, bytes, bytearray, Mapping)


def integer(
    name: str, value: Any, low: int, high: int = MAX_COUNT, *, error: type[Exception] | None = None
) -> int:
    """Raises TypeError or ValueError, or `error` in place of both."""
    number = value if type(value) is int else _as_int(value)
    if number is None:
        found = reprlib.repr(value) if error else _kind(value)
        raise (error or TypeError)(f"{name} must be an integer, not {found}")
    if not low <= number <= high:
        allowed = f"at least {low}" if number < low and high == MAX_COUNT else f"{low} to {high:,}"
        raise (error or ValueError)(f"{name} must be {allowed}, not {reprlib.repr(number)}")
    return number


def real(name: str, value: Any, *, minus_infinity: bool = False) -> float:
    """A number that stays finite as a float32, or rounds to -inf where that is allowed."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if minus_infinity and value <= -_FLOAT32_BOUND:
        return -math.inf
    if value <= -_FLOAT32_BOUND or not value < _FLOAT32_BOUND:
        raise ValueError(f"{name} must be a finite float32 number, not {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if (number := real(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return number


def optional_flag(name: str, value: Any, default: bool) -> bool:
    if value is None:
        return default
    if _kind(value) != "bool" or getattr(value, "shape", ()) != ():
        raise TypeError(f"{name} must be True, False or None, not {type(value).__name__}")
    return bool(value)


def known_length(values: Any) -> int:
    """How many items a sequence or set has. 0 for the rest, which is read or refused later."""
    if isinstance(values, range):  # `len` overflows on a long one.
        return max(0, -((values.start - values.stop) // values.step))
    is_sized = isinstance(values, Sized) and getattr(values, "ndim", 1) > 0
    return len(values) if is_sized and not isinstance(values, _NOT_SEQUENCES) else 0


def iterable(name: str, values: Any, *, ordered: bool = True) -> Iterable[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if (
        isinstance(values, _NOT_SEQUENCES)
        or not isinstance(values, Iterable)
        or (ordered and isinstance(values, set | frozenset))
    ):
        raise TypeError(f"{name} must be a sequence, not {type(values).__name__}")
    return values


def check_size(name: str, values: Any, most: int, most_values: int | None = None) -> None:
    """Refuses, unread, more than `most` items, or an array of more than `most_values` in all."""
    if (found := known_length(values)) > most:
        raise ValueError(f"the length of {name} must be at most {most:,}, not {found:,}")
    if getattr(values, "ndim", 1) > 1:
        # An array with no columns still has a list for each row.
        size = math.prod(extent or 1 for extent in values.shape)
        if size > max(most_values or most, _FEW_VALUES):
            raise ValueError(f"{name} holds too many values: its shape is {list(values.shape)}")


def items(
    name: str,
    values: Any,
    most: int | None = None,
    *,
    most_values: int | None = None,
    ordered: bool = True,
) -> list[Any]:
    """With `most`, an iterator is read no further than one item past that many."""
    if type(values) in (list, tuple) and (most is None or len(values) <= most):
        return list(values)
    if most is None:
        return list(iterable(name, values, ordered=ordered))
    check_size(name, values, most, most_values)
    found = list(itertools.islice(iterable(name, values, ordered=ordered), most + 1))
    if len(found) > most:
        raise ValueError(f"the length of {name} must be at most {most:,}, but it is longer")
    return found


def pairs(name: str, values: Any, most: int | None = None) -> list[Sequence[Any]]:
    given = values.items() if isinstance(values, Mapping) else values
    listed = items(name, given, most, most_values=most and 2 * most, ordered=False)
    if set(map(type, listed)) <= {list, tuple} and set(map(len, listed)) <= {2}:
        return listed
    found: list[Sequence[Any]] = [items(f"each item of {name}", pair, 2) for pair in listed]
    if any(len(pair) != 2 for pair in found):
        raise ValueError(f"{name} must hold pairs")
    return found


def one_per_row(name: str, values: Any, rows: int) -> list[Any]:
    if (count := known_length(values)) <= rows:
        found = items(name, values, rows)
        if (count := len(found)) == rows:
            return found
    raise ValueError(f"{name} must have one item per row: {rows}, not {count}")


def counts(name: str, values: Any, rows: int) -> list[int]:
    """One count for all rows, or one per row."""
    if not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0:
        return [integer(name, values, 0)] * rows
    return [integer(name, value, 0) for value in one_per_row(name, values, rows)]


def _as_int(value: Any) -> int | None:
    try:
        # A mask given in place of ids would pass for zeros and ones.
        return None if _kind(value) == "bool" else operator.index(value)
    except TypeError:
        return None


def _kind(value: Any) -> str:
    """The name of the value's type, which is "bool" for NumPy's and torch's too."""
    is_bool = str(getattr(value, "dtype", "")) in ("bool", "torch.bool")
    return "bool" if is_bool else type(value).__name__
