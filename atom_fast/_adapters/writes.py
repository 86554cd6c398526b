"""Tells whether a tensor's memory has been written to, by way of torch's copy-on-write flag.

A tensor's version misses writes through `.data` or NumPy, by fused optimizers and in inference
mode. But each of those asks the storage for a writable address, and that clears the flag.
"""

import weakref
from typing import Any

import torch

from atom_fast._base.tensors import LOGIT_TYPES

Typed = tuple[torch.Tensor, int, int]

_INTERNALS: Any = torch._C

# The flag serves all watchers of a storage, so each setting of it gets a mark of its own.
_MARKS: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def write_mark(tensor: torch.Tensor) -> object | None:
    """The same object until the memory may have changed, or None if nothing would show a change.

    That is so where others hold its address: a file mapping, another process or a NumPy array.
    """
    storage = tensor.untyped_storage()
    if _INTERNALS._is_cow_tensor(tensor) and storage in _MARKS:
        return _MARKS[storage]
    _MARKS.pop(storage, None)
    # `numpy()` ends resizing, and its array is a user beside this tensor and `storage`.
    if not storage.resizable() and _INTERNALS._storage_Use_Count(storage._cdata) > 2:
        return None
    try:
        # The clone goes at once, so the next write only clears the flag and copies nothing.
        tensor.detach()._lazy_clone()
    except RuntimeError:  # torch did not allocate this memory.
        return None
    _MARKS[storage] = mark = object()
    return mark


def address_to_read(tensor: torch.Tensor) -> int:
    """As `data_ptr`, which would count as a write."""
    if not _INTERNALS._is_cow_tensor(tensor):
        return tensor.data_ptr()
    return int(_INTERNALS._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


def typed(matrix: torch.Tensor) -> Typed:
    """As the extension takes a head's weight or its input."""
    if matrix.shape[1] > 1 and matrix.stride()[1] != 1:
        matrix = matrix.contiguous()
    matrix = matrix.resolve_neg()
    return matrix, LOGIT_TYPES[matrix.dtype], address_to_read(matrix)
