"""Puts prepared edits on a model and takes them off."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple, NoReturn

from torch import nn


class Stage(IntEnum):
    """The order of the hooks that share a module."""

    REPLACE = auto()
    SCALE = auto()
    ADD = auto()
    PATCH = auto()


class Hook(NamedTuple):
    """`call` takes (module, args, kwargs), and the output too unless it runs `before`."""

    module: nn.Module
    stage: Stage
    call: Callable[..., Any]
    before: bool = False


class Swap(NamedTuple):
    """An attribute's value for the duration. The original is set aside, never written to."""

    owner: Any
    name: str
    value: Any


@dataclass(frozen=True, eq=False)
class Prepared:
    """An intervention worked out for one model, so that installing it computes nothing."""

    model: nn.Module
    hooks: tuple[Hook, ...]
    swaps: tuple[Swap, ...]
    forbids_cache: bool

    @contextmanager
    def active(self) -> Iterator[None]:
        edits = _EDITS.setdefault(self.model, _Edits(self.model))
        try:
            edits.stack.append(self)
            edits.install()
            yield
        finally:
            # By identity, since generators and ExitStacks may leave in any order.
            edits.stack.remove(self)
            edits.install()
            if not edits.stack:
                del _EDITS[self.model]


@dataclass
class _Edits:
    """All that is active on one model. It is installed as a whole, so stages order across it."""

    model: nn.Module
    stack: list[Prepared] = field(default_factory=list)
    undo: ExitStack = field(default_factory=ExitStack)

    def install(self) -> None:
        self.undo.close()
        for owner, name, value in (swap for each in self.stack for swap in each.swaps):
            self.undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        hooks = sorted((hook for each in self.stack for hook in each.hooks), key=lambda h: h.stage)
        # In front of other hooks, so that those that record hidden states see the edited ones.
        for module, _, call, before in reversed(hooks):
            if module is not self.model:
                add = module.register_forward_pre_hook if before else module.register_forward_hook
                self.undo.enter_context(add(call, prepend=True, with_kwargs=True))
        # The model's own are not left to torch, whose hooks a call of `model.forward` skips.
        for hook in hooks:
            if hook.module is self.model:
                self._override("forward", _with_hook(self.model.forward, hook))
        self._guard()

    def _guard(self) -> None:
        """A copy would keep the edits for good, and the rest would miss what is set aside."""
        swapped = [swap.value for each in self.stack for swap in each.swaps]
        if swapped or any(each.hooks for each in self.stack):
            self._override("__reduce_ex__", _refusal("copy or pickle"))
        if swapped:
            self._override("save_pretrained", _refusal("save"))
        if any(isinstance(value, nn.Parameter) for value in swapped):
            self._override("state_dict", _refusal("save"))
            self._override("load_state_dict", _refusal("load weights into"))
            self._override("_apply", _refusal("move or cast"))

    def _override(self, method: str, value: Callable[..., Any]) -> None:
        own = vars(self.model)
        if method in own:
            self.undo.callback(own.__setitem__, method, own[method])
        else:
            self.undo.callback(own.pop, method, None)
        own[method] = value


def _with_hook(forward: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    @functools.wraps(forward)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if not hook.before:
            return hook.call(hook.module, args, kwargs, forward(*args, **kwargs))
        args, kwargs = hook.call(hook.module, args, kwargs) or (args, kwargs)
        return forward(*args, **kwargs)

    vars(hooked).setdefault("without_edits", forward)  # `wraps` has copied an inner one's.
    return hooked


def _refusal(action: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"cannot {action} a model under an intervention: do so outside the block")

    return refuse


_EDITS: dict[nn.Module, _Edits] = {}


def is_edited(model: nn.Module) -> bool:
    return model in _EDITS


def forbids_cache(model: nn.Module) -> bool:
    """Whether a patch is active: it moves with the last position, so cached states go stale."""
    return model in _EDITS and any(each.forbids_cache for each in _EDITS[model].stack)


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """The model with no intervention on it."""
    edits = _EDITS.get(model, _Edits(model))
    try:
        edits.undo.close()
        yield
    finally:
        edits.install()
