"""A C++ byte-span atomizer and a fused, exact, seeded sampler."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

# Lets a source checkout find the extension of an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from atom_fast.atoms import (
        AtomBatch,
        AtomFractusTokenizer,
        Atomizer,
        AtomPacket,
        AtomTokenizer,
        Spans,
    )
    from atom_fast.corpus import CorpusDataset, CorpusError, Manifest, build_corpus
    from atom_fast.decoding import (
        Completion,
        Delta,
        Intervention,
        SamplerLogitsProcessor,
        generate,
        generate_stream,
        generate_with_surgery,
    )
    from atom_fast.grammar import Grammar, GrammarError, GrammarSampler, Vocabulary
    from atom_fast.sampling import Sampler, SamplingError, SamplingParams, sample
    from atom_fast.scoring import (
        Score,
        count_phrases,
        merge_phrases,
        new_tokens,
        score,
        sign_code,
        token_nats,
    )

# Names load on first use, so that code which needs no tensors does not wait for torch.
_HOMES = {
    "AtomBatch": "atoms",
    "AtomPacket": "atoms",
    "Atomizer": "atoms",
    "AtomFractusTokenizer": "atoms",
    "AtomTokenizer": "atoms",
    "Spans": "atoms",
    "CorpusDataset": "corpus",
    "CorpusError": "corpus",
    "Manifest": "corpus",
    "build_corpus": "corpus",
    "Sampler": "sampling",
    "SamplingError": "sampling",
    "SamplingParams": "sampling",
    "sample": "sampling",
    "Grammar": "grammar",
    "GrammarError": "grammar",
    "GrammarSampler": "grammar",
    "Vocabulary": "grammar",
    "Completion": "decoding",
    "Delta": "decoding",
    "Intervention": "decoding",
    "SamplerLogitsProcessor": "decoding",
    "generate": "decoding",
    "generate_stream": "decoding",
    "generate_with_surgery": "decoding",
    "Score": "scoring",
    "count_phrases": "scoring",
    "merge_phrases": "scoring",
    "new_tokens": "scoring",
    "score": "scoring",
    "sign_code": "scoring",
    "token_nats": "scoring",
}

__all__ = [
    "AtomBatch",
    "AtomFractusTokenizer",
    "AtomPacket",
    "AtomTokenizer",
    "Atomizer",
    "Completion",
    "CorpusDataset",
    "CorpusError",
    "Delta",
    "Grammar",
    "GrammarError",
    "GrammarSampler",
    "Intervention",
    "Manifest",
    "Sampler",
    "SamplerLogitsProcessor",
    "SamplingError",
    "SamplingParams",
    "Score",
    "Spans",
    "Vocabulary",
    "build_corpus",
    "count_phrases",
    "generate",
    "generate_stream",
    "generate_with_surgery",
    "merge_phrases",
    "new_tokens",
    "sample",
    "score",
    "sign_code",
    "token_nats",
]

_load_export = lazy_exports(__name__, _HOMES)


def __getattr__(name: str) -> object:
    if name == "reference":
        return importlib.import_module("atom_fast.reference")
    return _load_export(name)


def __dir__() -> list[str]:
    return [*__all__, "reference", "__version__"]
