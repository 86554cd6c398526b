"""What is added to a new token's logit."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import integer
from atom_fast.scoring._phrases import count_phrases
from atom_fast.scoring._texts import Texts, checked_texts

Prior = float | str | None
Floats = NDArray[np.float64]


def check_prior(prior: Prior) -> None:
    is_number = isinstance(prior, numbers.Real) and not isinstance(prior, bool)
    if not (prior is None or prior == "count" or (is_number and 0 <= float(prior) <= 1)):
        raise ValueError(f"prior must be None, 'count' or a quantile from 0 to 1, not {prior!r}")


def log_frequencies(
    sample: Texts | None,
    corpus_tokens: int | None,
    tokenizer: Any,
    phrases: list[list[int]],
    old_size: int,
) -> tuple[Floats, Floats]:
    """log((count + 1) / (corpus tokens + vocabulary size)) for the old tokens and for the new."""
    if sample is None:
        raise ValueError("this prior needs counts: give sample, texts like the model's corpus")
    counts = np.zeros(old_size + len(phrases))
    # The id between texts is in no phrase, so none is counted across two of them.
    texts = [
        np.append(adapted(tokenizer).text_ids(text), old_size)
        for _, text in checked_texts(sample, "sample")
    ]
    ids = np.concatenate(texts)
    counts[:old_size] = np.bincount(ids)[:old_size]
    counts[old_size:] = count_phrases(ids, phrases)
    seen = max(1, len(ids) - len(texts))
    total = seen if corpus_tokens is None else integer("corpus_tokens", corpus_tokens, 1, 2**62)
    if total < seen:
        raise ValueError(f"corpus_tokens is {total:,}, but the sample alone has {seen:,} tokens")
    priors = np.log((counts * (total / seen) + 1) / (total + len(counts)))
    return priors[:old_size], priors[old_size:]
