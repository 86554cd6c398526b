"""The compiled operations, with gradients. csrc/invariance/kernels.h describes them."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from atom_fast import _native
from atom_fast._adapters.writes import typed

_native.connect_tensors(Tensor)

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Function(IntEnum):
    SILU = 0
    GELU = 1
    TANH_GELU = 2
    QUICK_GELU = 3
    COS = 4
    SIN = 5
    HEAD_TANH = 6


def apply(function: Function, values: Tensor) -> Tensor:
    return _native.apply(values, function, get_num_threads())


def product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _native.linear(hidden, (weight, bias), False, 0, get_num_threads())[0]


def transposed_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _native.linear(hidden, (weight, bias), True, 0, get_num_threads())[0]


def head_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32. It reads the weight in a way that an `OutputHead` does not take for a write."""
    if not weight.is_cpu:
        raise ValueError("invariant needs tensors on the CPU")
    return _native.head_linear(hidden, typed(weight), bias, get_num_threads())


def linear(multiply: Product, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_grad_enabled():
        return _Linear.apply(multiply, hidden, weight, bias)  # type: ignore[no-any-return, no-untyped-call]
    return multiply(hidden, weight, bias)


def with_gradient(ours: Tensor, theirs: Tensor) -> Tensor:
    """Our value, with the backward pass of torch's."""
    return _Replaced.apply(theirs, [ours]) if theirs.requires_grad else ours  # type: ignore[no-untyped-call]


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, theirs: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]  # A tensor passed by itself would come back as a read-only view.

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Linear(torch.autograd.Function):
    """`with_gradient` would do, but would run the model's largest products twice."""

    @staticmethod
    def forward(
        context: Any, multiply: Product, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        context.is_transposed = multiply is transposed_product
        context.save_for_backward(hidden if weight.requires_grad else None, weight)
        return multiply(hidden, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = context.saved_tensors
        gradient = gradient.to(weight.dtype)
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_hidden = of_weight = None
        if context.needs_input_grad[1]:
            of_hidden = gradient @ (weight.T if context.is_transposed else weight)
        if context.needs_input_grad[2]:
            states = hidden.reshape(-1, hidden.shape[-1]).to(weight.dtype)
            of_weight = states.T @ rows if context.is_transposed else rows.T @ states
        return None, of_hidden, of_weight, rows.sum(0) if context.needs_input_grad[3] else None
