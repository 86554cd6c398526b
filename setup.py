"""Builds the extension. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

if sys.platform == "win32":
    sys.exit("atom_fast needs Linux or macOS. On Windows, install it inside WSL.")


def native_files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


ParallelCompile("ATOM_FAST_BUILD_JOBS").install()

extension = Pybind11Extension(
    "atom_fast._native",
    sources=native_files("*.cpp"),
    depends=native_files("*.h", "*.inl"),
    include_dirs=["csrc"],
    cxx_std=17,
    # A fused multiply-add rounds once where the formats round twice.
    extra_compile_args=["-O3", "-ffp-contract=off", "-pthread", "-Wall", "-Wno-psabi"],
    extra_link_args=["-pthread"],
)

# The Makefile sets this for pip, and compiles the extension itself while pip fetches the rest.
setup(ext_modules=[] if os.environ.get("ATOM_FAST_SKIP_EXTENSION") else [extension])
