from .atomizer import Atomizer as Atomizer
from .grammar import Grammar as Grammar
from .nats import token_nats as token_nats
from .phrases import count_phrases as count_phrases
from .phrases import merge_phrases as merge_phrases
from .tokenizer import AtomTokenizer as AtomTokenizer
