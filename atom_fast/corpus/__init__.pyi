from ._build import build_corpus as build_corpus
from ._dataset import CorpusDataset as CorpusDataset
from ._lanes import CorpusLanes as CorpusLanes
from ._manifest import Manifest as Manifest
from ._manifest import Shard as Shard
from ._problems import CorpusError as CorpusError

# isort: split
# For the rest of the package, and not public.
from ._manifest import faults as faults
