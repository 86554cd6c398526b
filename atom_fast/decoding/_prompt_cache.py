"""Keys and values that outlast a call of `generate`."""

import dataclasses
import threading
import weakref
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from atom_fast._adapters.causal_driver import Columns
from atom_fast._adapters.fingerprints import fingerprint, has_foreign_hooks
from atom_fast._base.arguments import integer
from atom_fast.interventions import Intervention, is_edited
from atom_fast.invariance import is_invariant

_MOST_ROWS = 1024


@dataclasses.dataclass(eq=False)
class _Row:
    maker: "Visit"
    ids: NDArray[np.int64]
    columns: Columns
    nbytes: int


class PromptCache:
    """Keeps the keys and values of the rows that `generate` has finished, so that a later prompt
    is read only from where it first differs from one of them.

    Args:
        max_bytes: the most that they take up. The rows that were used longest ago go first.
    """

    def __init__(self, max_bytes: int = 1 << 30) -> None:
        self._max_bytes = integer("max_bytes", max_bytes, 1)
        self._rows: list[_Row] = []  # The last was used last.
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self._rows)

    def clear(self) -> None:
        with self._lock:
            self._rows = []

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle or copy a PromptCache: make a new one")

    def _recall(self, visit: "Visit", ids: list[int]) -> tuple[int, Columns]:
        wanted = np.array(ids)
        with self._lock:
            found = {row: _shared(row.ids, wanted) for row in self._rows if visit.trusts(row.maker)}
            best = max(found, key=found.__getitem__, default=None)
            if best is None or not found[best]:
                return 0, []
            self._rows = [*(row for row in self._rows if row is not best), best]
            return found[best], best.columns

    def _store(self, visit: "Visit", ids: list[int], columns: Columns) -> None:
        per_token = sum(each.nbytes for pair in columns for each in pair) // len(ids)
        if not (length := min(len(ids), self._max_bytes // per_token)):
            return
        kept = np.array(ids[:length])
        with self._lock:
            own = [row for row in self._rows if visit.trusts(row.maker)]
            shared = {row: _shared(row.ids, kept) for row in own}
            if length in shared.values():
                return
            rows = [row for row in self._rows if shared.get(row) != len(row.ids)]
            excess = sum(row.nbytes for row in rows) + length * per_token - self._max_bytes
            while excess > 0 or len(rows) >= _MOST_ROWS:
                excess -= rows.pop(0).nbytes
            self._rows = rows
            copies = [tuple(each[:, :length].clone() for each in pair) for pair in columns]
            rows.append(_Row(visit, kept, copies, length * per_token))


def _shared(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


class Visit:
    """One batch's use of a cache, by a model that stays as it is meanwhile."""

    def __init__(self, cache: PromptCache, model: Any, intervention: Intervention | None) -> None:
        self._cache, self._model = weakref.proxy(cache), weakref.ref(model)
        self._state = fingerprint(model), is_invariant(model), intervention or Intervention()

    def trusts(self, other: "Visit") -> bool:
        return other._model() is self._model() and other._state == self._state

    def recall(self, ids: list[int]) -> tuple[int, Columns]:
        found: tuple[int, Columns] = self._cache._recall(self, ids)
        return found

    def store(self, ids: list[int], columns: Columns) -> None:
        self._cache._store(self, ids, columns)


def visit_of(cache: PromptCache, model: Any, intervention: Intervention | None) -> Visit | None:
    """None if nothing tells what the model's passes compute."""
    is_opaque = is_edited(model) or has_foreign_hooks(model)
    return None if is_opaque else Visit(cache, model, intervention)
