import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from atom_fast.kernels.noise import Dice, waits, waits_from_bits
from atom_fast.reference import noise as reference


@triton.jit
def _from_bits(coarse, fine, out, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    high = tl.load(coarse + places).to(tl.uint32)
    tl.store(out + places, waits_from_bits(high, tl.load(fine + places).to(tl.uint32)))


@triton.jit
def _from_key(key, out, SIZE: tl.constexpr):
    dice = Dice(tl.load(key), tl.load(key + 1).to(tl.int32), tl.load(key + 2))
    tl.store(out + tl.arange(0, SIZE), waits(tl.arange(0, SIZE), dice))


def test_waits_match_at_every_size_of_uniform(triton_backend):
    edges = sorted({2**power - less for power in range(32) for less in (0, 1)} | {2**32 - 1})
    coarse, fine = zip(*itertools.product(edges, repeat=2), strict=True)
    out = triton_backend.tensor([0] * len(coarse))
    _from_bits[(1,)](triton_backend.indices(coarse), triton_backend.indices(fine), out, len(out))
    np.testing.assert_allclose(out.cpu(), reference.waits_from_bits(coarse, fine), rtol=2e-6)
    assert 1e-19 < out.min() < out.max() < 17


@pytest.mark.parametrize("key", [(0, 0, 0), (2**64 - 1, 8191, 2**40 + 5), (2**32, 1, 2**31)])
def test_every_part_of_the_key_reaches_the_generator(triton_backend, key):
    packed = torch.from_numpy(np.array(key, np.uint64).view(np.int64)).to(triton_backend.device)
    out = triton_backend.tensor([0] * 256)
    _from_key[(1,)](packed, out, len(out))
    np.testing.assert_allclose(out.cpu(), reference.waits(np.arange(256), *key), rtol=2e-6)
