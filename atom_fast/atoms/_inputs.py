"""Checks what callers pass in and puts it in the form that the extension takes. Needs no torch."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from atom_fast._base.arguments import MAX_COUNT, integer, known_length

# Anything with the buffer protocol counts too, though Python 3.10 has no type that says so.
ByteValues = bytes | bytearray | memoryview | Iterable[int]

# Leaves a stream room to go on without overflowing 64 bits.
MAX_COUNTER = 2**62
MAX_SPAN = 2**63 - 1
PACK_MODES = ("linguistic", "eager")


def byte_view(raw: Any, name: str) -> bytes | memoryview:
    """The byte values of `raw` in contiguous memory: its own, if it already holds them so."""
    if type(raw) is bytes:
        return raw
    if isinstance(raw, bytes):  # numpy.bytes_ is one, yet has no dimensions.
        return memoryview(raw).tobytes()
    if isinstance(raw, str):
        raise TypeError(f"{name} must be bytes, not str: encode the text first, or call encode()")
    if getattr(raw, "ndim", 1) != 1:
        raise ValueError(f"{name} must have one dimension, not {raw.ndim}")
    try:
        view = memoryview(raw)
    except (TypeError, ValueError):
        pass
    else:
        if view.ndim == 1 and view.format.lstrip("@=<>!") in ("B", "c"):
            return view if view.contiguous else view.tobytes()
    # Wider items count by value. bytes(raw) would copy their memory, and turn 5 into five zeros.
    try:
        values = iter(raw.tolist() if hasattr(raw, "tolist") else raw)
    except TypeError:
        kind = type(raw).__name__
        raise TypeError(f"{name} must be bytes-like or an iterable of ints, not {kind}") from None
    return _pack_values(list(values), name)


def _pack_values(values: list[Any], name: str) -> bytes:
    try:
        return bytes(values)
    except (TypeError, ValueError):
        for index, value in enumerate(values):
            _integer(value, f"{name}[{index}]", 0, 255)
        raise


def text_view(data: str | ByteValues, name: str) -> bytes | memoryview:
    """As `byte_view`, but a str counts as its UTF-8 bytes."""
    return data.encode() if isinstance(data, str) else byte_view(data, name)


def checked_text(data: str | ByteValues, name: str, piece: int) -> str | bytes | memoryview:
    """A str that is known to encode, checked a piece at a time, or else `byte_view`."""
    if not isinstance(data, str):
        return byte_view(data, name)
    for start in range(0, 0 if data.isascii() else len(data), piece):
        try:
            data[start : start + piece].encode()
        except UnicodeEncodeError as error:
            span = start + error.start, start + error.end
            raise UnicodeEncodeError(error.encoding, data, *span, error.reason) from None
    return data


def _integer(value: Any, name: str, low: int, high: int) -> int:
    """As in ATOM, a bool counts as 0 or 1."""
    return integer(name, int(value) if isinstance(value, bool) else value, low, high)


def counter(value: Any, name: str) -> int:
    """A position, length or count of the stream state."""
    return _integer(value, name, 0, MAX_COUNTER)


def thread_count(value: Any) -> int:
    return _integer(
        min(value, MAX_COUNTER) if isinstance(value, int) else value, "threads", 1, MAX_COUNT
    )


def max_span(value: Any) -> int:
    try:
        number = int(value)
    except TypeError:
        raise TypeError(f"max_span_bytes must be an int, not {type(value).__name__}") from None
    except (ValueError, OverflowError):
        raise ValueError(f"max_span_bytes must be an int, not {value!r}") from None
    if not 1 <= number <= MAX_SPAN:
        raise ValueError(f"max_span_bytes must be at least 1 and below 2**63, not {value!r}")
    return number


def phase_period(value: Any) -> float:
    try:
        number = float(value)
    except TypeError:
        raise TypeError(f"phase_period must be a number, not {type(value).__name__}") from None
    except (ValueError, OverflowError):
        raise ValueError(f"phase_period must be a float, not {value!r}") from None
    if not number > 0:
        raise ValueError(f"phase_period must be above 0, not {value!r}")
    return number


def pack_mode(value: Any) -> str:
    mode = str(value).strip().lower()
    if mode not in PACK_MODES:
        raise ValueError(f"pack_mode must be 'linguistic' or 'eager', not {value!r}")
    return mode


def context_group(value: Any) -> list[float]:
    """Sixteen float32 values, from a tensor on any device, an array or a list."""
    if getattr(value, "shape", ()) not in ((), (16,)):
        raise ValueError(f"context_group must have shape (16,), not {tuple(value.shape)}")
    if isinstance(value, list | tuple | range) and (found := known_length(value)) > 16:
        raise ValueError(f"context_group must have shape (16,), not ({found},)")
    try:
        numbers = np.array(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:
        raise ValueError("context_group must have shape (16,), but it is ragged") from None
    if numbers.dtype.kind not in "fiu":
        raise TypeError(f"context_group must hold real numbers, not {value!r:.60}")
    if numbers.shape != (16,):
        raise ValueError(f"context_group must have shape (16,), not {numbers.shape}")
    if not (np.abs(numbers) <= np.finfo(np.float32).max).all():
        raise ValueError("context_group must be finite in float32")
    values: list[float] = numbers.astype(np.float32).tolist()
    return values
