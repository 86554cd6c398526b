"""What the readers of other engines' settings share."""

import numbers
import reprlib
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple


class Given(NamedTuple):
    """A parameter's unchecked value, and the field that it came from, for errors to name."""

    field: str
    value: Any


def refuse_unsupported(
    source: str, fields: Mapping[str, Any], neutral: Mapping[str, tuple[Any, ...]]
) -> None:
    """Names every field of `neutral` that is set to a value other than those listed for it."""
    refused = [
        f"{name}={reprlib.repr(fields[name])}"
        for name, values in neutral.items()
        if name in fields and not _is_neutral(fields[name], values)
    ]
    if refused:
        raise ValueError(f"{source} sets {', '.join(refused)}, which the sampler cannot honour")


def _is_neutral(value: Any, neutral: tuple[Any, ...]) -> bool:
    if isinstance(value, str | numbers.Real) and value in neutral:
        return True
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == 0
