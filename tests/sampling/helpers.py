"""A backend under test, and inputs for it."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from atom_fast import Sampler, sample
from atom_fast._base.bitmask import WORD, words_for

INF = float("inf")
NAN = float("nan")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    @property
    def fast(self):
        return self.name != "reference" and not self.interpreted

    def size(self, *, fast, slow, interpreted=None):
        """The reference sorts each row, and the interpreter is hundreds of times slower still."""
        if self.fast:
            return fast
        return interpreted if self.interpreted and interpreted is not None else slow

    def skip_if_interpreted(self):
        if self.interpreted:
            pytest.skip("too many draws for the interpreter")

    def tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def indices(self, values):
        return self.tensor(values, torch.int64)

    def bitmask(self, allowed_by_row, vocab_size):
        return self.tensor(
            [bits(allowed, vocab_size).tolist() for allowed in allowed_by_row], torch.int32
        )

    def sampler(self, params, vocab_size, **options):
        """Strict unless told otherwise, so that a test reads the same on a CPU and a GPU."""
        options.setdefault("strict", True)
        return Sampler(params, vocab_size, device=self.device, backend=self.name, **options)

    def sample(self, logits, params, **options):
        if not isinstance(logits, torch.Tensor):
            logits = self.tensor(logits)
        return sample(logits, params, backend=self.name, **options).tolist()

    def probabilities(self, row, params, *, history=(), bitmask=None, dtype=torch.float32):
        """The distribution of one row of logits."""
        sampler = self.sampler(params, len(row))
        sampler.reset(0, history=history)
        return sampler.probabilities(self.tensor(row, dtype)[None], bitmask)[0].cpu().numpy()

    def kept(self, row, params, **options):
        return np.flatnonzero(self.probabilities(row, params, **options)).tolist()


REFERENCE = Backend("reference", "cpu")


def bits(allowed, vocab_size):
    flags = np.zeros(words_for(vocab_size) * WORD, np.bool_)
    flags[list(allowed)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def scrambled(rows, vocab_size, salt=0):
    """float32 logits in [-4, 4), from integer arithmetic alone, so they are the same everywhere."""
    mixed = np.arange(rows * vocab_size, dtype=np.uint64) + np.uint64((salt << 32) + 1)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(32)
    steps = (mixed >> np.uint64(44)).astype(np.float32)
    return torch.from_numpy(steps / np.float32(2**17) - np.float32(4)).reshape(rows, vocab_size)


def softmax(scores):
    weights = np.exp(np.asarray(scores, np.float64) - np.max(scores))
    return weights / weights.sum()


def assert_distribution(found, expected):
    """A float32 exponent of 100 carries an error of about 1e-5; below 1e-30 weights may flush."""
    expected = np.asarray(expected, np.float64)
    assert not np.asarray(found)[expected == 0].any()
    np.testing.assert_allclose(found, expected, rtol=3e-5, atol=1e-30)


def decode(sampler, logits, steps):
    """Tokens as `[step][row]`."""
    return torch.stack([sampler.step(logits) for _ in range(steps)]).tolist()


def saved(sampler, field):
    return [row[field] for row in sampler.state_dict()["rows"]]
