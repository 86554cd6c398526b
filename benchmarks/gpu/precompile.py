"""Fills Triton's cache with every setting of the sweep, on all cores."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import triton

from atom_fast.kernels import variants

Change = dict[str, int]


def sweep_changes() -> dict[str, Change]:
    """Each power of two in `Tiles`, halved and doubled. Warps come first, as they matter most."""
    defaults = dataclasses.asdict(variants.Tiles())
    return {
        f"{name}={changed}": {name: changed}
        for name, value in sorted(defaults.items(), key=lambda item: "warps" not in item[0])
        if type(value) is int and value > 0 and value.bit_count() == 1
        for changed in (value // 2, value * 2)
        if changed
    }


def compile_kernel(target: Any, change: Change, at: int) -> None:
    # The case that needs this kernel meets the same error, and records it.
    with contextlib.suppress(Exception):
        variants.variant(torch.bfloat16, True, variants.Tiles(**change), None)[at].compile(target)


def main() -> None:
    target = triton.runtime.driver.active.get_current_target()
    kernels = len(variants.variant(torch.bfloat16, True, variants.Tiles(), None))
    jobs = itertools.product([target], sweep_changes().values(), range(kernels))
    # The workers never touch CUDA, so a fork is safe, and it spares each the import of torch.
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        list(pool.map(compile_kernel, *zip(*jobs, strict=True)))


if __name__ == "__main__":
    main()
