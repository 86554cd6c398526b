"""Edits to a Hugging Face causal model, read from NeuronDump's JSON and applied with hooks."""

from atom_fast.decoding._interventions._active import Prepared, forbids_cache
from atom_fast.decoding._interventions._intervention import Intervention

__all__ = ["Intervention", "Prepared", "forbids_cache"]

# Pickles name a class by its module, and must outlive any rearranging of the private ones.
Intervention.__module__ = "atom_fast.decoding"
