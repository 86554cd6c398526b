"""Finds a Hugging Face model's output head, and runs the model without it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atom_fast._adapters import models
from atom_fast._adapters.forwards import (
    has_foreign_forward,
    has_global_hooks,
    has_trl_forward,
    shallow_copy,
)
from atom_fast._adapters.writes import write_mark

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_TYPICAL_STATES = 32
_CHECKED_POSITIONS = 3
_TINY, _HUGE = (
    2.0**-20,
    2.0**40,
)  # A soft cap leaves the first as it is, and hides all of the other.


def refusal(model: Any, cause: str) -> ValueError:
    name = type(models.unwrapped(model)).__name__
    return ValueError(f"the output head of {name} cannot be fused: {cause}")


class Headless:
    """`model` is a twin of the given one, whose head only notes its input.

    The modules on the way to the head are shallow copies, and all others are shared. So the given
    model never changes, and hooks on its layers still run. A twin serves one caller at a time.
    """

    def __init__(self, model: Any, answer: Callable[[Tensor], Tensor] | None = None) -> None:
        """The head returns `answer(hidden)`, or else logits for no token at all."""
        names = _path_to_head(model)
        self._given = model
        self._path = [model.get_submodule(".".join(names[:end])) for end in range(len(names) + 1)]
        self.layer: Any = self._path[-1]
        if cause := _why_not_linear(self.layer) or _why_intercepted(self._path):
            raise refusal(model, cause)
        self._tensors = self._identity()
        seen: list[Tensor] = []

        def forward(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden[..., :0] if answer is None else answer(hidden)

        twin = shallow_copy(self.layer, forward=forward)
        for parent, name in zip(reversed(self._path[:-1]), reversed(names), strict=True):
            twin = shallow_copy(parent, _modules={**parent._modules, name: twin})
            vars(twin).pop("forward", None)  # TRL's would run the given model.
        self.model, self._seen = twin, seen

    def __call__(self, **inputs: Any) -> tuple[Any, Tensor]:
        """The model's output, and the head's input as `[rows, positions, width]`."""
        if cause := _why_intercepted(self._path):
            raise refusal(self._given, cause)
        if self._given.get_output_embeddings() is not self.layer or (
            self._identity() != self._tensors
        ):
            raise refusal(self._given, "an intervention or other code replaced it during the call")
        self._seen.clear()
        output = self.model(**inputs)
        if len(self._seen) != 1:
            raise refusal(self._given, f"a pass calls it {len(self._seen)} times, and not once")
        return output, self._seen.pop()

    def fingerprint(self) -> object:
        """Changes when the head's tensors are replaced, or a number that may scale the logits."""
        inner = models.unwrapped(self._given)
        owners = (*self._path, inner.base_model, inner.config, models.text_config(inner))
        numbers = [
            {name: value for name, value in vars(owner).items() if type(value) in (int, float)}
            for owner in owners
        ]
        sums = [
            each.detach().sum(dtype=torch.float32).item()
            for owner in self._path[:-1]
            for each in (*vars(owner).values(), *owner.parameters(False), *owner.buffers(False))
            if isinstance(each, Tensor) and not each.is_meta
        ]
        return self._tensors, numbers, sums

    def _identity(self) -> list[object]:
        return [
            (id(each), each.dtype, each.shape, each.stride(), each.device)
            for each in (self.layer.weight, self.layer.bias)
            if each is not None
        ]


def _path_to_head(model: Any) -> list[str]:
    if not isinstance(model, nn.Module) or not models.is_causal(model):
        raise refusal(model, "it is not a Hugging Face causal model")
    layer = getattr(model, "get_output_embeddings", lambda: None)()
    for name, module in model.named_modules():
        if module is layer and name:
            return str(name).split(".")
    raise refusal(model, "get_output_embeddings() gives none of its layers")


def _why_not_linear(layer: Any) -> str | None:
    kind = type(layer)
    if kind.forward is not nn.Linear.forward:
        return f"it is a {kind.__module__}.{kind.__name__}, and not a plain linear layer"
    if not {"weight", "bias"} <= layer._parameters.keys():
        return "its weights are computed anew in each pass"
    for name in ("weight", "bias") if layer.bias is not None else ("weight",):
        tensor = getattr(layer, name)
        if type(tensor) not in (nn.Parameter, Tensor):
            return f"its {name} is a {type(tensor).__name__}, and not a plain tensor"
        if tensor.dtype not in _TYPES:
            return f"its {name} is {tensor.dtype}, and not float32, bfloat16 or float16"
        if tensor.is_meta:
            return f"its {name} is not in memory"
    if layer.weight.layout != torch.strided or layer.weight.stride(1) != 1:
        return "the rows of its weight are not contiguous"
    return None


def _why_intercepted(path: list[Any]) -> str | None:
    """No trial can show that a hook leaves the logits alone, since it may act on a later pass."""
    for module in path:
        name = type(module).__name__
        is_edited = hasattr(module.forward, "without_edits")
        if is_edited or module._forward_hooks or (module is path[-1] and module._forward_pre_hooks):
            return (
                f"a hook on {name} may read or change the logits "
                "(if Intervention.apply put it there, pass intervention= to generate instead)"
            )
        is_replaced = has_foreign_forward(module) and not has_trl_forward(module)
        if is_replaced or module._compiled_call_impl is not None:
            return f"the forward method of {name} is compiled or replaced"
    if has_global_hooks():
        return "a hook on all modules may read or change the logits"
    return None


class Description(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None
    states: Tensor  # `[n, width]`, some typical inputs of the head.


def described(model: Any) -> Description:
    """By trial, since each architecture has its own names for the scale and the cap.

    Raises `ValueError` if the model does anything else to what its head returns.
    """
    headless = Headless(model)
    weight = headless.layer.weight
    try:
        scale, softcap = _scale_and_cap(model, len(weight))
        states = _trial(headless, models.ordinary_ids(model, _TYPICAL_STATES + 1))[1]
    except (RuntimeError, IndexError) as error:
        raise refusal(model, f"the model does not run without it ({error})") from error
    # Most models park their attention on the first position, whose state is like no other.
    states = states[-_TYPICAL_STATES:].float().nan_to_num(0, 0, 0)
    return Description(weight, headless.layer.bias, scale, softcap, states)


def move_out_of_file(model: Any, weight: Tensor) -> None:
    """A loaded weight often lies in its file's mapping, where no write to it would show."""
    if not weight.is_cpu or weight.is_shared() or write_mark(weight) is not None:  # type: ignore[no-untyped-call]
        return
    tied = [each for each in model.parameters() if each.is_cpu and each.is_set_to(weight)]
    with torch.inference_mode(weight.is_inference()):
        moved = weight.detach().clone()
        for each in tied:
            each.data = moved


def check_reproduces(model: Any, logits_of: Callable[[Tensor], Tensor]) -> None:
    """Compares `logits_of(hidden)` with the logits of an ordinary pass."""
    ids, headless = models.ordinary_ids(model, _CHECKED_POSITIONS), Headless(model)
    with torch.autocast(ids.device.type, enabled=False), models.evaluating(model):
        own = model(**_inputs(model, ids)).logits[0].float()
        ours = logits_of(_trial(headless, ids)[1])
    rounding = torch.finfo(headless.layer.weight.dtype).eps
    if own.device.type != "cpu":  # A GPU may multiply float32 in TensorFloat-32.
        rounding = max(rounding, torch.finfo(torch.float16).eps)
    slack = max(4 * rounding, 1e-4) * float(ours.nan_to_num(0, 0, 0).abs().max())
    if own.shape != ours.shape or not own.allclose(ours, rtol=0, atol=slack, equal_nan=True):
        raise refusal(model, "the model's own logits differ from the product with its weight")


def _scale_and_cap(model: Any, tokens: int) -> tuple[float, float | None]:
    """Has the head return logits of both signs and many sizes, and sees what becomes of them."""
    ids = models.ordinary_ids(model, _CHECKED_POSITIONS)
    turns = torch.arange(ids.numel() * tokens, dtype=torch.float32, device="cpu").view(-1, tokens)
    planted = (turns.sin() * 12).sinh().to(ids.device)
    planted[0, 0], planted[-1, 0] = _TINY, _HUGE
    found, _ = _trial(Headless(model, lambda hidden: planted[None].clone()), ids)
    if found.shape != planted.shape:
        raise refusal(
            model, f"it has {tokens:,} rows, but the model gives {found.shape[-1]:,} logits"
        )
    scale, top = float(found[0, 0]) / _TINY, float(found[-1, 0])
    scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale  # A cap's division rounds.
    softcap = top if top < scale * _HUGE / 2 else None
    expected = planted * scale if softcap is None else (planted * scale / softcap).tanh() * softcap
    if not (0 < scale < math.inf and top > 0 and found.float().allclose(expected, 1e-5, 0)):
        raise refusal(model, "the model changes the logits by more than a scale and a soft cap")
    return scale, softcap


def _trial(headless: Headless, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the hidden states of one row."""
    with models.evaluating(headless.model):
        output, hidden = headless(**_inputs(headless.model, ids))
    if hidden.shape[:-1] != ids.shape:
        raise refusal(headless.model, "it does not read one hidden state for each position")
    return output.logits[0], hidden[0]


def _inputs(model: Any, ids: Tensor) -> dict[str, Any]:
    options = models.whole_pass_options(model, torch.ones_like(ids))
    return {"input_ids": ids, "return_dict": True, **options}
