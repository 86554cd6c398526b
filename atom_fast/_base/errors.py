"""How a fast path and its twin both say that something failed."""

import enum
import itertools
from collections.abc import Mapping
from typing import Any

from atom_fast import _unpickle_v1
from atom_fast._base.pickles import PickledError

_ROWS_NAMED = 20


class Status(enum.IntEnum):
    """The codes in `Sampler.status`. Users store them, so the numbers stay."""

    OK = 0
    NO_ALLOWED_TOKEN = 1
    NOT_FINITE = 2
    HISTORY_FULL = 3
    BAD_TOKEN = 4
    REPEATED_SLOT = 5
    BAD_SLOT = 6

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _unpickle_v1, ("Status", self.value)


class GrammarError(PickledError):
    """A grammar or tokenizer that cannot be used, or a token that a grammar refuses.

    `line` and `column` count from 1, and are None if the cause is not in the grammar's text.
    If a row of `generate` failed, `completions` holds what every row made.
    """

    line: int | None = None
    column: int | None = None
    completions: list[Any] | None = None


def listed_by_row(causes: Mapping[int, str]) -> str:
    """The first rows' causes, and how many more there are."""
    parts = [f"row {row}: {cause}" for row, cause in itertools.islice(causes.items(), _ROWS_NAMED)]
    if len(causes) > _ROWS_NAMED:
        parts.append(f"and {len(causes) - _ROWS_NAMED} more rows")
    return "; ".join(parts)
