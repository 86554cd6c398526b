"""The logits that the sampler's benchmarks draw from."""

import functools
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

KINDS = ("real", "peaked", "flat", "zipf")

_CACHE = Path(__file__).parents[1] / ".cache" / "distilgpt2-logits.npy"
_PASSAGES = 16
_PASSAGE_TOKENS = 128
_POSITIONS_A_PASSAGE = 32


class ModelUnavailable(RuntimeError):
    """The model is not on this machine and cannot be fetched."""


def make_logits(kind: str, rows: int, vocab_size: int, seed: int = 0) -> torch.Tensor:
    """float32 `[rows, vocab_size]` on the CPU. Another seed gives other rows.

    "real" is distilgpt2 reading English: see `_real`. "flat" is standard normal, so a nucleus is
    most of the vocabulary. "peaked" is the same with about 99% of the mass on one token.
    "zipf" stands in for "real" where the model cannot be had: a power law, in random order.
    """
    generator = torch.Generator().manual_seed(seed)
    if kind == "real":
        return _real(rows, vocab_size, generator)
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")
    if kind == "zipf":
        ranks = torch.rand(rows, vocab_size, generator=generator).argsort(1) + 1
        return -1.3 * ranks.float().log()
    logits = torch.randn(rows, vocab_size, generator=generator)
    if kind == "peaked":
        peaks = torch.randint(vocab_size, (rows, 1), generator=generator)
        logits.scatter_(1, peaks, logits.logsumexp(1, keepdim=True) + math.log(99))
    return logits


def has_real_logits() -> bool:
    """Whether "real" needs no download."""
    return _CACHE.exists()


def load_model():
    """The model and its tokenizer. Raises ModelUnavailable."""
    try:
        from atom_fast._adapters import hub

        try:
            return hub.load_model()
        except hub.HubUnreachable as error:
            raise ModelUnavailable(f"{hub.MODEL} cannot be fetched: {error}") from error
    except ImportError as error:
        raise ModelUnavailable(f"the model cannot be loaded: {error}") from error


def passages(tokenizer, count: int, length: int) -> torch.Tensor:
    """int64 `[count, length]`: the openings of the longest topics in Python's own manual."""
    longest = sorted(set(topics.values()), key=lambda text: (-len(text), text))[:count]
    texts = [" ".join(filter(_is_prose, text.split())) for text in longest]
    return tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids


def _is_prose(word: str) -> bool:
    return any(character.isalnum() for character in word)


def _real(rows: int, vocab_size: int, generator: torch.Generator) -> torch.Tensor:
    """Rows from 512 positions, without repeats until those run out, fitted to the vocabulary."""
    stored = _stored_logits()
    order = torch.randperm(len(stored), generator=generator)
    logits = torch.from_numpy(stored[order[torch.arange(rows) % len(stored)].numpy()]).float()
    if vocab_size > logits.shape[1]:
        logits = _widened(logits, vocab_size, generator)
    elif vocab_size < logits.shape[1]:
        logits = _folded(logits, vocab_size)
    # Noise the size of float16's rounding parts the ties that storing and resampling made.
    return logits.mul_(
        torch.empty_like(logits).uniform_(1 - 2**-11, 1 + 2**-11, generator=generator)
    )


def _widened(logits: torch.Tensor, vocab_size: int, generator: torch.Generator) -> torch.Tensor:
    """Spreads the real tokens evenly among new ones resampled from the row's own lower half.

    That half holds next to no mass, so the head and the nucleus stay as they were.
    """
    width = logits.shape[1]
    lower_half = logits.topk(width // 2, largest=False, sorted=False).values
    wide = lower_half[:, torch.randint(width // 2, (vocab_size,), generator=generator)]
    wide[:, torch.arange(width) * vocab_size // width] = logits
    return wide


def _folded(logits: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Gives token t the mass of all real tokens that equal t modulo the vocabulary size."""
    padded = torch.nn.functional.pad(logits, (0, -logits.shape[1] % vocab_size), value=-math.inf)
    return padded.unflatten(1, (-1, vocab_size)).logsumexp(1)


@functools.cache
def _stored_logits() -> np.ndarray:
    if not _CACHE.exists():
        logits = _model_logits()
        _CACHE.parent.mkdir(exist_ok=True)
        unfinished = _CACHE.with_suffix(".part.npy")
        np.save(unfinished, logits)
        unfinished.replace(_CACHE)
    return np.load(_CACHE)


@torch.inference_mode()
def _model_logits() -> np.ndarray:
    model, tokenizer = load_model()
    ids = passages(tokenizer, _PASSAGES, _PASSAGE_TOKENS)
    logits = model(ids, logits_to_keep=_POSITIONS_A_PASSAGE).logits.flatten(0, 1)
    # GPT-2's logits lie near -80, where half precision is coarse. A shift changes no probability.
    return (logits - logits.median(1, keepdim=True).values).half().numpy()
