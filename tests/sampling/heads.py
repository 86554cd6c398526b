"""Output heads and hidden states for tests."""

import contextlib

import torch
from hypothesis import strategies as st

from atom_fast import OutputHead
from tests.sampling.helpers import DTYPES


def normal(*shape, seed=None):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed or sum(shape)))


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _outlier_columns(matrix):
    matrix[:, ::13] *= 300


def _shared_offset(matrix):
    matrix += 50 * matrix[0].clone()


def _duplicate_rows(matrix):
    matrix[:] = matrix[torch.arange(len(matrix)) % 7]


def _near_duplicates(matrix):
    matrix[:] = matrix[0] + 1e-6 * matrix


def _zero_rows(matrix):
    matrix[::3] = 0


def _uneven_rows(matrix):
    matrix *= 10.0 ** (torch.arange(len(matrix))[:, None] % 9 - 6)


def _few_values(matrix):
    matrix.round_()


FLAWS = [
    _outlier_columns,
    _shared_offset,
    _duplicate_rows,
    _near_duplicates,
    _zero_rows,
    _uneven_rows,
    _few_values,
]


@st.composite
def awkward_matrices(draw, rows, width):
    matrix = normal(rows, width, seed=draw(st.integers(1, 10**6)))
    for flaw in draw(st.lists(st.sampled_from(FLAWS), max_size=2)):
        flaw(matrix)
    size = draw(st.sampled_from([1, 1, 1, 0.02, 1e-8, 1e-22, 1e-41, 1e8, 1e19]))
    dtype = draw(st.sampled_from(DTYPES))
    most = torch.finfo(dtype).max
    return (matrix * size).clamp(-most, most).to(dtype)


@st.composite
def awkward_heads(draw, vocab_sizes=(1, 15, 33, 200)):
    """A head, and some hidden states for it."""
    vocab_size = draw(st.sampled_from(vocab_sizes))
    width = draw(st.sampled_from([64, 1, 3, 16, 50, 130]))
    weight = draw(awkward_matrices(vocab_size, width))
    bias = draw(st.none() | awkward_matrices(vocab_size, 1).map(torch.flatten))
    scale = draw(st.sampled_from([1, 0.0625, 7.3]))
    softcap = draw(st.sampled_from([None, None, 30, 0.5]))
    hidden = draw(awkward_matrices(draw(st.sampled_from([1, 2, 3, 7])), width))
    states = draw(st.sampled_from([None, hidden]) | awkward_matrices(5, width))
    return OutputHead._calibrated(weight, bias, scale, softcap, states), hidden
