"""Counts what each program of a launch does in Triton's interpreter.

Dependent loads are the longest chain of round trips to global memory. Every tensor has a time at
which it is ready, and every program a clock, both counted in trips:

- A load, or an atomic operation whose result is used, is ready one trip after its address, its
  mask and the clock. One that is wholly masked makes no trip.
- Any other result is ready when its operands are.
- A branch or a loop's bound moves the clock on to the time of its value.
- A barrier moves the clock on to the time of everything stored before it.

So loads that do not depend on each other count once, even in different turns of a loop, where a
GPU may well wait for each. The model knows nothing of caches, or of loads that a compiler moves.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

_WORD = 32
_RACE = "race"


@dataclass
class Program:
    dependent_loads: int = 0
    barriers: int = 0
    reductions: int = 0  # With scans, histograms and gathers, which also cross threads.
    logits_loaded: int = 0
    tokens: set[int] = field(default_factory=set)  # Whose logits it loaded.
    clock: int = 0
    last_store: int = 0

    def wait_for(self, time: int) -> None:
        self.clock = max(self.clock, time)
        self.reach(time)

    def reach(self, time: int) -> None:
        self.dependent_loads = max(self.dependent_loads, time)


@dataclass
class Trace:
    """The race is the functions whose names start with "race". It weighs the words whose logits
    load inside one, and those that one is given as [n] `words` with any finite [n, 32] `scores`.
    """

    launches: list[tuple[str, list[Program]]] = field(default_factory=list)
    raced_words: set[int] = field(default_factory=set)

    @property
    def programs(self) -> list[Program]:
        return [program for _, programs in self.launches for program in programs]


@contextlib.contextmanager
def traced(logits: torch.Tensor) -> Iterator[Trace]:
    """`logits` is one contiguous row."""
    tracer = _Tracer(logits)
    special = {
        "create_masked_load": tracer.load,
        "create_masked_store": tracer.store,
        "create_atomic_rmw": tracer.atomic_rmw,
        "create_atomic_cas": tracer.atomic_cas,
        "create_barrier": tracer.barrier,
        "create_histogram": tracer.exchange,
        "create_gather": tracer.exchange,
        # These two only call their masked forms.
        "create_load": None,
        "create_store": None,
    }
    operations = {name: _operation for name in dir(builder) if name.startswith("create_")}
    hooks = [
        *((builder, name, hook) for name, hook in (operations | special).items() if hook),
        (builder, "set_grid_idx", tracer.start_program),
        (interpreter.GridExecutor, "__call__", tracer.launch),
        (interpreter.InterpretedFunction, "__call__", tracer.call),
        (interpreter.ReduceOps, "apply_impl", tracer.exchange),
        (interpreter.ScanOps, "apply_impl", tracer.exchange),
        (interpreter, "_patch_lang_tensor", tracer.patch_tensor),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
        yield tracer.trace


def _around(usual: Callable, hook: Callable) -> Callable:
    return lambda *arguments, **options: hook(usual, *arguments, **options)


def _handles(value: object) -> Iterator[TensorHandle]:
    if isinstance(value, TensorHandle):
        yield value
    elif isinstance(value, tl.tensor):
        yield value.handle
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _handles(each)


def _ready(*values: object) -> int:
    return max((handle.attr.get("ready", 0) for handle in _handles(values)), default=0)


def _ready_at(result: Any, time: int) -> Any:
    for handle in _handles(result):
        handle.attr["ready"] = time
    return result


def _operation(usual: Callable, *operands: object, **options: object) -> Any:
    return _ready_at(usual(*operands, **options), _ready(operands))


def _callers() -> Iterable[str]:
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_code.co_name


class _Tracer:
    """Each hook takes the function that it stands in for, and then that one's arguments."""

    def __init__(self, logits: torch.Tensor) -> None:
        self.trace, self._logits, self._program = Trace(), logits, Program()

    def launch(self, usual: Callable, executor: Any, *arguments: object, **options: object) -> Any:
        self.trace.launches.append((executor.fn.__name__, []))
        return usual(executor, *arguments, **options)

    def start_program(self, usual: Callable, *index: int) -> None:
        self._program = Program()
        self.trace.launches[-1][1].append(self._program)
        usual(*index)

    def call(self, usual: Callable, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if function.fn.__name__.startswith(_RACE):
            given = dict(zip(function.arg_names, arguments, strict=False), **options)
            if "scores" in given:
                live = np.isfinite(given["scores"].handle.data).any(-1)
                self.trace.raced_words.update(given["words"].handle.data[live].tolist())
        return usual(function, *arguments, **options)

    def load(self, usual: Callable, pointers: Any, mask: Any, other: Any, *rest: object) -> Any:
        live = mask.data.astype(bool)
        self._note_logits(pointers.data[live].astype(np.int64))
        time = max(_ready(pointers, mask), self._program.clock) + int(live.any())
        self._program.reach(time)
        return _ready_at(usual(pointers, mask, other, *rest), max(time, _ready(other)))

    def store(self, usual: Callable, *operands: Any) -> Any:
        self._write(operands)
        return usual(*operands)

    def atomic_rmw(self, usual: Callable, *operands: Any) -> Any:
        mask = operands[3]
        return _ready_at(usual(*operands), self._write(operands) + int(mask.data.any()))

    def atomic_cas(self, usual: Callable, *operands: Any) -> Any:
        return _ready_at(usual(*operands), self._write(operands) + 1)

    def barrier(self, usual: Callable) -> None:
        self._program.barriers += 1
        self._program.wait_for(self._program.last_store)
        usual()

    def exchange(self, usual: Callable, *operands: object) -> Any:
        self._program.reductions += 1
        return _operation(usual, *operands)

    def patch_tensor(self, usual: Callable, tensor: Any, scope: Any) -> None:
        usual(tensor, scope)
        as_bool, as_index, transpose = tensor.__bool__, tensor.__index__, tensor.T.fget

        def branch(value: tl.tensor) -> bool:
            # Triton's own code asks `if other` of an optional tensor.
            if not sys._getframe(1).f_globals["__name__"].startswith("triton."):
                self._program.wait_for(_ready(value))
            return as_bool(value)

        def bound(value: tl.tensor) -> int:
            self._program.wait_for(_ready(value))
            return as_index(value)

        scope.set_attr(tensor, "__bool__", branch)
        scope.set_attr(tensor, "__index__", bound)
        scope.set_attr(tensor, "T", property(_around(transpose, _operation)))

    def _write(self, operands: tuple) -> int:
        program = self._program
        time = max(_ready(operands), program.clock)
        program.last_store = max(program.last_store, time)
        program.reach(time)
        return time

    def _note_logits(self, addresses: np.ndarray) -> None:
        tokens = (addresses - self._logits.data_ptr()) // self._logits.itemsize
        tokens = tokens[(tokens >= 0) & (tokens < self._logits.numel())]
        self._program.logits_loaded += tokens.size
        self._program.tokens.update(tokens.tolist())
        if tokens.size and any(name.startswith(_RACE) for name in _callers()):
            self.trace.raced_words.update((tokens // _WORD).tolist())
