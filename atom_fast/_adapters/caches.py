"""Selects rows of a transformers cache and cuts it back. Importing this imports transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

# Layers go by their exact class, since a subclass may hold more, and by name, since not every
# release of transformers has them all.
_ATTENTION = {"DynamicLayer", "DynamicSlidingWindowLayer", "GrowingLayer"}
_RECURRENT = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_EMPTY = "DummyLayer"
_SPARE_COLUMNS = 64


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """Writes new columns into spare room, where `DynamicLayer` copies all the old ones.

    `keys` and `values` are the first columns of two stores `[rows, heads, columns, size]`.
    """

    def __init__(self, filled: Any) -> None:
        self.__dict__.update(vars(filled))
        self._stores: list[Tensor] = [filled.keys, filled.values]
        self._length: int = filled.keys.shape[2]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        start, end = self._length, self._length + key_states.shape[2]
        for index, new in enumerate((key_states, value_states)):
            store = self._stores[index]
            if torch.compiler.is_compiling():  # A compiled graph would copy the store anyway.
                store = torch.cat([store[:, :, :start], new], dim=2)
            else:
                if end > store.shape[2]:
                    store = _widened(store[:, :, :start], end + max(_SPARE_COLUMNS, end // 8))
                store[:, :, start:end] = new
            self._stores[index] = store
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        with torch.inference_mode(False):
            self._stores = [each.index_select(0, beam_idx.to(each.device)) for each in self._stores]
        self._show(self._length)

    def realign(self, shifts: list[int], start: int, end: int) -> None:
        """Moves each row right by its shift, then keeps the columns from `start` to `end`."""
        for store in self._stores:
            for row, shift in enumerate(shifts):
                if shift:
                    store[row, :, shift:end] = store[row, :, : end - shift].clone()
        self._stores = [store[:, :, start:] for store in self._stores]
        self._show(end - start)

    def _show(self, length: int) -> None:
        self._length = length
        self.keys, self.values = self._stores[0][:, :, :length], self._stores[1][:, :, :length]


def _widened(columns: Tensor, width: int) -> Tensor:
    # A stream may begin in inference mode and go on outside it, where its tensors are read-only.
    with torch.inference_mode(False):
        store = columns.new_empty((*columns.shape[:2], width, columns.shape[3]))
    store[:, :, : columns.shape[2]] = columns
    return store


def _kinds(cache: Any) -> set[str]:
    if type(cache) is not DynamicCache:
        return {type(cache).__name__}
    return {type(layer).__name__ for layer in cache.layers} - {_EMPTY}


def other_than_attention(config: Any) -> set[str]:
    """The kinds of layer in this model's cache that hold more than keys and values."""
    return _kinds(DynamicCache(config=config)) - _ATTENTION


def has_window(config: Any) -> bool:
    return "DynamicSlidingWindowLayer" in _kinds(DynamicCache(config=config))


def keeping_everything(config: Any) -> Any:
    """An empty cache that keeps what has left a sliding window. The model's mask hides that."""
    cache = DynamicCache(config=config)
    cache.layers = [
        DynamicLayer() if type(layer).__name__ in _ATTENTION else layer for layer in cache.layers
    ]
    return cache


def columns_of(cache: Any, row: int, span: slice) -> list[tuple[Tensor, ...]]:
    """A layer that borrows another's keys has none."""
    pairs = [(getattr(each, "keys", None), getattr(each, "values", None)) for each in cache.layers]
    return [tuple(each[row, :, span] for each in pair if each is not None) for pair in pairs]


def filled(
    config: Any, rows: Sequence[list[tuple[Tensor, ...]]], starts: list[int], width: int
) -> Any:
    """A cache of so many columns, in which each row has its first ones from its start on."""
    cache = keeping_everything(config)
    for layer, pair in enumerate(next(filter(None, rows))):
        stores = [each.new_zeros(len(rows), len(each), width, each.shape[2]) for each in pair]
        for row, start in enumerate(starts):
            for store, known in zip(
                stores, rows[row][layer] if start < width else (), strict=False
            ):
                store[row, :, start:] = known[:, : width - start]
        if stores:
            with torch.inference_mode(False):  # As in `_widened`.
                cache.update(*stores, layer)
    make_growing(cache)
    return cache


def make_growing(cache: Any) -> None:
    for index, layer in enumerate(cache.layers if type(cache) is DynamicCache else ()):
        if type(layer) is DynamicLayer and all(
            each is not None and each.ndim == 4 for each in (layer.keys, layer.values)
        ):
            cache.layers[index] = GrowingLayer(layer)


def can_select_rows(cache: Any, *, recurrent: bool) -> bool:
    """A recurrent model whose cache has no such layer keeps its state elsewhere."""
    kinds = _kinds(cache)
    return kinds <= _ATTENTION | _RECURRENT and (not recurrent or bool(kinds & _RECURRENT))


def realign(cache: Any, shifts: list[int], start: int, end: int) -> bool:
    """As `GrowingLayer.realign`. Returns False, with nothing done, if some layer cannot."""
    if type(cache) is not DynamicCache:
        return False
    layers = [
        layer
        for layer in cache.layers
        if type(layer).__name__ != _EMPTY
        and (type(layer) is not DynamicLayer or layer.is_initialized)
    ]
    if not all(type(layer) is GrowingLayer and layer.get_seq_length() >= end for layer in layers):
        return False
    for layer in layers:
        layer.realign(shifts, start, end)
    return True
