"""Shows by trial that a patched model is invariant, and still the same model.

Equal bits on a few shapes could be luck. So the trial also watches what is left to torch, and
allows only operations that copy, or that round each item once by itself.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from atom_fast._adapters import models
from atom_fast._adapters.forwards import without_hooks

_LENGTH, _PADDING = 7, 3
_EXACT = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "floor", "reciprocal"),
    *("relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"),
    *("clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack", "repeat", "roll", "flip"),
    *("embedding", "index", "index_select", "index_put", "index_copy", "gather"),
    *("where", "masked_fill", "masked_scatter", "tril", "triu", "constant_pad_nd"),
    *("fill", "zero", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}


class Failure(Exception):
    """Its text is the cause."""


@contextlib.contextmanager
def _plainly(model: Any) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        models.evaluating(model),
        without_hooks(model),
    ):
        yield


def _pass(model: Any, ids: Tensor, mask: Tensor, **options: Any) -> Any:
    """Through the class, as a trainer or an intervention may have wrapped the instance's."""
    # transformers adds its recording hooks only once, and the trial would drop them.
    for name in ("output_hidden_states", "output_attentions"):
        if getattr(model.config, name, False) or getattr(models.text_config(model), name, False):
            options[name] = False
    return type(model).forward(model, ids, attention_mask=mask, return_dict=True, **options)


def logits(model: Any) -> Tensor:
    with _plainly(model):
        ids = models.ordinary_ids(model, _LENGTH)
        found: Tensor = _pass(model, ids, torch.ones_like(ids), use_cache=False).logits[0]
    return found.float()


def checked_logits(model: Any, before: Tensor) -> Tensor:
    """`before` is what `logits` gave without the patch."""
    with _Audit(model):
        found = logits(model)
    rounding = max(torch.finfo(each.dtype).eps for each in model.parameters())
    gap = (found - before).nan_to_num(0).square().mean() / before.nan_to_num(0).var()
    if gap.sqrt() > max(32 * rounding, 1e-3) or (found.isnan() & ~before.isnan()).any():
        raise Failure("with our operations its logits change by more than rounding")
    return found


def check_pieces(model: Any, whole: Tensor) -> None:
    with _plainly(model), _Audit(model):
        pieces = _in_pieces(model, models.ordinary_ids(model, _LENGTH))
    if not whole.allclose(pieces.float(), rtol=0, atol=0, equal_nan=True):
        raise Failure("its logits still depend on the padding, the other rows or the cache")


def _in_pieces(model: Any, ids: Tensor) -> Tensor:
    """The same ids, padded, beside another row, and in three passes through a cache."""
    rows = torch.cat([ids[:, :_PADDING], ids], dim=1)
    rows = torch.cat([rows.flip(1), rows])
    mask, length = torch.ones_like(rows), rows.shape[1]
    mask[1, :_PADDING] = 0
    name = next(each for each in models.CACHE_NAMES if each in models.forward_arguments(model))
    cache, pieces = None, []
    for start, end in ((0, length - 3), (length - 3, length - 2), (length - 2, length)):
        output = _pass(model, rows[:, start:end], mask[:, :end], use_cache=True, **{name: cache})
        cache = output[name]
        pieces.append(output.logits[1])
    return torch.cat(pieces)[_PADDING:]


class _Audit(TorchDispatchMode):
    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {id(module): name or "it" for name, module in model.named_modules()}

    def _running(self) -> str:
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        module = next(each for each in owners if id(each) in self._names)
        return f"{self._names[id(module)]} ({type(module).__name__})"

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__.rstrip("_")
        with self:  # On tensors made in inference mode, torch leaves this step out.
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = function(*args, **kwargs)
        if _has_floats(args) and _has_floats(result) and not function.is_view:
            is_exact = name in _EXACT and kwargs.get("alpha", 1) == 1
            is_square = name == "pow" and isinstance(args[1], int | float) and args[1] == 2
            is_outer_product = name == "bmm" and args[0].shape[-1] == 1
            if not (is_exact or is_square or is_outer_product):
                raise Failure(f"{self._running()} uses torch's {name.lstrip('_')}")
        return result


def _has_floats(values: Any) -> bool:
    return any(
        isinstance(each, Tensor) and (each.is_floating_point() or each.is_complex())
        for each in tree_leaves(values)
    )
