"""Compiles a kernel for a stated signature, and launches it with little work on the host.

Triton's usual launch inspects every argument and compiles again when a size becomes 1 or a
multiple of 16. Here the signature is fixed beforehand, so new sizes never compile anything, and
the tests build for a GPU that they do not have exactly what a GPU would run.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.compiler import ASTSource

INTERPRETED: bool = triton.knobs.runtime.interpret


class Argument(NamedTuple):
    type: str
    multiple_of: int = 1  # in bytes for a pointer


class Kernel:
    def __init__(
        self,
        function: Any,
        arguments: Mapping[str, Argument],
        constants: Mapping[str, object],
        warps: int,
    ) -> None:
        self._function = function
        self._arguments = arguments
        self._constants = {n: constants[n] for n in function.arg_names if n in constants}
        self._trailing = tuple(self._constants.values())
        self._warps = warps
        self._compiled: Any = None

    def compile(self, target: Any = None) -> Any:
        names = self._function.arg_names
        arguments = [self._arguments[name] for name in names if name not in self._constants]
        types = [argument.type for argument in arguments] + ["constexpr"] * len(self._constants)
        hints = {
            (index,): [["tt.divisibility", argument.multiple_of]]
            for index, argument in enumerate(arguments)
            if argument.multiple_of > 1
        }
        signature = dict(zip(names, types, strict=True))
        source = ASTSource(self._function, signature, self._constants, hints)
        # Penalties are specified as separate float32 operations, so nothing may be fused.
        options = {"num_warps": self._warps, "num_stages": 1, "enable_fp_fusion": False}
        return triton.compile(source, target=target, options=options)

    def launch(self, programs: int, stream: int, *arguments: object) -> None:
        """Pointers are whatever `address` returns."""
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self._function[(programs,)](*arguments, *self._trailing)
            return
        if self._compiled is None:
            self._compiled = self.compile()
        self._compiled[programs, 1, 1](*arguments, *self._trailing, stream=stream)


# Given a tensor, Triton's launcher asks the driver about its address; given the address, it does not.
address: Callable[[Any], object] = (
    (lambda tensor: tensor.detach()) if INTERPRETED else (lambda tensor: tensor.data_ptr())
)
