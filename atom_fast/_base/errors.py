"""How a fast path and its twin both say that something failed."""

import enum
from typing import Any

from atom_fast import _unpickle_v1
from atom_fast._base.pickles import PickledError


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
