"""One sampling step on one row, stage by stage."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.bitmask import WORD
from atom_fast._base.errors import Status
from atom_fast._contract.packing import NUCLEUS_SLACK
from atom_fast._contract.params import SamplingParams
from atom_fast.reference import dry, noise, thinking


class RowFailure(ValueError):
    def __init__(self, code: Status) -> None:
        super().__init__(code.name)
        self.code = code


def probabilities(
    logits: NDArray[np.float32],
    params: SamplingParams,
    history: Sequence[int] = (),
    step: int = 0,
    bitmask: NDArray[np.int32] | None = None,
) -> NDArray[np.float64]:
    """The distribution that the row draws from. Raises RowFailure if there is none."""
    result = np.zeros(len(logits))
    if (forced := forced_token(params, history, step)) is not None:
        result[forced] = 1
        return result

    scores = masked_scores(logits, params, history, step, bitmask)
    tokens, weights = kept_tokens(scores, params)
    if uses_xtc(params):
        weights = np.exp(xtc_logprobs(scores[tokens], params))
    result[tokens] = weights / weights.sum()
    return result


def forced_token(params: SamplingParams, history: Sequence[int], step: int) -> int | None:
    forced = dict(params.forced)
    return forced[step] if step in forced else thinking.closing_token(params, list(history), step)


def masked_scores(
    logits: NDArray[np.float32],
    params: SamplingParams,
    history: Sequence[int],
    step: int,
    bitmask: NDArray[np.int32] | None,
) -> NDArray[np.float32]:
    """What the filters rank, with -inf for a masked token. Raises RowFailure if they cannot."""
    scores = penalized_scores(logits, params, history, step)
    scores[~allowed_tokens(len(logits), params, list(history), step, bitmask)] = -np.inf
    if not (scores < np.inf).all():
        raise RowFailure(Status.NOT_FINITE)
    if (scores == -np.inf).all():
        raise RowFailure(Status.NO_ALLOWED_TOKEN)
    return scores


def penalized_scores(
    logits: NDArray[np.float32], params: SamplingParams, history: Sequence[int], step: int = 0
) -> NDArray[np.float32]:
    """The bias, the penalties and DRY: each a single float32 operation."""
    scores = logits.astype(np.float32)
    repetition = np.float32(params.repetition_penalty)
    seen = history[-params.penalty_window :] if params.penalty_window else history
    counts = Counter(seen[max(len(seen) - step, 0) :] if params.dialect == "vllm" else seen)
    with np.errstate(all="ignore"):
        for token, bias in params.logit_bias:
            scores[token] += np.float32(bias)
        for token in set(seen):
            score = scores[token]
            scores[token] = score / repetition if score > 0 else score * repetition
        for token, count in counts.items():
            scores[token] -= np.float32(params.frequency_penalty) * np.float32(count)
            scores[token] -= np.float32(params.presence_penalty)
        for token, loss in dry.losses(params, list(history)).items():
            scores[token] -= loss
    return scores


def allowed_tokens(
    vocab_size: int,
    params: SamplingParams,
    history: list[int],
    step: int,
    bitmask: NDArray[np.int32] | None,
) -> NDArray[np.bool_]:
    allowed = np.ones(vocab_size, np.bool_)
    if bitmask is not None:
        bits = ((bitmask[:, None] >> np.arange(WORD)) & 1).ravel()[:vocab_size]
        allowed[: len(bits)] = bits
        allowed[len(bits) :] = False
    if params.allowed_tokens is not None:
        allowed &= np.isin(np.arange(vocab_size), params.allowed_tokens)
    for first, last in params.mask_ranges:
        allowed[first : last + 1] = False
    allowed[[token for token, bias in params.logit_bias if bias == -math.inf]] = False
    if params.ban_window:
        allowed[history[-params.ban_window :]] = False
    if step < params.min_tokens:
        allowed[list(params.stop_tokens)] = False

    seen = history[max(len(history) - step, 0) :] if params.dialect == "vllm" else history
    phrases = [list(word) for word in params.bad_words if len(word) <= len(seen) + 1]
    if size := params.no_repeat_ngram:
        phrases += [history[start : start + size] for start in range(len(history) - size + 1)]
    for *opening, last in phrases:
        if not opening or history[-len(opening) :] == opening:
            allowed[last] = False
    return allowed


def kept_tokens(
    scores: NDArray[np.float32], params: SamplingParams
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens left by the filters, best first, and their weights before XTC."""
    temperature, top_p, min_p = (
        float(np.float32(value)) for value in (params.temperature, params.top_p, params.min_p)
    )
    tokens = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)]
    if temperature == 0:
        return tokens[:1], np.ones(1)
    if sigmas := float(np.float32(params.top_n_sigma)):
        allowed = scores[tokens].astype(np.float64)
        tokens = tokens[allowed >= allowed[0] - sigmas * allowed.std()]
    if params.top_k > 0:
        tokens = tokens[: params.top_k]

    ranked = scores[tokens].astype(np.float64)
    judging_temperature = 1 if params.dialect == "llama.cpp" else temperature
    count = len(tokens)
    if min_p > 0:
        # weight >= min_p, asked of the scores, where every backend rounds alike.
        count = int(np.sum(ranked >= ranked[0] + judging_temperature * math.log(min_p)))
    if top_p < 1:
        judged = ranked[:count] if params.dialect == "vllm" else ranked
        mass = np.cumsum(np.exp((judged - ranked[0]) / judging_temperature))
        count = min(count, int(np.argmax(mass >= top_p * NUCLEUS_SLACK * mass[-1])) + 1)
    return tokens[:count], np.exp((ranked[:count] - ranked[0]) / temperature)


def uses_xtc(params: SamplingParams) -> bool:
    return bool(np.float32(params.xtc_probability) > 0)


@np.errstate(divide="ignore")
def xtc_logprobs(kept: NDArray[np.float32], params: SamplingParams) -> NDArray[np.float64]:
    """For the kept scores, best first: a mixture of them all, and of all but the top choices."""
    temperature, chance, threshold = (
        float(np.float32(value))
        for value in (params.temperature, params.xtc_probability, params.xtc_threshold)
    )
    ranked = kept.astype(np.float64)
    judged = np.exp(_log_softmax(ranked, 1 if params.dialect == "llama.cpp" else temperature))
    top_choices = max(int(np.sum(judged >= threshold * NUCLEUS_SLACK)) - 1, 0)
    without = np.full(len(ranked), -np.inf)
    without[top_choices:] = _log_softmax(ranked[top_choices:], temperature)
    with_all = _log_softmax(ranked, temperature)
    return np.asarray(np.logaddexp(np.log(1 - chance) + with_all, np.log(chance) + without))


def _log_softmax(ranked: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    gaps = (ranked - ranked[0]) / temperature
    return np.asarray(gaps - math.log(np.exp(gaps).sum()))


def draw(distribution: NDArray[np.float64], seed: int, stream: int, step: int) -> int:
    """Two races: among the words of 32 tokens, then among the winning word's tokens.

    Each runner gets an exponential wait, and the largest mass / wait wins, which happens in
    proportion to mass. A runner's wait does not depend on the others. So, unlike with an inverse
    CDF, rounding or one token more in the nucleus hardly ever changes the winner.
    """
    by_word = np.pad(distribution, (0, -len(distribution) % WORD)).reshape(-1, WORD)
    words = np.arange(len(by_word))
    word = np.argmax(by_word.sum(axis=1) / noise.waits(2 * words, seed, stream, step))
    tokens = word * WORD + np.arange(WORD)
    return int(tokens[np.argmax(by_word[word] / noise.waits(2 * tokens + 1, seed, stream, step))])
