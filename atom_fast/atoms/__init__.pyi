from ._atomizer import Atomizer as Atomizer
from ._batch import AtomBatch as AtomBatch
from ._batch import Spans as Spans
from ._packet import AtomPacket as AtomPacket
from ._tokenizer import AtomFractusTokenizer as AtomFractusTokenizer
from ._tokenizer import AtomTokenizer as AtomTokenizer
