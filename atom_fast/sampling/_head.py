"""A model's last layer, which turns hidden states into logits."""

from collections.abc import Mapping
from typing import Any

import torch

from atom_fast import _native
from atom_fast._adapters import heads
from atom_fast._adapters.writes import Typed, typed
from atom_fast._base.arguments import integer, real
from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._contract.checks import MAX_VOCAB, float32
from atom_fast.sampling._compile import outside_graphs
from atom_fast.sampling._head_table import HeadTable

MAX_WIDTH = 65_536

_FORMAT = "output-head-v1"


class OutputHead(PickledByName):
    """The logits `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`.

    It shares `weight` and `bias` with the caller. On a CPU it also keeps an int8 copy of `weight`,
    which lets `Sampler.step_from_hidden` skip most of it. No gradient flows through a head.

    Args:
        weight: float32, float16 or bfloat16 `[vocab_size, width]`, with contiguous rows.
        bias: `[vocab_size]`, of any of those types.
        scale: above 0.
        softcap: above 0, or None for no cap.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self._start(weight, bias, scale, softcap, None)

    @classmethod
    def from_model(cls, model: Any) -> "OutputHead":
        """A Hugging Face causal model's head. Raises `ValueError` if it cannot be reproduced."""
        described = heads.described(model)
        heads.move_out_of_file(model, described.weight)
        head = cls._calibrated(*described)
        heads.check_reproduces(model, head.logits)
        return head

    @classmethod
    def _calibrated(
        cls,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
        softcap: float | None,
        states: torch.Tensor,
    ) -> "OutputHead":
        """`states` is `[n, width]`, some typical hidden states. They only tighten the bounds."""
        head = cls.__new__(cls)
        head._start(weight, bias, scale, softcap, states)
        return head

    @outside_graphs
    def _start(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
        softcap: float | None,
        states: torch.Tensor | None,
    ) -> None:
        self._weight, self._bias = weight, bias
        self._scale = _above_zero("scale", scale)
        self._softcap = None if softcap is None else _above_zero("softcap", softcap)
        self._check_weights()
        self._table = HeadTable(weight, states)
        self._table.current()

    @outside_graphs
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """All the logits of `[rows, width]` hidden states, as float32 `[rows, vocab_size]`.

        On a CPU their bits do not depend on the instruction set, the threads or the other rows.
        """
        logits = self._room_for(hidden, 2)
        if not logits.is_cpu:
            return self._torch_logits(hidden)
        if len(logits):
            _native.head_logits(self._parts(), typed(hidden), logits, torch.get_num_threads())
        return logits

    def __getstate__(self) -> dict[str, Any]:
        parts = self._weight, self._bias, self._scale, self._softcap, self._table.states
        return {"format": _FORMAT, "parts": parts}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        if saved["format"] != _FORMAT:
            raise ValueError(f"this release reads {_FORMAT}, not {saved['format']!r:.60}")
        self._start(*saved["parts"])

    def _check_weights(self) -> torch.Size:
        """On every call, as `model.to(...)` and `resize_` change tensors in place."""
        weight, bias = self._weight, self._bias
        shape = vocab_size, width = check_tensor("weight", weight, LOGIT_TYPES, 2)
        if not (0 < vocab_size <= MAX_VOCAB and 0 < width <= MAX_WIDTH):
            integer("weight's number of rows", vocab_size, 1, MAX_VOCAB)
            integer("weight's width", width, 1, MAX_WIDTH)
        if weight.is_meta:
            raise ValueError("weight is on device 'meta', which holds no values")
        if (width > 1 and weight.stride()[1] != 1) or weight.is_neg():
            raise ValueError("weight must have contiguous rows: pass weight.contiguous()")
        if bias is not None:
            if (found := check_tensor("bias", bias, LOGIT_TYPES, 1)[0]) != vocab_size:
                raise ValueError(f"bias has {found} values, but weight has {vocab_size} rows")
            self._check_device("bias", bias)
        return shape

    def _check_device(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device != self._weight.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but weight is on {self._weight.device}"
            )

    def _room_for(self, hidden: torch.Tensor, dimensions: int) -> torch.Tensor:
        """Checks the hidden states, and returns their logits unwritten."""
        vocab_size, width = self._check_weights()
        *rows, found = check_tensor("hidden", hidden, LOGIT_TYPES, dimensions)
        if found != width:
            raise ValueError(f"hidden has {found} columns, but the head's width is {width}")
        self._check_device("hidden", hidden)
        return hidden.new_empty((*rows, vocab_size), dtype=torch.float32)

    def _parts(self) -> tuple[Typed, torch.Tensor | None, float, float]:
        bias = None if self._bias is None else self._bias.float().resolve_neg().contiguous()
        return typed(self._weight), bias, self._scale, self._softcap or 0.0

    @torch.no_grad()
    def _torch_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """In the weights' own type: a float32 copy of them would cost more than the product."""
        logits = torch.nn.functional.linear(hidden.to(self._weight.dtype), self._weight).float()
        if self._bias is not None:
            logits += self._bias
        if self._scale != 1:
            logits *= self._scale
        if self._softcap is not None:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits


def _above_zero(name: str, value: float) -> float:
    if not (number := float32(real(name, value))) > 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return number
