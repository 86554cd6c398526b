"""Drives a model that keeps its own state, through `start(ids)` and `push(ids)`."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

# By the model's id, the batch whose rows its one state holds. Streams may take turns on a model.
_HOLDERS: "weakref.WeakValueDictionary[int, StatefulBatch]" = weakref.WeakValueDictionary()


def is_stateful(model: Any) -> bool:
    return all(callable(getattr(model, name, None)) for name in ("start", "push"))


class StatefulDriver:
    context: int | None = None
    known_tokens: int | None = None
    width: int | None = None
    bos_id: int | None = None
    pads = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def check_can_take_back(self, what: str = "take tokens back") -> None:
        raise ValueError(
            f"{type(self._model).__name__} cannot {what}: "
            "start and push give no way to cut its state back"
        )

    def new_batch(self, *, takes_back: bool, memory: object = None) -> "StatefulBatch":
        if takes_back or memory:
            self.check_can_take_back()
        return StatefulBatch(self._model)


class StatefulBatch:
    def __init__(self, model: Any) -> None:
        self._model, self._device = model, _device_of(model)
        self._rows: list[list[int]] = []  # All that the model has read, hidden rows included.
        self._shown: list[int] = []
        self._width: int | None = None

    def start(self, prompts: list[list[int]], *, use_cache: bool) -> Tensor:
        if len(set(map(len, prompts))) > 1:
            name = type(self._model).__name__
            raise ValueError(f"{name} takes no padding, so a batch's prompts need equal lengths")
        self._rows, self._shown = list(map(list, prompts)), list(range(len(prompts)))
        _HOLDERS[id(self._model)] = self
        return self._call("start", self._rows)

    def extend(self, tokens: list[list[int]], *, use_cache: bool) -> Tensor:
        pushed = [ids[-1:] for ids in self._rows]  # A hidden row repeats an id that is valid.
        for row, (token,) in zip(self._shown, tokens, strict=True):
            pushed[row] = [token]
        for ids, new in zip(self._rows, pushed, strict=True):
            ids += new
        if not use_cache or _HOLDERS.get(id(self._model)) is not self:
            return self.start([self._rows[row] for row in self._shown], use_cache=True)[:, None]
        logits = self._call("push", pushed)
        return (logits if len(self._shown) == len(logits) else logits[self._shown])[:, None]

    def take_back(self, counts: list[int]) -> None:
        if any(counts):
            raise ValueError("this batch was not made to take tokens back")

    def leave_memory(self) -> None:
        """It has none."""

    def keep(self, rows: list[int]) -> None:
        self._shown = [self._shown[row] for row in rows]

    def _call(self, method: str, ids: list[list[int]]) -> Tensor:
        given = torch.tensor(ids, dtype=torch.int64, device=self._device)
        logits = getattr(self._model, method)(given)
        name = f"{type(self._model).__name__}.{method}"
        if not isinstance(logits, Tensor) or not logits.is_floating_point():
            found = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(f"{name} must return a floating-point tensor of logits, not {found}")
        if logits.ndim != 2 or len(logits) != len(ids) or self._width not in (None, logits.size(1)):
            raise ValueError(
                f"{name} must return the last position's logits, of shape "
                f"[{len(ids)}, {self._width or 'vocabulary'}], not {list(logits.shape)}"
            )
        self._width = logits.shape[1]
        return logits.float() if logits.dtype == torch.float64 else logits


def _device_of(model: Any) -> torch.device:
    if isinstance(device := getattr(model, "device", None), torch.device | str):
        return torch.device(device)
    if isinstance(model, torch.nn.Module):
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            return tensor.device
    return torch.device("cpu")
