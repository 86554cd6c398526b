"""The fused sampler."""

from atom_fast.sampling._errors import SamplingError
from atom_fast.sampling._params import SamplingParams
from atom_fast.sampling._sample import sample
from atom_fast.sampling._sampler import Sampler

__all__ = ["Sampler", "SamplingError", "SamplingParams", "sample"]

# Pickles name a class by its module, and must outlive any rearranging of the private ones.
for _public in (Sampler, SamplingError, SamplingParams):
    _public.__module__ = __name__
