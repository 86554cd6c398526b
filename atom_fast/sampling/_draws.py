"""What a step returns beside its tokens."""

from typing import NamedTuple

import torch

from atom_fast._base.pickles import PickledByName


class _Draws(NamedTuple):
    tokens: torch.Tensor
    logprobs: torch.Tensor
    entropy: torch.Tensor
    top_tokens: torch.Tensor
    top_logprobs: torch.Tensor


class Draws(PickledByName, _Draws):
    """A step's tokens, with figures in nats on each row's distribution. A named tuple.

    From `verify_with_logprobs`, each field has a second dimension of positions.

    Attributes:
        tokens: int64 `[n]`.
        logprobs: float32 `[n]`, of those tokens.
        entropy: float32 `[n]`.
        top_tokens: int64 `[n, top]`, best first, and the lower id first on a tie.
        top_logprobs: float32 `[n, top]`. Places past the support hold `fill_token` and -inf.
    """

    __slots__ = ()


class _Verified(NamedTuple):
    tokens: torch.Tensor
    counts: torch.Tensor


class Verified(PickledByName, _Verified):
    """The tokens that each row recorded in one `verify`. A named tuple.

    Attributes:
        tokens: int64 `[rows, n + 1]`, padded with `fill_token`.
        counts: int64 `[rows]`: the accepted drafts and one more token. A failed row counts the
            tokens before its failure, and a skipped row has 0.
    """

    __slots__ = ()
