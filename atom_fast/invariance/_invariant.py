"""`invariant`: puts our operations on a model, and takes them off."""

import contextvars
import functools
import inspect
import weakref
from typing import Any

from torch import Tensor, nn

from atom_fast._adapters import models
from atom_fast._adapters.forwards import Override, is_overridden
from atom_fast._base.tensors import LOGIT_TYPES
from atom_fast.invariance import _trial
from atom_fast.invariance._attention import IMPLEMENTATIONS, forward_of_attention
from atom_fast.invariance._layers import forward_of_layer
from atom_fast.invariance._leaves import Forward, forward_of_leaf

# By the id of the model, which keeps its patch alive.
_PATCHES: "weakref.WeakValueDictionary[int, _Patch]" = weakref.WeakValueDictionary()

# The mask as the caller gave it. A model that also reads images expands it before its trunk.
_MASK: contextvars.ContextVar[Any] = contextvars.ContextVar("mask", default=None)


def invariant(model: Any) -> "Handle":
    """Gives a token's logits the same bits whatever the other rows, the padding, the length of the
    pass, the cache or the number of threads. They are float32.

    It takes effect at once, and ends with a `with` block or with the result's `remove()`.

    Raises:
        ValueError: the model cannot be made invariant, and is as it was. The message says why.
    """
    if not isinstance(model, nn.Module) or not models.is_causal(model):
        raise TypeError(f"expected a Hugging Face causal model, not {type(model).__name__}")
    inner = models.unwrapped(model)
    if cause := _obstacle(model):
        raise _refusal(inner, cause)
    if (patch := _PATCHES.get(id(inner))) is None:
        if any(map(is_overridden, inner.modules())):
            raise _refusal(inner, "it shares modules with a model that is invariant")
        patch = _PATCHES[id(inner)] = _Patch(inner)
    return Handle(patch)


def is_invariant(model: Any) -> bool:
    return id(models.unwrapped(model)) in _PATCHES


class Handle:
    """The model is restored once all its handles are removed, in any order."""

    def __init__(self, patch: "_Patch") -> None:
        self._patch: _Patch | None = patch
        patch.handles += 1

    def remove(self) -> None:
        if (patch := self._patch) is not None:
            self._patch = None
            patch.handles -= 1
            if not patch.handles:
                patch.remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Patch:
    def __init__(self, model: Any) -> None:
        self.handles, self._model = 0, model
        self._overrides: list[Override] = []
        self._children: list[Any] = []  # The modules' own dicts, and copies from the last trial.
        self._tried: list[Any] = []
        self._outer = [Override(trunk := model.get_decoder(), self._around(trunk))]
        try:
            if model.base_model not in (model, trunk):
                self._outer.append(Override(model.base_model, _noting_mask(model.base_model)))
            self._install()
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._uninstall()
        for each in self._outer:
            each.remove()
        _PATCHES.pop(id(self._model), None)

    def _around(self, trunk: nn.Module) -> Forward:
        """What must be done before the first layer."""
        forward = trunk.forward
        names = list(inspect.signature(forward).parameters)

        @functools.wraps(type(trunk).forward)
        def around(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self.handles and self._children != self._tried:  # An adapter was added, say.
                self._install()
            given = dict(zip(names, args, strict=False), **kwargs)
            if given.get("position_ids") is None and "position_ids" in names[len(args) :]:
                kwargs["position_ids"] = _positions(given)
            return forward(*args, **kwargs)

        return around

    def _install(self) -> None:
        model = self._model
        self._uninstall()
        holders = (nn.ModuleDict, nn.ModuleList)
        self._children = [m._modules for m in model.modules() if m._modules or type(m) in holders]
        self._tried = list(map(dict, self._children))
        try:
            if cause := _obstacle(model):
                raise _trial.Failure(cause)
            before = _trial.logits(model)
            ours = {m: forward for m in model.modules() if (forward := _forward_of(m, model))}
            for module, forward in ours.items():
                self._overrides.append(Override(module, forward))
            whole = _trial.checked_logits(model, before)
            for module in model.modules():
                if "forward" not in vars(module) and (forward := forward_of_layer(module, ours)):
                    self._overrides.append(Override(module, forward))
            _trial.check_pieces(model, whole)
        except BaseException as error:
            self._uninstall()
            self._tried = []  # So a model that was changed under the patch fails on every pass.
            if isinstance(error, _trial.Failure):
                raise _refusal(model, str(error)) from None
            if isinstance(error, Exception):
                raise _refusal(model, f"a trial pass failed ({error})") from error
            raise

    def _uninstall(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()


def _forward_of(module: nn.Module, model: Any) -> Forward | None:
    if "forward" in vars(module):
        return None
    return forward_of_attention(type(module).forward) or forward_of_leaf(module, model)


def _noting_mask(module: nn.Module) -> Forward:
    forward = module.forward

    @functools.wraps(type(module).forward)
    def noting(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        earlier = _MASK.set(kwargs.get("attention_mask"))
        try:
            return forward(*args, **kwargs)
        finally:
            _MASK.reset(earlier)

    return noting


def _positions(given: dict[str, Any]) -> Tensor | None:
    """As `generate` counts them. A plain pass would count the padding too."""
    if isinstance(mask := given.get("attention_mask"), dict):
        mask = _MASK.get()
    tokens = (
        given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    )
    # Without padding the model counts for itself, so the trial sees if it counts otherwise.
    if not isinstance(mask, Tensor) or mask.ndim != 2 or tokens is None or mask.all():
        return None
    cache = next((given[name] for name in models.CACHE_NAMES if given.get(name) is not None), None)
    start = 0 if cache is None else int(cache.get_seq_length())
    if (end := start + tokens.shape[1]) > mask.shape[1]:
        return None
    return ((mask != 0).cumsum(1)[:, start:end] - 1).clamp_(min=0)


def _obstacle(model: Any) -> str | None:
    """What is plain without a trial."""
    for name, each in model.named_parameters():
        if not each.is_cpu:
            return f"{name} is on {each.device}, and our operations run only on a CPU"
        if each.dtype not in LOGIT_TYPES or type(each) not in (nn.Parameter, Tensor):
            kind = each.dtype if each.dtype not in LOGIT_TYPES else f"a {type(each).__name__}"
            return f"{name} is {kind}, and not a plain float32, bfloat16 or float16 tensor"
    if any(hasattr(m, "_orig_mod") or m._compiled_call_impl for m in model.modules()):
        return "it is compiled"
    if (attention := models.text_config(model)._attn_implementation) not in IMPLEMENTATIONS:
        return f"its attention is {attention!r}: load it with attn_implementation='sdpa'"
    if models.adds_virtual_tokens(model):
        return "it adds virtual tokens to each pass"
    if models.is_recurrent(model):
        return "it has a recurrent state"
    if models.forgets_by_cache(model):
        return "it has a sliding window only when it runs with a cache"
    return models.why_passes_differ(model) if models.looks_ahead(model) else None


def _refusal(model: Any, cause: str) -> ValueError:
    return ValueError(f"{type(model).__name__} cannot be made invariant: {cause}")
