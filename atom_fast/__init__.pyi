from . import reference as reference
from .atoms import AtomBatch as AtomBatch
from .atoms import AtomFractusTokenizer as AtomFractusTokenizer
from .atoms import Atomizer as Atomizer
from .atoms import AtomPacket as AtomPacket
from .atoms import AtomTokenizer as AtomTokenizer
from .atoms import Spans as Spans
from .corpus import CorpusDataset as CorpusDataset
from .corpus import CorpusError as CorpusError
from .corpus import Manifest as Manifest
from .corpus import Shard as Shard
from .corpus import build_corpus as build_corpus
from .decoding import Completion as Completion
from .decoding import Delta as Delta
from .decoding import SamplerLogitsProcessor as SamplerLogitsProcessor
from .decoding import TextStream as TextStream
from .decoding import custom_generate as custom_generate
from .decoding import generate as generate
from .decoding import generate_stream as generate_stream
from .decoding import generate_with_surgery as generate_with_surgery
from .grammar import Grammar as Grammar
from .grammar import GrammarError as GrammarError
from .grammar import GrammarProcessor as GrammarProcessor
from .grammar import GrammarSampler as GrammarSampler
from .grammar import Matcher as Matcher
from .grammar import Vocabulary as Vocabulary
from .interventions import Intervention as Intervention
from .sampling import Draws as Draws
from .sampling import Sampler as Sampler
from .sampling import SamplingError as SamplingError
from .sampling import SamplingParams as SamplingParams
from .sampling import Status as Status
from .sampling import Verified as Verified
from .sampling import sample as sample
from .scoring import MergingTokenizer as MergingTokenizer
from .scoring import Score as Score
from .scoring import TokenLogprobs as TokenLogprobs
from .scoring import count_phrases as count_phrases
from .scoring import merge_phrases as merge_phrases
from .scoring import new_tokens as new_tokens
from .scoring import score as score
from .scoring import sign_code as sign_code
from .scoring import token_logprobs as token_logprobs
from .scoring import token_nats as token_nats

__version__: str

def _unpickle_v1(name: str, *arguments: object) -> object: ...
