from ._build import build_corpus as build_corpus
from ._dataset import CorpusDataset as CorpusDataset
from ._errors import CorpusError as CorpusError
from ._manifest import Manifest as Manifest
from ._manifest import Shard as Shard

# isort: split
# For the rest of the package, and not public.
from ._verify import faults as faults
