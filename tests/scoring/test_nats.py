"""`token_nats` against its twin, and the twin against torch in float64."""

import math
import mmap

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast import _native, reference, token_nats
from tests.sampling.conftest import backend, fast_path  # noqa: F401
from tests.sampling.helpers import DTYPES, INF, NAN

# ruff: noqa: F811

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Each gives the same values in another layout.
LAYOUTS = {
    "contiguous": lambda logits: logits,
    "without the last position": lambda logits: F.pad(logits, (0, 0, 0, 1), value=NAN)[:, :-1],
    "inside longer rows": lambda logits: F.pad(logits, (1, 2), value=NAN)[..., 1:-2],
    "inside aligned rows": lambda logits: F.pad(logits, (0, 8 - logits.shape[-1] % 8), value=NAN)[
        ..., : logits.shape[-1]
    ],
    "reversed axes": lambda logits: logits.permute(2, 1, 0).contiguous().permute(2, 1, 0),
}


def nats_on(backend, logits, targets):
    logits = torch.as_tensor(logits).to(backend.device)
    return token_nats(logits, backend.indices(targets), backend=backend.name).cpu()


def assert_close(found, expected):
    """Within 1e-5: relative, or absolute below 1."""
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    assert (found.dtype, found.shape) == (torch.float32, expected.shape)
    scale = torch.where(expected.isfinite(), expected.abs().clamp(min=1), 1)
    torch.testing.assert_close(
        found.cpu() / scale, expected / scale, rtol=0, atol=1e-5, equal_nan=True
    )


def random_batch(shape, vocab_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(*shape, vocab_size, generator=generator)
    return logits, torch.randint(vocab_size, shape, generator=generator)


@st.composite
def batches(draw):
    shape = draw(st.tuples(st.integers(1, 2), st.integers(1, 3)))
    edges = st.sampled_from([1, 63, 64, 65, 2047, 2048, 2049, 4096, 4097, 8192])
    vocab_size = draw(edges | st.integers(1, 9000))
    logits, targets = random_batch(shape, vocab_size, draw(st.integers(0, 2**32)))
    logits *= draw(st.sampled_from([0.01, 1, 4, 100]))
    logits += draw(st.sampled_from([0, -80, 3e4]))
    logits += draw(st.sampled_from([0, 20, -20])) * torch.linspace(0, 1, vocab_size)
    start, length = draw(st.tuples(st.integers(0, vocab_size), st.integers(0, vocab_size)))
    logits[0, 0, start : start + length] = -INF
    if draw(st.booleans()):
        targets[-1] = logits[-1].argmax(-1)
    targets.view(-1)[draw(st.integers(0, 8)) :: 4] = -100
    return logits.to(draw(st.sampled_from(DTYPES))), targets


@settings(max_examples=30)
@given(batch=batches())
def test_the_twin_is_torch_in_float64(batch):
    logits, targets = batch
    expected = F.cross_entropy(logits.double().transpose(1, 2), targets, reduction="none")
    assert_close(reference.token_nats(logits, targets), expected)


@settings(max_examples=50)
@given(batch=batches(), layout=st.sampled_from(list(LAYOUTS)))
def test_agrees_with_the_twin(fast_path, batch, layout):
    logits, targets = batch
    found = nats_on(fast_path, LAYOUTS[layout](logits.to(fast_path.device)), targets)
    assert_close(found, reference.token_nats(logits, targets))


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_whatever_the_isa_threads_or_layout(isa, dtype):
    logits, targets = random_batch((3, 61), 9001)
    logits = logits.to(dtype)
    # Near 0, the result shows the last bits of the sum.
    logits.scatter_(-1, targets[..., None], 12)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        found = [token_nats(layout(logits), targets) for layout in LAYOUTS.values()]
        torch.set_num_threads(1)
        _native.set_isa(_native.available_isas()[0])
        expected = token_nats(logits, targets)
    finally:
        torch.set_num_threads(before)
    assert_close(expected, reference.token_nats(logits, targets))
    assert all(torch.equal(each, expected) for each in found)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_are_not_finite(backend, dtype):
    logits = torch.zeros(9, 4200, dtype=dtype)
    logits[0, 5] = logits[1, -1] = NAN
    logits[2, 77] = INF
    logits[3:7] = -INF
    logits[4, 1], logits[4, -1] = NAN, 0  # among nothing but -inf
    logits[5:7, -2:] = 0
    logits[7] = NAN
    found = nats_on(backend, logits, [0, 0, 0, 0, 4199, 4199, 0, -100, 0])
    assert_close(found, [NAN, NAN, NAN, NAN, NAN, math.log(2), INF, 0, math.log(4200)])


def test_huge_logits(backend):
    logits = [
        [3e38, 3e38],
        [-3e38, -3e38],
        [3e38, -3e38],
        [3e38, -3e38],
        [1e7, 1e7 - 1],
        [0, -1e30],
    ]
    expected = [math.log(2), math.log(2), 0, INF, math.log(1 + math.e), 1e30]
    assert_close(nats_on(backend, logits, [0, 1, 0, 1, 1, 1]), expected)


def test_a_long_tail_is_not_lost(fast_path):
    """Each of its weights is less than half the last bit of the first."""
    logits = torch.full((1, 1_000_003), -17.0)
    logits[0, 0] = 0
    assert_close(nats_on(fast_path, logits, [0]), [math.log1p(1_000_002 * math.exp(-17))])


@pytest.mark.parametrize("strides", [(2**31 + 8, 1), (1, 2**30 + 1)])
def test_offsets_past_32_bits(fast_path, strides):
    size = 2**31 + 16
    if fast_path.device == "cpu":
        # Pages that are never touched take no memory.
        memory = torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.float16)
    else:
        memory = torch.empty(size, dtype=torch.float16, device=fast_path.device)
    values, targets = torch.tensor([[1.0, 2, 4], [3, 9, 5]]), torch.tensor([2, 2])
    logits = memory.as_strided((2, 3), strides).copy_(values)
    assert_close(nats_on(fast_path, logits, targets), reference.token_nats(values, targets))


def test_views_are_not_copied(isa):
    """A copy of this view would take 2 TB."""
    rows, _ = random_batch((2, 1), 2**20)
    logits = rows.bfloat16().expand(2, 2**19, -1)
    targets = torch.full(logits.shape[:-1], -100)
    targets[:, -1] = 7
    found = token_nats(logits, targets)
    assert_close(found[:, -1], reference.token_nats(logits[:, -1], targets[:, -1]))
    assert not found[:, :-1].any()


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 2, 2), (0,), (2, 0)])
def test_any_leading_shape(backend, shape):
    logits, targets = random_batch(shape, 5)
    expected = -logits.double().log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    assert_close(nats_on(backend, logits, targets), expected)


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.int32, torch.int16, torch.uint16, torch.uint8]
)
def test_targets_of_any_width_and_strides(dtype):
    logits, _ = random_batch((2, 2), 266)
    targets = torch.tensor([[156, 0], [255, 3]])  # As a byte, 156 is -100.
    assert_close(token_nats(logits, targets.to(dtype).T), reference.token_nats(logits, targets.T))


def test_float64_is_not_rounded_first():
    logits = torch.tensor([1e12, 1e12 + 1], dtype=torch.float64)
    assert_close(token_nats(logits, torch.tensor(0)), math.log(1 + math.e))


def test_the_result_has_no_gradient(backend):
    found = nats_on(backend, torch.zeros(1, 4, requires_grad=True), [1])
    assert not found.requires_grad
    assert_close(found, [math.log(4)])


@pytest.mark.parametrize("target", [5, -1, -101, 2**32])
def test_a_target_out_of_range_is_named(backend, target):
    with pytest.raises(ValueError, match=rf"target {target} at \[1, 0\] is outside .* of 5"):
        nats_on(backend, torch.zeros(2, 2, 5), [[4, -100], [target, 0]])


def test_bad_arguments():
    logits, targets = random_batch((2, 3), 5)
    for error, message, arguments in [
        (ValueError, r"is \[2, 3, 5\] and targets is \[2, 2\]", (logits, targets[:, 1:])),
        (ValueError, r"logits is \[\] and", (logits[0, 0, 0], targets[0, 0])),
        (ValueError, "is on cpu, but targets is on meta", (logits, targets.to("meta"))),
        (ValueError, "outside a vocabulary of 0", (logits[..., :0], targets)),
        (TypeError, "targets must be a torch tensor, not list", (logits, targets.tolist())),
        (TypeError, "targets must be .* not torch.float32", (logits, targets.float())),
        (TypeError, "logits must be .* not torch.int64", (logits.long(), targets)),
        (TypeError, "logits must be a dense tensor", (logits.to_sparse(), targets)),
    ]:
        with pytest.raises(error, match=message):
            token_nats(*arguments)
    with pytest.raises(ValueError, match="backend must be"):
        token_nats(logits, targets, backend="gpu")


@needs_cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [266, 50_257, 262_144])
def test_cuda_agrees_repeats_and_copies_nothing(dtype, vocab_size):
    logits, targets = random_batch((2, 65), vocab_size)
    logits, targets = (4 * logits).to("cuda", dtype)[:, :-1], targets.cuda()[:, 1:]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = token_nats(logits, targets)
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 2
    assert found.device == logits.device
    assert_close(found, reference.token_nats(logits, targets))
    assert all(torch.equal(token_nats(logits, targets), found) for _ in range(20))


@needs_cuda
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_cuda_tensors_on_a_host_backend(name):
    logits, targets = random_batch((3,), 100)
    found = token_nats(logits.cuda(), targets.cuda(), backend=name)
    assert found.is_cuda
    assert_close(found, reference.token_nats(logits, targets))


def test_a_compiled_loss_is_the_eager_one():
    def loss(logits, ids):
        return token_nats(logits[:, :-1] * 2, ids[:, 1:])

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (4, 7):
        logits = torch.randn(2, length, 50, requires_grad=True)
        ids = torch.arange(2 * length).view(2, length)
        assert torch.equal(compiled(logits, ids), loss(logits, ids))
    with pytest.raises(ValueError, match="target 50 at"):
        compiled(logits, torch.full_like(ids, 50))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [0, 3])
def test_opcheck(backend, rows):
    targets = torch.arange(2 * rows, dtype=torch.int32).view(2, rows).T
    arguments = (torch.randn(rows, 2, 9, dtype=torch.bfloat16), targets, backend)
    results = torch.library.opcheck(torch.ops.atom_fast.token_nats.default, arguments)
    assert set(results.values()) == {"SUCCESS"}
