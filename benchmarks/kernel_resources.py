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

ARCHITECTURES = (80, 90)
DTYPES = ("float32", "float16", "bfloat16")
HOMES = {name: module for module in (variants, nats) for name in module.Variant._fields}


def inspect_kernel(name: str, arch: int, dtype: str, aligned: bool) -> dict[str, object]:
    home = HOMES[name]
    kernel = getattr(home.variant(getattr(torch, dtype), aligned, home.Tiles(), None), name)
    compiled = kernel.compile(GPUTarget("cuda", arch, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    amounts = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": name,
        "arch": arch,
        "dtype": dtype,
        "aligned": aligned,
        "registers": amounts["REG"],
        "spilled_bytes": amounts["STACK"] + amounts["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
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
    wanted = itertools.product(HOMES, options.arch, options.dtype, (True, False))
    with ProcessPoolExecutor(options.jobs) as pool:
        found = list(pool.map(inspect_kernel, *zip(*wanted, strict=True)))
    if options.json:
        print(json.dumps(found))
        return
    print(f"Triton {triton.__version__}, over all logit types, aligned or not:")
    for (name, arch), group in itertools.groupby(found, lambda row: (row["kernel"], row["arch"])):
        rows = list(group)
        registers = sorted(row["registers"] for row in rows)
        print(
            f"  {name:14} sm_{arch}  {registers[0]:3}-{registers[-1]:3} registers"
            f"  {max(row['spilled_bytes'] for row in rows)} bytes spilled"
            f"  {max(row['shared_bytes'] for row in rows):6} bytes shared"
        )


if __name__ == "__main__":
    main()
