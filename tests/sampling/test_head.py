"""`OutputHead.logits`, the bounds on them, and what a head refuses."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from atom_fast import OutputHead
from atom_fast._adapters.writes import typed
from atom_fast.reference import head as reference
from tests.sampling.heads import awkward_heads, normal, on_threads
from tests.sampling.helpers import DTYPES, INF, NAN


def expected(head, hidden):
    bias = None if head._bias is None else head._bias.float().numpy()
    arrays = hidden.float().numpy(), head._weight.float().numpy(), bias
    return reference.logits(*arrays, head._scale, head._softcap)


def assert_same_bits(found, wanted):
    found = found.numpy()
    assert np.array_equal(np.isnan(found), np.isnan(wanted))
    assert np.array_equal(*(each[~np.isnan(wanted)].view(np.int32) for each in (found, wanted)))


@settings(max_examples=40)
@given(awkward_heads())
def test_logits_have_the_references_bits(isa, case):
    head, hidden = case
    assert_same_bits(head.logits(hidden), expected(head, hidden))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_other_rows_change_no_bit(isa, dtype, threads):
    head, hidden = OutputHead(normal(1501, 88).to(dtype), normal(1501)), normal(19, 88)
    with on_threads(threads):
        assert_same_bits(head.logits(hidden), expected(head, hidden))
        assert torch.equal(head.logits(hidden[7:8]), head.logits(hidden)[7:8])


def test_flushing_subnormals_changes_no_bit(isa):
    head, hidden = OutputHead(normal(40, 24) * 1e-20), normal(2, 24) * 1e-20
    wanted = expected(head, hidden)
    torch.set_flush_denormal(True)
    try:
        found = head.logits(hidden)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(found, wanted)
    assert found.any()


def test_a_product_and_its_sum_round_once(isa):
    # In double the sum is exactly between two floats, and only what was lost says which is nearer.
    a, b, c = 1 + 2.0**-23, 2.0**-24 * (1 - 2.0**-23), 1 + 2.0**-23
    assert Fraction(a) * Fraction(b) < Fraction(2.0**-24)
    assert np.float32(a * b + c) != c
    weight, hidden = torch.zeros(1, 32), torch.zeros(1, 32)
    weight[0, ::16], hidden[0, ::16] = torch.tensor([c, a]), torch.tensor([1, b])
    head = OutputHead(weight)
    assert head.logits(hidden).item() == expected(head, hidden).item() == c


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_logits_are_the_models_formula(softcap):
    weight, bias, hidden = normal(300, 100), normal(300), normal(3, 100)
    wanted = (hidden.double() @ weight.double().T + bias) * 0.25
    wanted = wanted if softcap is None else (wanted / softcap).tanh() * softcap
    head = OutputHead(weight, bias, scale=0.25, softcap=softcap)
    for found in (head.logits(hidden), head._torch_logits(hidden)):
        torch.testing.assert_close(found, wanted.float(), rtol=0, atol=1e-5)


def test_tanh_is_as_close_as_the_bound_assumes():
    x = np.arange(0, np.float32(12).view(np.int32), 997, np.int32).view(np.float32)
    assert np.abs(reference.tanh(x) - np.tanh(x.astype(np.float64))).max() < 2.0**-20


def bounds_of(head, hidden, planes):
    bounds = torch.empty(len(hidden), len(head._weight))
    found = head._table.current().bounds(head._parts(), typed(hidden), bounds, planes)
    return bounds if found else None


@pytest.mark.parametrize("planes", [1, 2])
@settings(max_examples=80)
@given(awkward_heads())
def test_no_logit_passes_its_bound(isa, planes, case):
    head, hidden = case
    for state in (hidden, *hidden.split(1)):
        if (bounds := bounds_of(head, state, planes)) is not None:
            assert (head.logits(state) <= bounds).all()


@pytest.mark.parametrize("planes", [1, 2])
@pytest.mark.parametrize("size", [1e-10, 1, 1e10])
def test_the_bound_is_reached_by_a_state_along_the_rounding_error(isa, planes, size):
    """Cauchy-Schwarz is an equality here, so only the allowance for rounding is left."""
    whole = torch.randint(-100, 100, (1, 256), generator=torch.Generator().manual_seed(0)).float()
    whole[0, 0] = 127
    error = normal(1, 256).sign() * 0.4
    error[0, 0] = 0
    # Opposite rows have no mean, and with their rotations all columns have one spread.
    rows = torch.cat([(whole + error).roll(shift) for shift in range(256)]) * size
    head = OutputHead(torch.cat([rows, -rows]))
    gap = (bounds_of(head, error, planes) - head.logits(error))[0, 0] / size
    assert 0 <= gap < 0.01 * error.square().sum()


@pytest.mark.parametrize("value", [NAN, INF, 1e38])
def test_what_could_overflow_has_no_bound(value):
    weight, hidden = normal(50, 20), normal(1, 20)
    assert bounds_of(OutputHead(weight), hidden, 2) is not None
    assert bounds_of(OutputHead(weight), hidden.index_fill(1, torch.tensor(3), value), 2) is None
    weight[7, 3] = value
    assert bounds_of(OutputHead(weight), hidden, 2) is None


def test_views_are_read_as_their_copies():
    weight, bias, hidden = normal(200, 50)[::2, 3:40], normal(200)[::2], normal(37, 4).T
    found = OutputHead(weight, bias).logits(hidden)
    copies = OutputHead(weight.contiguous(), bias.contiguous())
    assert torch.equal(found, copies.logits(hidden.contiguous()))
    assert torch.equal(copies.logits(hidden[:1].expand(3, -1)), found[:1].expand(3, -1))
    assert copies.logits(hidden[:0]).shape == (0, 100)


def test_no_gradient_flows():
    layer = torch.nn.Linear(8, 20)
    hidden = normal(1, 8).requires_grad_()
    assert not OutputHead(layer.weight, layer.bias).logits(hidden).requires_grad


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda head: pickle.loads(pickle.dumps(head))])
def test_a_copy_has_weights_of_its_own(clone):
    weight, hidden = normal(30, 8), normal(2, 8)
    head = OutputHead(weight, normal(30), scale=2, softcap=5)
    before, other = head.logits(hidden), clone(head)
    weight.zero_()
    assert torch.equal(other.logits(hidden), before)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": [[1.0]]}, TypeError, "weight must be a torch tensor"),
        ({"weight": torch.ones(4, 3).double()}, TypeError, "not torch.float64"),
        ({"weight": torch.ones(4)}, ValueError, "2 dimensions"),
        ({"weight": torch.ones(0, 3)}, ValueError, "number of rows"),
        ({"weight": torch.ones(1, 3).expand(2**20 + 1, 3)}, ValueError, "number of rows"),
        ({"weight": torch.ones(1, 2**16 + 1)}, ValueError, "width"),
        ({"weight": torch.ones(3, 4).T}, ValueError, r"weight.contiguous\(\)"),
        ({"weight": torch.ones(4, 3, device="meta")}, ValueError, "holds no values"),
        ({"bias": torch.ones(3)}, ValueError, "bias has 3 values, but weight has 4 rows"),
        ({"bias": torch.ones(4, device="meta")}, ValueError, "bias is on meta"),
        ({"scale": 0}, ValueError, "scale must be above 0"),
        ({"scale": 1e-60}, ValueError, "scale must be above 0"),
        ({"scale": NAN}, ValueError, "scale"),
        ({"softcap": -1}, ValueError, "softcap must be above 0"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        OutputHead(**{"weight": torch.ones(4, 3), **arguments})


def test_the_widest_head_does_not_overflow_its_sums(isa):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 2**16).contiguous()
    head = OutputHead(signs)
    gaps = bounds_of(head, signs, 1) - head.logits(signs)
    assert ((gaps >= 0) & (gaps < 100)).all()
