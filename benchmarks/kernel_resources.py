"""Compiles the Triton kernels for a GPU, with or without one, and says what came out.

python -m benchmarks.kernel_resources [--arch 90] [--dtype bfloat16] [--json]
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import triton
from triton.backends.compiler import GPUTarget

from atom_fast.kernels import nats, variants
from atom_fast.kernels.launch import Kernel

ARCHITECTURES = (80, 90)
DTYPES = ("float32", "float16", "bfloat16")
_HOMES = {name: home for home in (variants, nats) for name in home.Variant._fields}

# A multiprocessor's limits, which but for shared memory are the same on sm_80 and sm_90.
_SHARED_BYTES = {80: 164 * 1024, 90: 228 * 1024}
_MOST_PROGRAMS, _MOST_WARPS = 32, 64
_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 16384


def programs_per_processor(arch: int, warps: int, registers: int, shared_bytes: int) -> int | None:
    """How many programs a multiprocessor holds at once, or None if its limits are not known here.

    `registers` are one thread's.
    """
    if arch not in _SHARED_BYTES:
        return None
    # A warp takes registers in blocks of 256, all from one scheduler.
    warp_registers = 256 * triton.cdiv(32 * registers, 256)
    most_warps = min(_SCHEDULERS * (_SCHEDULER_REGISTERS // warp_registers), _MOST_WARPS)
    # Shared memory comes in blocks of 128 bytes, and the driver adds 1 KiB to each program's.
    shared = 128 * triton.cdiv(shared_bytes, 128) + 1024
    return min(most_warps // warps, _SHARED_BYTES[arch] // shared, _MOST_PROGRAMS)


def inspect_kernel(name: str, arch: int, dtype: str, aligned: bool) -> dict[str, object]:
    home = _HOMES[name]
    kernel = getattr(home.variant(getattr(torch, dtype), aligned, home.Tiles(), None), name)
    return {**resources(kernel, arch), "kernel": name, "dtype": dtype, "aligned": aligned}


def resources(kernel: Kernel, arch: int) -> dict[str, object]:
    compiled = kernel.compile(GPUTarget("cuda", arch, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    amounts = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    warps, shared = compiled.metadata.num_warps, compiled.metadata.shared
    return {
        "kernel": compiled.name,
        "arch": arch,
        "threads": 32 * warps,
        "registers": amounts["REG"],
        "spilled_bytes": amounts["STACK"] + amounts["LOCAL"],
        "shared_bytes": shared,
        "programs_per_processor": programs_per_processor(arch, warps, amounts["REG"], shared),
        "instructions": _instructions(compiled.asm["ptx"]),
    }


def _instructions(ptx: str) -> list[str]:
    """Every distinct PTX instruction, such as `div.rn.f32`."""
    return sorted(set(re.findall(r"^\s+(?:@!?%\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s", ptx, re.M)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", default=ARCHITECTURES)
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=DTYPES)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    wanted = itertools.product(_HOMES, options.arch, options.dtype, (True, False))
    with ProcessPoolExecutor(options.jobs) as pool:
        found = list(pool.map(inspect_kernel, *zip(*wanted, strict=True)))
    if options.json:
        print(json.dumps(found))
        return
    print(f"Triton {triton.__version__}, over all logit types, aligned or not:")
    for (name, arch), group in itertools.groupby(found, lambda row: (row["kernel"], row["arch"])):
        rows = list(group)
        registers = sorted(row["registers"] for row in rows)
        fitting = [row["programs_per_processor"] for row in rows]
        print(
            f"  {name:14} sm_{arch}  {rows[0]['threads']:4} threads"
            f"  {registers[0]:3}-{registers[-1]:3} registers"
            f"  {max(row['spilled_bytes'] for row in rows)} bytes spilled"
            f"  {max(row['shared_bytes'] for row in rows):6} bytes shared"
            f"  {'?' if None in fitting else min(fitting):>2} per multiprocessor"
        )


if __name__ == "__main__":
    main()
