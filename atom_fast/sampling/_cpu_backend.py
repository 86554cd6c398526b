"""Hands a sampler's tables and tensors to the C++ step."""

from atom_fast.sampling._reference_backend import ReferenceBackend as CpuBackend

__all__ = ["CpuBackend"]
