"""`token_logprobs` against its twin, and the twin against torch's autograd in float64."""

import math
import mmap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast import SamplingParams, TokenLogprobs, _native, token_logprobs, token_nats
from benchmarks import trainers
from benchmarks.memory import peak_bytes
from tests.sampling.conftest import backend, fast_path  # noqa: F401
from tests.sampling.helpers import DTYPES, INF, NAN, Backend
from tests.scoring.test_nats import LAYOUTS, assert_close, batches, needs_cuda, random_batch

# ruff: noqa: F811

REFERENCE, CPU = Backend("reference", "cpu"), Backend("cpu", "cpu")
TEMPERATURES = st.sampled_from([0.05, 0.7, 1.0, 30.0])


def slopes(targets):
    """A loss's derivatives by the two results, from -1 to 1. Each is strided."""
    generator = torch.Generator().manual_seed(1)
    return (2 * torch.rand(*targets.shape, 2, generator=generator) - 1).unbind(-1)


def both_passes(backend, logits, targets, temperature=1.0, by=None):
    """The two results and the gradient."""
    logits = torch.as_tensor(logits).to(backend.device).detach().requires_grad_()
    targets = torch.as_tensor(targets).to(backend.device)
    results = token_logprobs(logits, targets, temperature=temperature, backend=backend.name)
    by = [each.to(backend.device) for each in by or slopes(targets)]
    (gradient,) = torch.autograd.grad(results, logits, by)
    assert gradient.dtype == logits.dtype
    return [each.detach().cpu() for each in (*results, gradient)]


def by_autograd(logits, targets, temperature=1.0, by=None):
    logits, kept = logits.detach().double().requires_grad_(), targets != -100
    logs = (logits[kept] / float(np.float32(temperature))).log_softmax(-1)
    logprobs, entropy = (logits.new_zeros(targets.shape) for _ in range(2))
    logprobs[kept] = logs.gather(-1, targets[kept][:, None])[:, 0]
    entropy[kept] = -(logs.exp() * logs.masked_fill(logs == -INF, 0)).sum(-1)
    (gradient,) = torch.autograd.grad((logprobs, entropy), logits, by or slopes(targets))
    return logprobs.detach(), entropy.detach(), gradient


def assert_agree(found, expected, temperature=1.0):
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1])
    # Half precision may differ in the last bit: Triton's interpreter truncates to bfloat16.
    kind = torch.finfo(found[2].dtype)
    bounds = {"rtol": max(1e-5, kind.eps), "atol": 1e-6 / temperature + kind.tiny * kind.eps}
    torch.testing.assert_close(found[2].double(), expected[2].double(), equal_nan=True, **bounds)


@settings(max_examples=25)
@given(batch=batches(), temperature=TEMPERATURES)
def test_the_twin_is_autograd_in_float64(batch, temperature):
    found = both_passes(REFERENCE, *batch, temperature)
    assert_agree(found, by_autograd(*batch, temperature), temperature)


@settings(max_examples=25)
@given(batch=batches(), layout=st.sampled_from(list(LAYOUTS)), temperature=TEMPERATURES)
def test_agrees_with_the_twin(fast_path, batch, layout, temperature):
    logits, targets = batch
    laid_out = LAYOUTS[layout](logits.to(fast_path.device))
    found = both_passes(fast_path, laid_out, targets, temperature)
    assert_agree(found, both_passes(REFERENCE, *batch, temperature), temperature)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [0, 0.1, 0.7, 2.5])
def test_values_are_the_samplers_in_its_scaled_mode(backend, temperature, dtype):
    logits = 4 * random_batch((3,), 5000)[0].to(dtype)
    logits[1, ::3] = -INF
    # The stages change the draw, but not the distribution that is reported.
    params = SamplingParams(temperature=temperature, top_k=40, logit_bias={7: 15}, seed=0)
    draws = REFERENCE.sampler(params, 5000, rows=3).step_with_logprobs(logits, mode="scaled")
    logprobs, entropy, _ = both_passes(backend, logits, draws.tokens, temperature)
    assert_close(logprobs, draws.logprobs)
    assert_close(entropy, draws.entropy)


def test_gradcheck():
    logits, targets = random_batch((2, 2), 5)
    logits, targets[0, 0] = (1e3 + logits.double()).requires_grad_(), -100
    assert torch.autograd.gradcheck(lambda x: token_logprobs(x, targets, temperature=0.7), logits)


def test_small_gradients_are_right_too(fast_path):
    logits, targets = torch.linspace(0, -40, 5000)[None], torch.tensor([2500])
    by = torch.ones(1), torch.zeros(1)
    found = both_passes(fast_path, logits, targets, 0.7, by)[2].double()
    torch.testing.assert_close(found, by_autograd(logits, targets, 0.7, by)[2], rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_whatever_the_isa_threads_or_layout(isa, dtype):
    logits, targets = random_batch((3, 61), 9001)
    logits = logits.to(dtype)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        found = [both_passes(CPU, layout(logits), targets, 0.7) for layout in LAYOUTS.values()]
        torch.set_num_threads(1)
        _native.set_isa(_native.available_isas()[0])
        expected = both_passes(CPU, logits, targets, 0.7)
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, each, expected)) for each in found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_gradient_is_the_float32_one_rounded(isa, dtype):
    """With two equal logits it is half the slope, so ties, subnormals and overflow all occur."""
    values = torch.arange(2**15, dtype=torch.int16).view(dtype).float()
    by_logprob = torch.cat([2 * values, values[1:] + values[:-1], 2.001 * values])
    by = by_logprob, torch.zeros_like(by_logprob)
    logits, targets = torch.zeros(len(by_logprob), 2), torch.zeros(len(by_logprob), dtype=int)
    found = both_passes(CPU, logits.to(dtype), targets, by=by)[2]
    expected = both_passes(CPU, logits, targets, by=by)[2].to(dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_are_not_finite(backend, dtype):
    logits = torch.zeros(9, 4200, dtype=dtype)
    logits[0, 5] = logits[1, -1] = logits[7] = NAN
    logits[2, 77] = INF
    logits[3:7] = -INF
    logits[4, 1], logits[4, -1] = NAN, 0  # among nothing but -inf
    logits[5:7, -2:] = 0
    targets = torch.tensor([0, 0, 0, 0, 4199, 4199, 0, -100, 0])
    by = slopes(targets)
    by[0][7], by[1][7] = NAN, INF
    logprobs, entropy, gradient = found = both_passes(backend, logits, targets, by=by)
    assert_close(-logprobs, [NAN] * 5 + [math.log(2), INF, 0, math.log(4200)])
    assert_close(entropy, [NAN] * 5 + [math.log(2), math.log(2), 0, math.log(4200)])
    assert gradient[:5].isnan().all()
    assert gradient[5:].isfinite().all()
    assert not gradient[5, :-2].any()
    assert not gradient[7].any()
    assert_agree(found, by_autograd(logits, targets, by=by))


def test_huge_logits(backend):
    logits = torch.tensor([[3e38, 3e38], [-3e38, -3e38], [3e38, -3e38], [1e7, 1e7 - 1], [0, -1e30]])
    targets = torch.tensor([0, 1, 0, 1, 1])
    assert_agree(both_passes(backend, logits, targets), by_autograd(logits, targets))


@pytest.mark.parametrize("temperature", [1e-44, 1e-30, 3e38])
def test_extreme_temperatures(backend, temperature):
    batch = torch.tensor([[1, 5, -INF, 2]]), torch.tensor([1]), temperature
    assert_agree(both_passes(backend, *batch), by_autograd(*batch))


@pytest.mark.parametrize(
    ("given", "meant"), [(0, 1), (1e-60, 1), (0.1, np.float32(0.1)), (torch.tensor(2), 2.0)]
)
def test_the_temperature_is_read_as_the_sampler_reads_it(given, meant):
    logits, targets = random_batch((2,), 9)
    found = both_passes(CPU, logits.double(), targets, given)
    for ours, theirs in zip(found, by_autograd(logits, targets, meant), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


def test_a_long_tail_is_not_lost(fast_path):
    logits, targets = torch.full((1, 300_003), -17.0), torch.tensor([0])
    logits[0, 0] = 0
    assert_agree(both_passes(fast_path, logits, targets), by_autograd(logits, targets))


@pytest.mark.parametrize("strides", [(2**31 + 8, 1), (1, 2**30 + 1)])
def test_offsets_past_32_bits(fast_path, strides):
    size = 2**31 + 16
    if fast_path.device == "cpu":
        memory = torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.float16)
    else:
        memory = torch.empty(size, dtype=torch.float16, device=fast_path.device)
    values, targets = torch.tensor([[1.0, 2, 4], [3, 9, 5]]), torch.tensor([2, 2])
    logits = memory.as_strided((2, 3), strides).copy_(values)
    assert_agree(both_passes(fast_path, logits, targets), by_autograd(values, targets))


@pytest.mark.parametrize("shape", [(), (2, 1, 2), (0,), (2, 0)])
def test_any_leading_shape(backend, shape):
    batch = random_batch(shape, 5)
    assert_agree(both_passes(backend, *batch), by_autograd(*batch))


@pytest.mark.parametrize("used", TokenLogprobs._fields)
def test_one_result_alone_through_a_shifted_view(backend, used):
    logits, ids = random_batch((2, 3), 70)
    leaf = logits.to(backend.device).clone().requires_grad_()
    targets = ids.to(backend.device, torch.int32)[:, 1:]
    getattr(token_logprobs(leaf[:, :-1], targets, backend=backend.name), used).sum().backward()
    by = [torch.full((2, 2), float(name == used)) for name in TokenLogprobs._fields]
    expected = by_autograd(logits[:, :-1], ids[:, 1:], by=by)[2]
    torch.testing.assert_close(leaf.grad[:, :-1].cpu(), expected.float(), rtol=1e-5, atol=1e-6)
    assert not leaf.grad[:, -1].any()


def test_results_may_be_changed_in_place_and_used_twice():
    logits, targets = random_batch((3,), 70)
    logprobs, entropy = token_logprobs(logits.requires_grad_(), targets)
    loss = (logprobs.mul_(2) + entropy.mul_(3)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    expected = by_autograd(logits, targets, by=[torch.full((3,), 4.0), torch.full((3,), 6.0)])[2]
    torch.testing.assert_close(logits.grad, expected.float())


def test_without_a_gradient_it_is_token_nats_negated():
    logits, targets = random_batch((3,), 70)
    with torch.inference_mode():
        found = token_logprobs(logits, targets)
    assert isinstance(found, TokenLogprobs)
    assert_close(-found.logprobs, token_nats(logits, targets))


@pytest.mark.parametrize("with_entropy", [False, True])
def test_the_gradient_is_the_only_large_tensor(with_entropy):
    logits, targets = random_batch((2, 9), 5000)
    batch = logits[:, :-1].requires_grad_(), targets[:, 1:], with_entropy
    ours = peak_bytes(lambda: trainers.fused(*batch))
    assert batch[0].nbytes <= ours < 1.02 * batch[0].nbytes
    assert ours <= peak_bytes(lambda: trainers.by_log_softmax(*batch)) / 2


def test_a_second_derivative_is_refused(backend):
    logits, targets = (each.to(backend.device) for each in random_batch((2,), 5))
    loss = token_logprobs(logits.requires_grad_(), targets, backend=backend.name).entropy.sum()
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="token_logprobs cannot be differentiated twice"):
        (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize("changed", [0, 1], ids=["logits", "targets"])
def test_a_change_before_backward_is_noticed(changed):
    logits, targets = random_batch((2,), 5)
    batch = logits.requires_grad_() * 2, targets
    loss = token_logprobs(*batch).logprobs.sum()
    batch[changed][0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_arguments():
    logits, targets = random_batch((2, 3), 5)
    for error, message, changes in [
        (ValueError, r"target 5 at \[0, 0\]", {"targets": torch.full((2, 3), 5)}),
        (ValueError, r"is \[2, 3, 5\] and targets is \[2, 2\]", {"targets": targets[:, 1:]}),
        (TypeError, "logits must be a torch tensor", {"logits": logits.numpy()}),
        (ValueError, "backend must be", {"backend": "gpu"}),
        (ValueError, "temperature must be at least 0", {"temperature": -1}),
        (ValueError, "temperature must be a finite", {"temperature": NAN}),
        (ValueError, "temperature must be a finite", {"temperature": 1e39}),
        (TypeError, "temperature must be a number", {"temperature": torch.ones(2)}),
        (ValueError, "gets no gradient", {"temperature": torch.ones((), requires_grad=True)}),
    ]:
        with pytest.raises(error, match=message):
            token_logprobs(**{"logits": logits, "targets": targets, **changes})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_compiled_loss_and_its_gradient_are_the_eager_ones(device):
    def results(logits, ids, temperature):
        found = token_logprobs(logits[:, :-1] * 2, ids[:, 1:], temperature=temperature)
        return (found.logprobs - 0.1 * found.entropy).sum(), found

    torch.compiler.reset()
    compiled = torch.compile(results, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, temperature in [(4, 0.7), (7, 0.0), (5, 1.3)]:
        logits, ids = (each.to(device) for each in random_batch((2, length), 50))
        logits.requires_grad_()
        with torch.compiler.set_stance("default" if length == 4 else "fail_on_recompile"):
            ours, eager = (each(logits, ids, temperature) for each in (compiled, results))
        assert type(ours[1]) is TokenLogprobs
        assert all(map(torch.equal, ours[1], eager[1]))
        assert torch.equal(*(torch.autograd.grad(each[0], logits)[0] for each in (ours, eager)))
    with pytest.raises(ValueError, match="target 50 at"):
        compiled(logits, torch.full_like(ids, 50), temperature)


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 3), (torch.float64, 3), (None, 0)])
def test_opcheck(dtype, rows):
    targets = torch.arange(2 * rows, dtype=torch.int32).view(2, rows).T
    logits = torch.randn(9, 2, rows, dtype=dtype).permute(2, 1, 0).requires_grad_()
    operation = torch.ops.atom_fast.token_logprobs.default
    results = torch.library.opcheck(operation, (logits, targets, torch.tensor(0.7), "cpu"))
    assert set(results.values()) == {"SUCCESS"}


@needs_cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [266, 50_257, 262_144])
def test_cuda_agrees_repeats_and_makes_only_the_gradient(dtype, vocab_size):
    logits, targets = random_batch((2, 65), vocab_size)
    batch = (4 * logits).to("cuda", dtype)[:, :-1], targets.cuda()[:, 1:], 0.7
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = both_passes(Backend("auto", "cuda"), *batch)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * batch[0].nbytes
    assert_agree(found, both_passes(REFERENCE, *batch), 0.7)
    for _ in range(5):
        assert all(map(torch.equal, both_passes(Backend("auto", "cuda"), *batch), found))


@needs_cuda
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_cuda_tensors_on_a_host_backend(name):
    batch = random_batch((3,), 100)
    assert_agree(both_passes(Backend(name, "cuda"), *batch), by_autograd(*batch))
