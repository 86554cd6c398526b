"""Tells whether a model still computes what it did. It reads every weight, as no cheaper sign shows
a write to a mapped file or through NumPy.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor

from atom_fast._adapters import models
from atom_fast._adapters.forwards import (
    HOOKS,
    has_foreign_forward,
    has_global_hooks,
    has_trl_forward,
)

_ROW_BYTES = 4096


def has_foreign_hooks(model: Any) -> bool:
    """Or a replaced `forward`. Nothing tells what those do. transformers' hooks only record."""
    hooks = (hook for m in model.modules() for name in HOOKS for hook in vars(m)[name].values())
    return (
        has_global_hooks()
        or any(map(_is_replaced, model.modules()))
        or not all(
            str(getattr(each, "__module__", "")).startswith("transformers.") for each in hooks
        )
    )


def _is_replaced(module: Any) -> bool:
    """Other than by TRL or torch.compile, or by accelerate, which only moves tensors."""
    return has_foreign_forward(module) and not (
        has_trl_forward(module)
        or hasattr(module, "_orig_mod")
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or getattr(getattr(module.forward, "func", None), "__module__", "") == "accelerate.hooks"
    )


def fingerprint(model: Any) -> bytes:
    """Of its tensors, its configuration, and plain attributes such as an adapter's scale."""
    config, kind = models.unwrapped(model).config, model.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    settings: list[object] = [config.to_dict(), config._attn_implementation, autocast]
    tensors: dict[int, Tensor] = {}
    for module in model.modules():
        settings += type(module), has_foreign_forward(module)
        for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if isinstance(value, Tensor):
                tensors[id(value)] = value
                settings += name, value.dtype, value.shape, value.device
            elif _is_plain(value) and value:
                settings += name, value
    digest = hashlib.sha256(repr(settings).encode())
    try:
        for tensor in tensors.values():
            digest.update(_checksums(tensor).cpu().numpy().data)
    except (RuntimeError, TypeError) as error:
        name = type(models.unwrapped(model)).__name__
        raise ValueError(
            f"a PromptCache cannot tell whether the weights of {name} change: {error}"
        ) from error
    return digest.digest()


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | set | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _checksums(tensor: Tensor) -> Tensor:
    """With the bytes as rows of int64, the sums of the rows and of the columns.

    Two changes of a sign would cancel in both, so rows of floats are summed as float32.
    """
    flat = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    if not (whole := len(flat) // _ROW_BYTES * _ROW_BYTES):
        return flat.clone()
    body = flat[:whole] if flat.storage_offset() % 8 == 0 else flat[:whole].clone()
    words = body.view(torch.int64).view(-1, _ROW_BYTES // 8)
    rows = (words.view(torch.float32) if tensor.is_floating_point() else words).sum(1)
    return torch.cat([rows.view(torch.uint8), words.sum(0).view(torch.uint8), flat[whole:]])
