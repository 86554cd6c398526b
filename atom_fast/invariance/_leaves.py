"""Our `forward` for a model's smallest modules. Trials tell which norm or activation one is."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn

from atom_fast import _native
from atom_fast._adapters import models
from atom_fast._adapters.forwards import shallow_copy
from atom_fast.invariance import _operations as ours
from atom_fast.invariance._operations import Function, with_gradient

Forward = Callable[..., Any]

_ACTIVATIONS = (Function.SILU, Function.GELU, Function.TANH_GELU, Function.QUICK_GELU)
_ANGLES = {
    torch.cos: Function.COS,
    Tensor.cos: Function.COS,
    torch.sin: Function.SIN,
    Tensor.sin: Function.SIN,
}


def forward_of_leaf(module: Any, model: Any) -> Forward | None:
    kind = type(module)
    if kind.forward is nn.Linear.forward:
        if not _is_head(module, model.get_output_embeddings()):
            return linear
        return _capped_head if models.caps_logits(model) else _head
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return _conv1d
    if kind.__name__.endswith("RotaryEmbedding"):
        is_of_text = "position_ids" in inspect.signature(kind.forward).parameters
        return _rotary(models.steady_positions(model)) if is_of_text else None
    if module._modules or len(inspect.signature(kind.forward).parameters) != 2:
        return None
    if kind.__name__.endswith("Norm"):
        return _norm_like(module)
    if "activation" in kind.__module__ and not module._parameters:
        return _activation_like(module)
    return None


def linear(module: Any, input: Tensor) -> Tensor:
    return ours.linear(ours.product, input, module.weight, module.bias)


def _conv1d(module: Any, x: Tensor) -> Tensor:
    return ours.linear(ours.transposed_product, x, module.weight, module.bias)


def _is_head(module: Any, head: Any) -> bool:
    """PEFT wraps a head with adapters, or with copies to train."""
    return (
        head is not None and module in head.modules() and module.weight.shape == head.weight.shape
    )


def _head(module: Any, input: Tensor) -> Tensor:
    return ours.linear(ours.head_product, input, module.weight, module.bias)


def _capped_head(module: Any, input: Tensor) -> Tensor:
    return _head(module, input).as_subclass(_Uncapped)


class _Uncapped(Tensor):
    """Logits that the model will divide by its cap and pass to tanh, which must be the head's."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in (torch.tanh, Tensor.tanh):
                capped = ours.apply(Function.HEAD_TANH, args[0])
                return with_gradient(capped, args[0].tanh()) if args[0].requires_grad else capped
            result = function(*args, **kwargs or {})
            is_uncapped = function in (Tensor.div, torch.div, Tensor.add, Tensor.to)  # With LoRA's.
            return result.as_subclass(cls) if is_uncapped else result


@dataclass
class Norm:
    epsilon: str  # The name of the module's attribute.
    offset: float
    centres: bool

    def __call__(self, module: Any, hidden: Tensor) -> Tensor:
        held = module._parameters  # Far quicker than attributes.
        weight = held["weight"] if "weight" in held else getattr(module, "weight", None)
        epsilon, threads = getattr(module, self.epsilon), get_num_threads()
        normed = _native.normalize(
            hidden, weight, held.get("bias"), epsilon, self.offset, self.centres, threads
        )
        if is_grad_enabled():
            return with_gradient(normed, type(module).forward(module, hidden))
        return normed


def _norm_like(module: Any) -> Norm | None:
    names = [name for name in ("variance_epsilon", "eps") if type(vars(module).get(name)) is float]
    learned = {name: each for name, each in module._parameters.items() if each is not None}
    shapes = [each.shape for each in learned.values()]
    shape = shapes[0] if shapes else getattr(module, "normalized_shape", (24,))
    if not names or len(shape) != 1 or learned.keys() - {"weight", "bias"}:
        return None
    planted = {name: probe(*shape, start=len(name)) for name in learned}
    twin = shallow_copy(module, _parameters={**module._parameters, **planted})
    # The second row is so small that epsilon counts.
    hidden = (probe(2, *shape) + 0.5) * probe(2, 1).new_tensor([[1], [1e-3]])
    kinds = itertools.starmap(Norm, itertools.product(names, (0.0, 1.0), (False, True)))
    theirs = type(module).forward
    return next((each for each in kinds if agree(each, theirs, twin, hidden)), None)


@dataclass
class Activation:
    function: Function

    def __call__(self, module: Any, input: Tensor) -> Tensor:
        result = ours.apply(self.function, input)
        if is_grad_enabled():
            return with_gradient(result, type(module).forward(module, input))
        return result


def _activation_like(module: Any) -> Activation | None:
    values, theirs = (probe(512) * 5).sinh(), type(module).forward
    kinds = map(Activation, _ACTIVATIONS)
    return next((each for each in kinds if agree(each, theirs, module, values.clone())), None)


def _rotary(steady: int | None) -> Forward:
    def forward(module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if steady is not None and int(position_ids.max()) >= steady:
            raise ValueError(
                f"this model is invariant for only {steady:,} positions: beyond them, its rope "
                "scaling depends on the last position of a pass"
            )
        with _OurAngles():
            return type(module).forward(module, x, position_ids, *args, **kwargs)

    return forward


class _OurAngles(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (angle := _ANGLES.get(function)) is None:
            return function(*args, **kwargs or {})
        result = ours.apply(angle, args[0])
        return with_gradient(result, function(*args)) if args[0].requires_grad else result


def probe(*shape: int, start: int = 0) -> Tensor:
    """Varied values that leave the caller's random generator alone."""
    turns = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu")
    return (turns * 1.7 + start).sin().view(shape)


def agree(first: Forward, second: Forward, *arguments: Any) -> bool:
    """To the rounding of float32. False too if either does not take these arguments."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(first(*arguments), second(*arguments), rtol=1e-5, atol=1e-5)
    except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
        return False
    return True
