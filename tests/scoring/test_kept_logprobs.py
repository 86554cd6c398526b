"""`kept_logprobs` and `token_logprobs(kept=)`, against float64 and against the sampler."""

import math
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from atom_fast import (
    AtomTokenizer,
    PromptCache,
    SamplingParams,
    generate,
    generate_stream,
    invariant,
    kept_logprobs,
    token_logprobs,
)
from atom_fast.reference import token_logprobs as reference
from atom_fast.scoring import _kept_logprobs
from tests.invariance.models import tiny

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def inputs(dtype=torch.float32, device="cpu", shape=(3, 7), size=300, width=24, most=40):
    """Sets of every size, in no order and with padding anywhere. The logits are near 100."""
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(*shape, width), torch.randn(size, width), torch.randn(size)
    hidden[..., 0], weight[:, 0] = 10, 10
    kept = torch.rand(*shape, size).argsort()[..., :most]
    targets = kept[..., 5].clone()
    is_padding = torch.rand(kept.shape) < torch.rand(*shape, 1) * 1.3
    kept[is_padding & (kept != targets[..., None])] = -1
    targets.view(-1)[1::5] = -100
    leaves = [each.to(device, dtype).requires_grad_() for each in (hidden, weight, bias)]
    return *leaves, targets.to(device), kept.to(device)


def gradients(results, leaves):
    factors = torch.linspace(-1, 2, results[0].numel(), device=results[0].device).view_as(
        results[0]
    )
    return torch.autograd.grad((results[0] * factors + 0.3 * results[1]).sum(), leaves)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5, "scale": 0.25, "softcap": 30}], ids=str
)
def test_values_and_gradients_match_float64(device, dtype, options, monkeypatch):
    monkeypatch.setattr(_kept_logprobs, "_BLOCK_WEIGHTS", 24 * 50)
    *leaves, targets, kept = inputs(dtype, device)
    exact = [each.detach().double().requires_grad_() for each in leaves]
    with torch.autocast(device):
        found = kept_logprobs(*leaves[:2], targets, kept.int(), bias=leaves[2], **options)
    expected = reference.kept_logprobs(*exact[:2], targets, kept, bias=exact[2], **options)
    assert found.logprobs.dtype == torch.float32
    close = {"atol": 1e-5, "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(tuple(found), expected, **close)
    close |= {"atol": 1e-4, "rtol": max(torch.finfo(dtype).eps, 1e-5)}
    torch.testing.assert_close(gradients(found, leaves), gradients(expected, exact), **close)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_token_logprobs_renormalises_over_the_set(backend):
    logits, _, _, targets, kept = inputs(shape=(2, 4), size=50, width=50)
    found = token_logprobs(logits, targets, temperature=0.75, kept=kept, backend=backend)
    expected = reference.kept_logprobs(logits, torch.eye(50), targets, kept, temperature=0.75)
    close = {"atol": 1e-5, "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(tuple(found), expected, **close)
    torch.testing.assert_close(gradients(found, logits), gradients(expected, logits), **close)


def test_gradcheck():
    *leaves, targets, kept = inputs(torch.float64, shape=(3,), size=8, width=2, most=6)

    def run(hidden, weight, bias):
        return tuple(kept_logprobs(hidden, weight, targets, kept, bias=bias, scale=0.1, softcap=20))

    assert torch.autograd.gradcheck(run, leaves)


def test_a_penalty_on_the_gradient_does_not_pass_for_a_constant():
    hidden, weight, _, targets, kept = inputs()
    loss = kept_logprobs(hidden, weight, targets, kept).logprobs.sum()
    (gradient,) = torch.autograd.grad(loss, hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="kept_logprobs cannot be differentiated twice"):
        torch.autograd.grad(loss + gradient.square().sum(), weight)


def test_torch_func_takes_the_gradient():
    hidden, weight, _, targets, kept = inputs()

    def loss(*leaves):
        return kept_logprobs(*leaves, targets, kept).logprobs.sum()

    expected = torch.autograd.grad(loss(hidden, weight), (hidden, weight))
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(hidden, weight), expected)


def test_the_default_device_does_not_count():
    hidden, weight, _, targets, kept = inputs()
    expected = kept_logprobs(hidden, weight, targets, kept)
    with torch.device("meta"):
        found = kept_logprobs(hidden, weight, targets, kept)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_training_loop_shows_its_own_warnings_once():
    hidden, weight, _, targets, kept = inputs()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("the trainer's", stacklevel=1)
            kept_logprobs(hidden, weight, targets, kept)
    assert [str(each.message) for each in shown] == ["the trainer's"]


def test_only_the_kept_rows_and_the_scored_positions_are_read():
    hidden, weight, _, targets, kept = inputs(most=8)
    expected = kept_logprobs(hidden, weight, targets, kept)
    is_unused = ~torch.isin(torch.arange(300), kept[targets != -100])
    with torch.no_grad():
        weight[is_unused] = hidden[targets == -100] = math.nan
    kept[targets == -100] = 10**6
    found = kept_logprobs(hidden, weight, targets, kept)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    of_hidden, of_weight = gradients(found, (hidden, weight))
    assert of_hidden.isfinite().all()
    assert not of_weight[is_unused].any()


def test_no_large_tensor_is_made():
    hidden, weight, _, targets, kept = inputs(shape=(256,), size=2000, width=64, most=64)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dense = (x for x in tree_leaves(result) if getattr(x, "layout", None) is torch.strided)
            sizes.extend(each.numel() for each in dense)
            return result

    with Watch():
        gradients(kept_logprobs(hidden, weight, targets, kept), (hidden, weight))
    assert max(sizes) == weight.numel()


def test_a_batch_with_nothing_to_score_and_one_position():
    hidden, weight, _, targets, kept = inputs()
    found = kept_logprobs(hidden, weight, torch.full_like(targets, -100), kept)
    assert not any(each.any() for each in (*found, *gradients(found, (hidden, weight))))
    assert kept_logprobs(hidden[:0], weight, targets[:0], kept[:0]).logprobs.shape == (0, 7)
    with torch.inference_mode():
        one = kept_logprobs(hidden[0, 0], weight, targets[0, 0], kept[0, 0])
    assert one.logprobs == kept_logprobs(hidden, weight, targets, kept).logprobs[0, 0]


@pytest.mark.parametrize("from_hidden", [False, True])
@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([[0, 1], [0, 1]], r"target 2 at \[1\] is not in its kept set"),
        ([[0, 1], [-1, -1]], r"target 2 at \[1\] is not in its kept set"),
        ([[1, 0, -1], [2, 0, 2]], r"the kept set at \[1\] has the id 2 more than once"),
        ([[1, 3], [2, 0]], r"the kept set at \[0\] has the id 3, outside a vocabulary of 3"),
        ([[1, -100], [2, 0]], "has the id -100, .* only -1 is padding"),
        ([1, 2], "kept must have the shape of targets"),
        ([[1.0], [2.0]], "kept must be torch.int64"),
    ],
)
def test_bad_sets(from_hidden, kept, message):
    rows, targets, kept = torch.zeros(2, 3), torch.tensor([1, 2]), torch.tensor(kept)
    call, given = (kept_logprobs, [torch.eye(3)]) if from_hidden else (token_logprobs, [])
    with pytest.raises((TypeError, ValueError), match=message):
        call(rows, *given, targets, kept=kept)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.zeros(3, 4)}, "hidden has 3 columns, but weight has 4"),
        ({"hidden": torch.zeros(1, 0), "weight": torch.zeros(3, 0)}, "at least one column"),
        ({"hidden": torch.zeros(2, 3)}, "hidden must have the shape of targets"),
        ({"bias": torch.zeros(2)}, "bias has 2 values"),
        ({"weight": torch.zeros(3, 3, device="meta")}, "weight is on meta"),
        ({"scale": 0}, "scale must be above 0"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale gets no gradient"),
        ({"softcap": -1}, "softcap must be above 0"),
        ({"temperature": -1}, "temperature"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_bad_arguments(changes, message):
    given = {"hidden": torch.zeros(1, 3), "weight": torch.eye(3), "targets": torch.tensor([1])}
    with pytest.raises(ValueError, match=message):
        kept_logprobs(**given | changes, kept=torch.tensor([[1]]))


PARAMS = SamplingParams(temperature=0.7, top_k=30, top_p=0.9, seed=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft": "lookup", "n": 2},
        {"fuse_head": True},
        {"grammar": "root ::= [a-m]+", "draft": "lookup"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_trainer_replays_what_generate_drew(kind, options):
    model, tokenizer = tiny(kind, torch.bfloat16), AtomTokenizer()
    call = model, tokenizer, ["ab ab ab ab a", "The ferry"], PARAMS
    options = {"max_new_tokens": 12, "kept": True, "logprobs_mode": "processed", **options}
    cap = getattr(model.config, "final_logit_softcapping", None)
    with invariant(model):
        made = generate(*call, **options)
        deltas = list(generate_stream(*call, **options))
        assert [each.kept for each in deltas if each.row == 0] == made[0].kept
        assert made[-1].prompt_tokens == tokenizer.encode_open("The ferry")[0]
        for each in made:
            ids, start = (
                torch.tensor([[*each.prompt_tokens, *each.tokens]]),
                len(each.prompt_tokens),
            )
            hidden = model.base_model(ids).last_hidden_state[0, start - 1 : -1]
            kept = pad_sequence(list(map(torch.tensor, each.kept)), True, -1)
            given = hidden, model.lm_head.weight, ids[0, start:], kept
            found = kept_logprobs(*given, temperature=0.7, softcap=cap).logprobs
            assert found.tolist() == pytest.approx(each.logprobs, abs=1e-5)
            assert max(map(len, each.kept)) > 1


def test_generates_other_modes():
    call, most = (tiny(), AtomTokenizer(), "The ferry", PARAMS), {"max_new_tokens": 1}
    (plain,), (sets,) = generate(*call, **most), generate(*call, kept=True, **most)
    assert (plain.kept, sets.logprobs, sets.tokens) == (None, None, plain.tokens)
    (scaled,) = generate(*call, logprobs_mode="scaled", logprobs=2, **most)
    logits = call[0](torch.tensor([scaled.prompt_tokens])).logits[0, -1]
    expected = (logits / 0.7).log_softmax(0)[scaled.tokens]
    assert scaled.logprobs == pytest.approx(expected.tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="logprobs_mode must be one of"):
        generate(*call, logprobs_mode="final", **most)


@pytest.mark.slow
def test_a_model_that_trl_has_patched_can_be_fused_and_cached():
    from trl.trainer.utils import add_fused_lm_head

    model, cache = tiny(), PromptCache()
    call = model, AtomTokenizer(), "The ferry", PARAMS
    with invariant(model):
        expected = generate(*call, max_new_tokens=5)
        add_fused_lm_head(model.train())
        assert generate(*call, max_new_tokens=5, fuse_head=True, cache=cache) == expected
    assert cache.nbytes
