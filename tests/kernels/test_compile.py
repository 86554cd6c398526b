"""The interpreter takes code that the compiler refuses, and hides how a GPU would round."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.kernel_resources import programs_per_processor


@functools.cache
def compiled_for(arch):
    command = ["-m", "benchmarks.kernel_resources", "--json", "--jobs=1", f"--arch={arch}"]
    result = subprocess.run(
        [sys.executable, *command],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("arch", [80, 90])
def test_every_variant_compiles_well(arch, dtype):
    variants = [each for each in compiled_for(arch) if each["dtype"] == dtype]
    found = {(each["kernel"], each["aligned"]): each for each in variants}
    assert len(found) == 32
    assert {name: each["spilled_bytes"] for name, each in found.items()} == dict.fromkeys(found, 0)
    assert min(each["programs_per_processor"] for each in variants) >= 2

    # Only the logits are loaded as vectors in the full passes.
    for name in ("scan", "weigh_nats", "weigh", "differentiate"):
        assert "ld.global.v4.b32" in found[name, True]["instructions"]
        assert "ld.global.v4.b32" not in found[name, False]["instructions"]
    assert "st.global.v4.b32" in found["differentiate", True]["instructions"]

    for aligned in (True, False):
        arithmetic = {
            instruction
            for instruction in found["prepare", aligned]["instructions"]
            if instruction.startswith(("add", "sub", "mul", "div", "fma", "mad", "rcp"))
            and ".f32" in instruction
        }
        # An explicit rounding mode also forbids the assembler to fuse.
        assert arithmetic == {"add.rn.f32", "sub.rn.f32", "mul.rn.f32", "div.rn.f32"}


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "shared_bytes", "expected"),
    [
        (90, 8, 128, 0, 2),
        (90, 8, 129, 0, 1),
        (90, 4, 73, 0, 6),  # As 80 registers.
        (90, 1, 96, 0, 20),  # Five warps for each scheduler.
        (90, 16, 16, 0, 4),
        (90, 1, 16, 0, 32),
        (80, 4, 32, 82 * 1024, 1),
        (90, 4, 32, 82 * 1024, 2),
        (75, 4, 32, 0, None),
    ],
)
def test_programs_per_processor(arch, warps, registers, shared_bytes, expected):
    assert programs_per_processor(arch, warps, registers, shared_bytes) == expected
