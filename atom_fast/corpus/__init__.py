"""Files in, shards of the id stream out."""

from typing import TYPE_CHECKING

from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.corpus._build import build_corpus
    from atom_fast.corpus._dataset import CorpusDataset
    from atom_fast.corpus._errors import CorpusError
    from atom_fast.corpus._manifest import Manifest, Shard

__all__ = ["CorpusDataset", "CorpusError", "Manifest", "Shard", "build_corpus"]

__getattr__ = lazy_exports(
    __name__,
    {
        "CorpusDataset": "_dataset",
        "CorpusError": "_errors",
        "Manifest": "_manifest",
        "Shard": "_manifest",
        "build_corpus": "_build",
    },
)
