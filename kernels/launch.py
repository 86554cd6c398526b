"""Compiles a kernel for a stated signature, and launches it with little work on the host.

Triton's usual launch inspects every argument and compiles again when a size becomes 1 or a
multiple of 16. Here the signature is fixed beforehand, so new sizes never compile anything, and
the tests build for a GPU that they do not have exactly what a GPU would run.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from atom_fast._base.errors import Status
from atom_fast._contract import layout

INTERPRETED: bool = triton.knobs.runtime.interpret

_PROCESSOR_REGISTERS = 65536


def _keep_conditions_boolean() -> None:
    """Triton 3.9's interpreter broadcasts a scalar comparison in its operands' type, and then
    refuses the result as a mask.
    """
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat
    interpreter_builder.create_splat = lambda shape, scalar: splat(
        shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar
    )


if INTERPRETED:
    _keep_conditions_boolean()


class Argument(NamedTuple):
    type: str
    multiple_of: int = 1  # in bytes for a pointer


@triton.jit
def follow_previous_launch(OVERLAP: tl.constexpr) -> None:
    """From Hopper on, a launch may be set up while the one before still runs, and wait here.

    The wait is the hardware's, and ends when that launch has finished and its writes are visible.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


class _Source(ASTSource):  # type: ignore[misc]
    """Triton's key for its disk cache skips the dicts, enums and classes that a kernel reads."""

    def hash(self) -> str:
        key = hashlib.sha256(repr((super().hash(), layout.HEADER, list(Status))).encode())
        for file in sorted(Path(__file__).parent.glob("*.py")):
            key.update(file.read_bytes())
        return key.hexdigest()


class Kernel:
    """The function's parameters are its arguments, some of them tuples, and then its constants."""

    def __init__(
        self,
        function: Any,
        arguments: Mapping[str, Argument | list[Argument]],
        constants: Mapping[str, object],
        warps: int,
    ) -> None:
        self._function = function
        self._arguments = {n: arguments[n] for n in function.arg_names if n in arguments}
        self._constant_names = function.arg_names[len(self._arguments) :]
        self._constants = {**constants, "OVERLAP": False}
        self.constants = tuple(self._constants[name] for name in self._constant_names)
        self._warps = warps
        self._compiled: Any = None

    def compile(self, target: Any) -> Any:
        signature: dict[str, object] = {}
        paths: dict[tuple[int, ...], Argument] = {}
        for index, (name, argument) in enumerate(self._arguments.items()):
            if isinstance(argument, Argument):
                signature[name], paths[index,] = argument.type, argument
            else:
                signature[name] = tuple(member.type for member in argument)
                paths.update({(index, place): member for place, member in enumerate(argument)})
        signature.update(dict.fromkeys(self._constant_names, "constexpr"))
        hints = {
            path: [["tt.divisibility", argument.multiple_of]]
            for path, argument in paths.items()
            if argument.multiple_of > 1
        }
        # Penalties are specified as separate float32 operations, so nothing may be fused.
        options = {"num_warps": self._warps, "num_stages": 1, "enable_fp_fusion": False}
        constants = {name: self._constants[name] for name in self._constant_names}
        if "OVERLAP" in constants and target.backend == "cuda" and target.arch >= 90:
            constants["OVERLAP"] = options["launch_pdl"] = True
        if target.backend == "cuda" and self._warps >= 8:
            # Two programs on each multiprocessor take 256 rows in one wave.
            options["maxnreg"] = _PROCESSOR_REGISTERS // (2 * 32 * self._warps)
        source = _Source(self._function, signature, constants, hints)
        return triton.compile(source, target=target, options=options)

    def bind(self, programs: int) -> Callable[..., None]:
        """A function of the arguments, then `constants`, and the keyword `stream`.

        Pointers are whatever `address` returns.
        """
        if INTERPRETED:
            return functools.partial(self._interpret, programs)
        if self._compiled is None:
            self._compiled = self.compile(triton.runtime.driver.active.get_current_target())
        run: Callable[..., None] = self._compiled[programs, 1, 1]
        return run

    def launch(self, programs: int, stream: int, *arguments: object) -> None:
        self.bind(programs)(*arguments, *self.constants, stream=stream)

    def _interpret(self, programs: int, *arguments: object, stream: int) -> None:
        with np.errstate(all="ignore"):
            self._function[(programs,)](*arguments)


# Triton's launcher would ask the driver about a tensor's address. It takes a plain number as it is.
address: Callable[[Any], object] = torch.Tensor.detach if INTERPRETED else torch.Tensor.data_ptr
