from ._kept_logprobs import kept_logprobs as kept_logprobs
from ._nats import token_nats as token_nats
from ._new_tokens import new_tokens as new_tokens
from ._new_tokens import sign_code as sign_code
from ._phrases import count_phrases as count_phrases
from ._phrases import merge_phrases as merge_phrases
from ._score import Score as Score
from ._score import score as score
from ._token_logprobs import TokenLogprobs as TokenLogprobs
from ._token_logprobs import token_logprobs as token_logprobs
from ._tokenizer import MergingTokenizer as MergingTokenizer

# isort: split
# For the rest of the package, and not public.
from ._new_tokens import pieces_of as pieces_of
from ._texts import lossless_ids as lossless_ids
