"""Checks of plain arguments. Each error names the argument."""

import array
import contextlib
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

MAX_VOCAB = 1 << 20
MAX_HISTORY = 1 << 28
MAX_ENTRIES = 1 << 24
MAX_ROWS = 1 << 20
MAX_SEED = (1 << 64) - 1
MAX_COUNT = (1 << 63) - 1

# Larger doubles round to a float32 infinity.
_FLOAT32_BOUND = 2.0**128 - 2.0**103


def integer(name: str, value: Any, low: int, high: int = MAX_COUNT) -> int:
    # A mask given in place of ids would pass for zeros and ones.
    if isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
        raise TypeError(f"{name} must be an integer, not bool")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        allowed = f"at least {low}" if number < low and high == MAX_COUNT else f"{low} to {high:,}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def real(name: str, value: Any, *, minus_infinity: bool = False) -> float:
    """A number that stays finite as a float32, or rounds to -inf where that is allowed."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if minus_infinity and value <= -_FLOAT32_BOUND:
        return -math.inf
    if value <= -_FLOAT32_BOUND or not value < _FLOAT32_BOUND:
        raise ValueError(f"{name} must be a finite float32 number, not {value}")
    return float(value)


def optional_flag(name: str, value: Any, default: bool) -> bool:
    if value is None:
        return default
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True, False or None, not {type(value).__name__}")
    return bool(value)


def items(name: str, values: Any, *, ordered: bool = True) -> list[Any]:
    """Text is refused as bytes too: a byte's value is seldom its token's id."""
    if isinstance(values, torch.Tensor | np.ndarray):
        values = values.tolist()
    refused = isinstance(values, str | bytes | bytearray | Mapping)
    if (
        refused
        or not isinstance(values, Iterable)
        or (ordered and isinstance(values, set | frozenset))
    ):
        raise TypeError(f"{name} must be a sequence, not {type(values).__name__}")
    return list(values)


def pairs(name: str, values: Any) -> list[list[Any]]:
    listed = values.items() if isinstance(values, Mapping) else items(name, values, ordered=False)
    found = [items(f"each item of {name}", pair) for pair in listed]
    if any(len(pair) != 2 for pair in found):
        raise ValueError(f"{name} must hold pairs")
    return found


def one_a_row(name: str, values: Any, rows: int) -> list[Any]:
    found = items(name, values)
    if len(found) != rows:
        raise ValueError(f"{name} must have one item a row: {rows}, not {len(found)}")
    return found


def counts(name: str, values: Any, rows: int) -> list[int]:
    """One count for all rows, or one a row."""
    if not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0:
        return [integer(name, values, 0)] * rows
    return [integer(name, value, 0) for value in one_a_row(name, values, rows)]


def token_ids(name: str, values: Any, vocab_size: int) -> NDArray[np.int32]:
    listed = items(name, values)
    if set(map(type, listed)) <= {int}:
        # Histories are long, so plain integers are checked in bulk.
        with contextlib.suppress(OverflowError):
            tokens = np.frombuffer(array.array("I", listed), np.uint32)
            if not listed or tokens.max() < vocab_size:
                return tokens.view(np.int32)
    listed = [integer(f"a token id in {name}", token, 0, vocab_size - 1) for token in listed]
    return np.array(listed, dtype=np.int32)
