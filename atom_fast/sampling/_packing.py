"""Turns `SamplingParams` into the header, entries and fixed mask that the fast paths read."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from atom_fast._rows import HEADER, WORD, words_for
from atom_fast.reference.sampler import NUCLEUS_SLACK
from atom_fast.sampling._params import SamplingParams
from atom_fast.sampling._values import MAX_ENTRIES, MAX_HISTORY, integer

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class PackedParams(NamedTuple):
    header: NDArray[np.int64]  # with no history, step or key yet
    entries: NDArray[np.int32]  # [count, 2]
    permitted: NDArray[np.int32]  # [words]: a bit for each token that no fixed mask forbids


@functools.lru_cache(maxsize=64)
def pack(params: SamplingParams, vocab_size: int) -> PackedParams:
    """Raises ValueError if `params` names a token past the vocabulary."""
    _check_ids(params, vocab_size)
    permitted = _permitted(params, vocab_size)
    runs = _entry_runs(params)
    ends = np.cumsum([len(run) for run in runs])
    integer("the number of entries in the parameters", ends[-1], 0, MAX_ENTRIES)

    fields = {
        **_history_fields(params),
        **_filter_fields(params, vocab_size),
        **dict(zip(("bias_end", "forced_end", "stop_end", "bad_words_end"), ends, strict=True)),
        "has_permitted": not permitted[:vocab_size].all(),
    }
    header = np.zeros(1, HEADER)
    for name, value in fields.items():
        header[name] = value
    return PackedParams(
        header.view(np.int64),
        np.array([entry for run in runs for entry in run], np.int32).reshape(-1, 2),
        np.packbits(permitted, bitorder="little").view(np.int32),
    )


def _check_ids(params: SamplingParams, vocab_size: int) -> None:
    named = {
        "forced": [token for _, token in params.forced],
        "logit_bias": [token for token, _ in params.logit_bias],
        "mask_ranges": [last for _, last in params.mask_ranges],
        "bad_words": [max(word) for word in params.bad_words],
        "stop_tokens": list(params.stop_tokens),
    }
    for name, tokens in named.items():
        integer(f"a token id in {name}", max(tokens, default=0), 0, vocab_size - 1)


def _permitted(params: SamplingParams, vocab_size: int) -> NDArray[np.bool_]:
    permitted = np.zeros(words_for(vocab_size) * WORD, np.bool_)
    permitted[:vocab_size] = True
    for first, last in params.mask_ranges:
        permitted[first : last + 1] = False
    permitted[[token for token, bias in params.logit_bias if bias == -math.inf]] = False
    permitted[[word[0] for word in params.bad_words if len(word) == 1]] = False
    return permitted


def _entry_runs(params: SamplingParams) -> list[list[tuple[int, int]]]:
    return [
        [
            (token, int(np.float32(bias).view(np.int32)))
            for token, bias in params.logit_bias
            if bias != -math.inf
        ],
        list(params.forced),
        [(token, 0) for token in params.stop_tokens if params.min_tokens],
        [
            (token, len(word) if place == len(word) else 0)
            for word in params.bad_words
            if len(word) > 1
            for place, token in enumerate(word, 1)
        ],
    ]


def _history_fields(params: SamplingParams) -> dict[str, float]:
    penalties = {
        "repetition_penalty": _float32(params.repetition_penalty),
        "frequency_penalty": _float32(params.frequency_penalty),
        "presence_penalty": _float32(params.presence_penalty),
    }
    window = min(params.penalty_window or MAX_HISTORY, MAX_HISTORY)
    return {
        **penalties,
        "penalty_window": 0 if list(penalties.values()) == [1, 0, 0] else window,
        "ban_window": min(params.ban_window, MAX_HISTORY),
        "no_repeat_ngram": params.no_repeat_ngram,
        "min_tokens": params.min_tokens,
        "longest_bad_word": max(map(len, params.bad_words), default=0),
    }


def _filter_fields(params: SamplingParams, vocab_size: int) -> dict[str, float]:
    temperature, top_p, min_p = map(_float32, (params.temperature, params.top_p, params.min_p))
    if temperature == 0 or params.top_k == 1:
        return {"top_k": 1, "scale": 1.0, "nucleus": 1.0, "min_gap": -math.inf}
    return {
        "top_k": params.top_k if 0 < params.top_k < vocab_size else 0,
        # An infinite scale would make the best token's weight 0 * inf.
        "scale": _float32(min(math.log2(math.e) / temperature, _FLOAT32_MAX)),
        "nucleus": top_p * NUCLEUS_SLACK if top_p < 1 else 1.0,
        "min_gap": temperature * math.log(min_p) if min_p else -math.inf,
    }


def _float32(value: float) -> float:
    return float(np.float32(value))
