"""Replaces what one module does, and leaves its class and every other instance alone."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Override:
    """Gives a module another `forward`. Copies and pickles of the module do not get it."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module, self._earlier = module, vars(module).get("forward")
        self.forward = MethodType(function, module)
        vars(module).update(forward=self.forward, __getstate__=self)

    def __call__(self) -> dict[str, Any]:
        """The module's `__getstate__`."""
        return self._restored(type(self._module).__getstate__(self._module))  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        self._restored(vars(self._module))

    def _restored(self, state: dict[str, Any]) -> dict[str, Any]:
        del state["__getstate__"]
        if state.get("forward") is self.forward:  # Else other code has since put its own there.
            del state["forward"]
            if self._earlier is not None:
                state["forward"] = self._earlier
        return state


def is_overridden(module: nn.Module) -> bool:
    return isinstance(vars(module).get("__getstate__"), Override)


def has_foreign_forward(module: nn.Module) -> bool:
    state = vars(module)
    return "forward" in state and state["forward"] is not getattr(
        state.get("__getstate__"), "forward", None
    )


def has_trl_forward(module: nn.Module) -> bool:
    """TRL's trainers wrap the class's `forward`, and do no more than call it unless asked to."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    if (
        not isinstance(function, FunctionType)
        or function.__globals__.get("__name__") != "trl.trainer.utils"
    ):
        return False
    wrapped = inspect.getclosurevars(function).nonlocals.get("original_forward")
    return getattr(wrapped, "__func__", None) is type(module).forward


def shallow_copy(module: nn.Module, **changes: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin


def globals_used(function: Callable[..., Any]) -> dict[str, Any]:
    """Of the function within any decorators."""
    inner = inspect.unwrap(function)
    names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


def with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of the function, with its decorators, that sees other values for these names."""
    space, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        space = {**space, **names}
    else:
        changed = CellType(with_globals(inner, names))
        cells = tuple(changed if each.cell_contents is inner else each for each in cells or ())
    copy = FunctionType(function.__code__, space, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def has_global_hooks() -> bool:
    return bool(
        nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    )


@contextlib.contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for state in map(vars, model.modules()):
            undo.callback(state.update, {name: state[name] for name in HOOKS})
            state.update({name: type(state[name])() for name in HOOKS})
        yield
