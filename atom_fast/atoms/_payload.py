"""Picks the bytes out of a run of ids, whatever holds it. Needs no torch."""

import array
import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

_INTEGER_TYPES = ("int", "uint", "torch.int", "torch.uint")


def payload_of(ids: Iterable[SupportsIndex]) -> bytes:
    values = _integers(ids)
    return values[(values >= 0) & (values <= 255)].astype(np.uint8).tobytes()


def _integers(ids: Any) -> NDArray[Any]:
    # Whoever holds a tensor has loaded torch.
    is_tensor = isinstance(ids, getattr(sys.modules.get("torch"), "Tensor", ()))
    if not is_tensor and not (isinstance(ids, np.ndarray) and ids.dtype != object):
        return _from_iterable(ids)
    if ids.ndim != 1:
        raise ValueError(f"ids must have one dimension, not shape {list(ids.shape)}")
    if not len(ids):  # An array made from an empty list has a float type.
        return np.empty(0, np.int64)
    if not str(getattr(ids.dtype, "name", ids.dtype)).startswith(_INTEGER_TYPES):
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    return np.asarray(ids.cpu() if is_tensor else ids)


def _from_iterable(ids: Any) -> NDArray[Any]:
    if isinstance(ids, str) or not np.iterable(ids):
        raise TypeError(f"ids must be a list, array or tensor of ints, not {type(ids).__name__}")
    values = list(ids)
    try:
        # Unlike NumPy, this refuses floats and strings.
        return np.asarray(array.array("q", values))
    except (TypeError, OverflowError):
        pass
    for index, value in enumerate(values):
        try:
            values[index] = operator.index(value)
        except TypeError:
            raise TypeError(f"ids[{index}] must be an int, not {type(value).__name__}") from None
    return np.array(values, object)
