"""Merging and counting phrases of ids, in time linear in the ids plus the phrases."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atom_fast import _native

Ids = Iterable[int | np.integer[Any]]


def merge_phrases(ids: Ids, phrases: Iterable[Ids], new_ids: Ids) -> NDArray[np.integer[Any]]:
    """`ids` with each occurrence of `phrases[i]` replaced by `new_ids[i]`.

    From left to right the longest phrase at a position wins, and the first listed among equals.
    A new id is not matched again. `ids` is a list, or a one-dimensional integer array, memory map
    or CPU tensor. The result has its type if that holds every new id, and otherwise int64.
    """
    return _native.merge_phrases(_viewed(ids), phrases, new_ids)


def count_phrases(ids: Ids, phrases: Iterable[Ids]) -> NDArray[np.int64]:
    """How often each phrase occurs in `ids`, overlapping and nested occurrences too.

    An integer array, memory map or CPU tensor is read where it lies, in one pass.
    """
    return _native.count_phrases(_viewed(ids), phrases)


def _viewed(ids: Ids) -> object:
    """An array over the same memory, where there is one. The extension reads other sequences."""
    if not hasattr(ids, "__array__") and not isinstance(ids, array | memoryview):
        return ids
    try:
        view = np.asarray(ids)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"ids must be integers on the CPU: {error}") from error
    # An empty array is of floats unless its maker said otherwise.
    is_untyped = view.dtype == object or (view.shape == (0,) and view.dtype.kind == "f")
    return view.tolist() if is_untyped else view
