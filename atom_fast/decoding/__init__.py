"""Loops that drive a model, and edits to it."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.decoding._generate import Completion, generate, generate_stream
    from atom_fast.decoding._interventions import Intervention
    from atom_fast.decoding._logits_processor import SamplerLogitsProcessor
    from atom_fast.decoding._rows import Delta
    from atom_fast.decoding._surgery import generate_with_surgery

__all__ = [
    "Completion",
    "Delta",
    "Intervention",
    "SamplerLogitsProcessor",
    "generate",
    "generate_stream",
    "generate_with_surgery",
]

__getattr__ = lazy_exports(
    __name__,
    {
        **dict.fromkeys(("Completion", "generate", "generate_stream"), "_generate"),
        "Delta": "_rows",
        "Intervention": "_interventions",
        "SamplerLogitsProcessor": "_logits_processor",
        "generate_with_surgery": "_surgery",
    },
)
