"""Runs this package's code in a process whose `atom_fast` is that of a given tree."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


class Side:
    """Triton decides on import whether it interprets, so each of the two modules has a process."""

    def __init__(self, tree: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pools = {
            module: ProcessPoolExecutor(1, spawn, _enter, (tree, module == "interpreted"))
            for module in ("interpreted", "stubbed")
        }

    def call(self, module: str, function: str, *arguments: object) -> Any:
        return self._pools[module].submit(_call, module, function, *arguments).result()


def _enter(tree: Path, interpreted: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))
    os.environ["OMP_NUM_THREADS"] = "1"
    # Only for this import, so that `benchmarks` and `tests` stay those of the working tree.
    sys.path.insert(0, str(tree))
    package = importlib.import_module("atom_fast")
    del sys.path[0]
    if Path(package.__file__).parents[1] != tree:
        raise ImportError(f"atom_fast came from {package.__file__}, and not from {tree}")
    if interpreted:
        importlib.import_module("tests.interpreter").skip_idle_work()


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
