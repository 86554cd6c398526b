"""Each compiled operation has its twin's bits, and is no further from float64 than torch's."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from atom_fast import _native
from atom_fast.invariance._operations import Function, apply, head_product
from atom_fast.reference import head
from atom_fast.reference import invariance as twin

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
dtypes, threads = st.sampled_from(DTYPES), st.sampled_from([1, 2, 3])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
FUNCTIONS = {
    Function.SILU: (twin.silu, functional.silu),
    Function.GELU: (twin.gelu, functional.gelu),
    Function.TANH_GELU: (twin.tanh_gelu, functools.partial(functional.gelu, approximate="tanh")),
    Function.QUICK_GELU: (twin.quick_gelu, lambda x: x * (1.702 * x).sigmoid()),
    Function.COS: (twin.cos, torch.cos),
    Function.SIN: (twin.sin, torch.sin),
}


def normal(*shape, dtype=torch.float32, seed=0):
    """With a stride beyond its width, and at an odd address."""
    generator = torch.Generator().manual_seed(seed + math.prod(shape))
    return torch.randn(*shape[:-1], shape[-1] + 3, generator=generator).to(dtype)[..., 1:-2]


def floats(tensor):
    return None if tensor is None else tensor.float().numpy()


def assert_bits(found, expected):
    expected = torch.from_numpy(np.asarray(expected)).to(found.dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_as_close_as_torch(found, operation, *inputs):
    exact = operation(*(each.double() for each in inputs))
    ours, theirs = ((each.double() - exact).square().mean() for each in (found, operation(*inputs)))
    # In 16 bits both round nearly every item correctly, and near-ties fall either way.
    assert ours <= theirs * (1 if found.dtype == torch.float32 else 1.0001)


@settings(max_examples=40)
@given(
    st.sampled_from([0, 1, 2, 3, 4, 5, 7, 13, 26, 64, 71]),
    st.sampled_from([1, 15, 16, 17, 64, 200, 301]),
    st.sampled_from([1, 7, 8, 33, 130]),
    st.tuples(dtypes, dtypes, st.none() | dtypes),
    threads,
)
def test_products(isa, rows, inputs, outputs, types, threads):
    hidden, weight = normal(rows, inputs, dtype=types[0]), normal(outputs, inputs, dtype=types[1])
    bias = types[2] and normal(outputs, dtype=types[2])
    expected = twin.linear(floats(hidden), floats(weight), floats(bias))
    both = _native.linear(hidden, (weight, bias, weight[-1:], None), False, 0, threads)
    assert both[0].dtype == weight.dtype
    assert_bits(both[0], expected)
    assert_bits(both[1], twin.linear(floats(hidden), floats(weight[-1:])))
    assert_bits(_native.linear(hidden, (weight.T, bias), True, 0, threads)[0], expected)
    assert_bits(head_product(hidden, weight, bias), expected)


@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_a_row_of_a_large_product_is_the_row_alone(isa, dtype, transposed):
    hidden, weight = normal(259, 4100, dtype=dtype), normal(37, 4100, dtype=dtype, seed=1)
    layer = (weight.T.contiguous() if transposed else weight), None
    (whole,) = _native.linear(hidden, layer, transposed, 0, 2)
    for row in (0, 131, 132, 258):
        assert torch.equal(whole[row], _native.linear(hidden[row], layer, transposed, 0, 1)[0])
    assert_bits(whole[-2:], twin.linear(floats(hidden[-2:]), floats(weight)))


@settings(max_examples=30)
@given(
    st.sampled_from([(1, 1), (2, 2), (2, 1), (6, 2), (5, 1)]),
    st.sampled_from([(1, 1), (1, 70), (3, 33), (9, 9)]),
    st.sampled_from([(4, 4), (20, 9), (64, 64)]),
    st.sampled_from(["none", "causal", "boolean", "added", "by head"]),
    st.sampled_from([None, 2.0]),
    dtypes,
    threads,
)
def test_attention(isa, heads, lengths, sizes, kind, softcap, dtype, threads):
    (count, key_heads), (queries, keys) = heads, lengths
    q = normal(2, queries, count, sizes[0], dtype=dtype).transpose(1, 2)
    k, v = (normal(2, key_heads, keys, size, dtype=dtype, seed=n) for n, size in enumerate(sizes))
    added = normal(2, count if kind == "by head" else 1, queries, keys, dtype=dtype)
    added[added < -0.5] = torch.finfo(dtype).min
    mask = {"none": None, "causal": None, "boolean": added > 0}.get(kind, added)
    if mask is None or kind == "boolean":
        seen = torch.ones_like(added, dtype=torch.bool) if mask is None else mask
        added = torch.where(seen.tril() if kind == "causal" else seen, 0, -math.inf)
    found = _native.attend(q, k, v, mask, kind == "causal", 0.3, softcap or 0, False, threads)
    for row, at, each in np.ndindex(found.shape[:3]):
        shared, shifts = (row, each * key_heads // count), added[row, each % added.shape[1], at]
        given = map(floats, (q[row, each, at], k[shared], v[shared], shifts))
        assert_bits(found[row, at, each], twin.attend(*given, 0.3, softcap))


def test_attention_shows_nan_unless_it_is_masked(isa):
    q, k, v = (normal(1, 1, 40, 8, seed=seed).clone() for seed in range(3))
    k[0, 0, 20, 3] = v[0, 0, 39, 0] = math.nan
    found = _native.attend(q, k, v, None, True, 1.0, 0.0, False, 1)[0, :, 0]
    assert found[:20].isfinite().all()
    assert found[20:].isnan().all()


@settings(max_examples=30)
@given(st.sampled_from([1, 8, 17, 64, 200]), st.booleans(), st.booleans(), st.booleans(), dtypes)
def test_norms(isa, width, has_weight, has_bias, centres, dtype):
    hidden = normal(2, 3, width, dtype=dtype).transpose(0, 1) + 3
    weight = normal(width, dtype=dtype) if has_weight else None
    bias, rest = normal(width, seed=1) if has_bias else None, (1e-5, float(has_bias), centres)
    found = _native.normalize(hidden, weight, bias, *rest, 2)
    for at in np.ndindex(3, 2):
        assert_bits(found[at], twin.normalize(*map(floats, (hidden[at], weight, bias)), *rest))


@each_dtype
@pytest.mark.parametrize(("size", "turned", "rows"), [(2, 2, 1), (20, 6, 2), (128, 128, 2)])
def test_rotation(isa, dtype, size, turned, rows):
    x = normal(2, 5, 3, size, dtype=dtype).transpose(1, 2)
    cos, sin = (normal(rows, 5, turned, dtype=dtype, seed=seed) for seed in (1, 2))
    expected = twin.rotate(floats(x), floats(cos[:, None]), floats(sin[:, None]))
    assert_bits(_native.rotate(x, cos, sin, 2), expected)


@each_dtype
@pytest.mark.parametrize("function", Function, ids=lambda each: each.name)
def test_functions(isa, dtype, function):
    x = (normal(70, 201) * 3).sinh().clamp(-6e4, 6e4).to(dtype)
    x[0, :4] = torch.tensor([0, 1e-40, math.nan, 6e4])
    of = FUNCTIONS[function][0] if function in FUNCTIONS else head.tanh
    assert_bits(apply(function, x), of(floats(x)))


@each_dtype
@pytest.mark.parametrize("other", DTYPES, ids=str)
def test_sums_and_products_of_items_are_torchs(isa, dtype, other):
    a, b = normal(3, 21, dtype=dtype), normal(3, 21, dtype=other, seed=1)
    torch.testing.assert_close(_native.combine(a, b, False, 1), a + b, rtol=0, atol=0)
    torch.testing.assert_close(_native.combine(a, b, True, 1), a * b, rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda each: each.name)
def test_functions_are_as_close_as_torchs(dtype, function):
    x = (normal(10_000) * (1e4 if function >= Function.COS else 4)).to(dtype)
    assert_as_close_as_torch(apply(function, x), FUNCTIONS[function][1], x)


@each_dtype
def test_norms_and_rotation_are_as_close_as_torchs(dtype):
    x, (w, b) = normal(1, 2, 40, 576, dtype=dtype) + 1, normal(2, 576, dtype=dtype)
    found = _native.normalize(x, w, b, 1e-5, 0.0, True, 1)
    assert_as_close_as_torch(found, lambda x, w, b: functional.layer_norm(x, [576], w, b), x, w, b)
    found = _native.normalize(x, w, None, 1e-5, 0.0, False, 1)
    assert_as_close_as_torch(found, lambda x, w: functional.rms_norm(x, [576], w, 1e-5), x, w)

    def rotated(x, cos, sin):
        return x * cos + torch.cat([-x[..., 288:], x[..., :288]], -1) * sin

    cos, sin = normal(2, 1, 40, 576, dtype=dtype, seed=1)
    assert_as_close_as_torch(_native.rotate(x, cos, sin, 1), rotated, x, cos, sin)


@each_dtype
def test_products_and_attention_are_as_close_as_torchs(dtype):
    x, w = normal(64, 1536, dtype=dtype), normal(256, 1536, dtype=dtype, seed=1)
    assert_as_close_as_torch(_native.linear(x, (w, None), False, 0, 1)[0], functional.linear, x, w)
    q, k, v = (normal(1, 2, 300, 64, dtype=dtype, seed=seed) for seed in range(3))
    found = _native.attend(q, k, v, None, True, 1 / 8, 0.0, False, 1).transpose(1, 2)
    theirs = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    assert_as_close_as_torch(found, theirs, q, k, v)


def test_flushing_subnormals_changes_nothing():
    x, w = normal(4, 16) * 1e-20, normal(8, 16) * 1e-20
    expected = twin.linear(floats(x), floats(w))
    torch.set_flush_denormal(True)
    try:
        (found,) = _native.linear(x, (w, None), False, 0, 1)
    finally:
        torch.set_flush_denormal(False)
    assert found.any()
    assert_bits(found, expected)


X = torch.zeros(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _native.linear(X, (torch.zeros(4, 5), None), False, 0, 1), "as wide as"),
        (lambda: _native.linear(X, (torch.zeros(5, 4), torch.zeros(4)), False, 0, 1), "a bias"),
        (lambda: head_product(X, torch.zeros(4, 5), None), "as wide as"),
        (lambda: head_product(X, torch.zeros(5, 4), torch.zeros(4)), "a bias"),
        (lambda: head_product(X, torch.zeros(5, 4, device="meta"), None), "CPU"),
        (lambda: _native.attend(X, X, X[:, :, :2], None, True, 1, 0, False, 1), "values that fit"),
        (lambda: _native.attend(X, X, X, X[..., :2], True, 1, 0, False, 1), "a mask that fits"),
        (lambda: _native.rotate(X, X[0], X[0], 1), "a position for each"),
        (lambda: _native.normalize(X, torch.zeros(3), None, 1, 0, False, 1), "each column"),
        (lambda: _native.combine(X, X[0, 0], False, 1), "one shape"),
        (lambda: apply(Function.SILU, X.double()), "not torch.float64"),
        (lambda: apply(Function.SILU, X[None]), "1 to 4 dimensions"),
        (lambda: apply(Function.SILU, [1.0]), "a tensor"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
