"""The log-probabilities and entropy that go with one row's token, in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast._contract.params import SamplingParams
from atom_fast._contract.request import Mode
from atom_fast.reference import sampler


class Ranking(NamedTuple):
    """A distribution's support, best first and lower id first on ties."""

    tokens: NDArray[np.intp]
    logprobs: NDArray[np.float64]

    def logprob(self, token: int) -> float:
        return float(self.logprobs[self.tokens == token].max(initial=-math.inf))

    def entropy(self) -> float:
        return float(np.exp(self.logprobs) @ -self.logprobs)


def ranking(
    mode: Mode,
    logits: NDArray[np.float32],
    params: SamplingParams,
    history: Sequence[int] = (),
    step: int = 0,
    bitmask: NDArray[np.int32] | None = None,
) -> Ranking | None:
    """None if the logits have no softmax. A processed row raises as `probabilities` does."""
    if mode != Mode.PROCESSED:
        if not np.isfinite(logits.max()):
            return None
        scores = logits
        tokens = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)]
    elif (forced := sampler.forced_token(params, history, step)) is not None:
        return Ranking(np.array([forced]), np.zeros(1))
    else:
        scores = sampler.masked_scores(logits, params, history, step, bitmask)
        tokens, _ = sampler.kept_tokens(scores, params)
        if sampler.uses_xtc(params):
            logprobs = sampler.xtc_logprobs(scores[tokens], params)
            order = np.lexsort((tokens, -logprobs))[: np.count_nonzero(logprobs > -np.inf)]
            return Ranking(tokens[order], logprobs[order])

    temperature = 1 if mode == Mode.RAW else float(np.float32(params.temperature)) or 1
    ranked = scores[tokens].astype(np.float64)
    gaps = (ranked - ranked[0]) / temperature
    return Ranking(tokens, gaps - math.log(np.exp(gaps).sum()))
