"""Every refusal names its argument and changes nothing."""

import pytest
import torch

from atom_fast import Sampler, sample
from atom_fast import SamplingParams as Params

SIZE = 10
GREEDY = Params(temperature=0)


@pytest.fixture
def sampler(backend):
    """Two rows part of the way along, which must be the same after the test."""
    sampler = backend.sampler([Params(seed=1, ban_window=2), Params()], SIZE)
    sampler.accept([1, 2])
    before = sampler.state_dict(), torch.get_rng_state()
    yield sampler
    assert sampler.state_dict() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def refused(name):
    return pytest.raises((ValueError, TypeError), match=name)


@pytest.mark.parametrize("token", [-1, SIZE, 2**31, 2**32 + 1])
def test_ids_outside_the_vocabulary(backend, sampler, token):
    logits = backend.tensor([[0] * SIZE])
    fields = {
        "logit_bias": {token: 1},
        "mask_ranges": [(min(0, token), max(0, token))],
        "forced": {5: token},
        "bad_words": [[token, 0]],
        "stop_tokens": [token],
        "allowed_tokens": [token, 0],
    }
    for name, value in fields.items():
        with pytest.raises(ValueError, match=name):
            sampler.reset(0, Params(**{name: value}))
        with pytest.raises(ValueError, match=name):
            backend.sampler(Params(seed=0, **{name: value}), SIZE)
        with pytest.raises(ValueError, match=name):
            backend.sample(logits, Params(seed=0, **{name: value}), step=0)
    for history in ([0, token], backend.indices([token])):
        with pytest.raises(ValueError, match="history"):
            sampler.reset(1, history=history)
        with pytest.raises(ValueError, match="history"):
            backend.sample(logits, Params(seed=0), history=[history], step=0)


def test_tensor_arguments(backend, sampler):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=backend.device)

    def wrong_forms(good):
        return [
            good.tolist(),
            good.cpu().numpy(),
            good.double(),
            good.to("meta"),
            good[None],
            good[0],
            good[:1],
        ]

    logits, indices = zeros(2, SIZE), backend.indices([0, 1])
    inputs = {
        "logits": [
            *wrong_forms(logits),
            None,
            logits.long(),
            logits.to_sparse(),
            zeros(3, SIZE),
            zeros(2, SIZE - 1),
            zeros(2, SIZE + 1),
        ],
        "bitmask": [*wrong_forms(zeros(2, 1, dtype=torch.int32)), zeros(2, SIZE, dtype=torch.bool)],
        "slots": [*wrong_forms(indices), indices.bool()],
    }
    outputs = {
        "out": [*wrong_forms(indices), indices.int(), indices[:1].expand(2)],
        "logprobs_out": [*wrong_forms(zeros(2)), zeros(1).expand(2)],
    }
    for method, arguments in ((sampler.step, inputs | outputs), (sampler.probabilities, inputs)):
        for name, values in arguments.items():
            for value in values:
                with refused(name):
                    method(**{"logits": logits, name: value})


@pytest.mark.parametrize("values", [[0, 2], [-2, 0], [1, 1], [0, 2**32]], ids=str)
def test_bad_slots_raise_at_once_on_a_cpu(backend, sampler, values):
    if backend.device != "cpu":
        pytest.skip("a GPU reports these through the status")
    slots = torch.tensor(values)
    for method in (sampler.step, sampler.probabilities):
        with pytest.raises(ValueError, match="slots"):
            method(torch.zeros(2, SIZE), slots=slots)
    with pytest.raises(ValueError, match="slots"):
        sampler.accept([1, 1], slots=slots)


def test_accept(backend, sampler):
    for tokens in (
        3,
        [1],
        [1, 2, 3],
        [1, 2.0],
        [[1], [2]],
        [1, 2**64],
        b"\1\2",
        backend.tensor([1, 2]),
        backend.indices([[1], [2]]),
    ):
        with refused("tokens"):
            sampler.accept(tokens)
    with refused("slots"):
        sampler.accept([1, 2], slots=backend.indices([0]))
    if backend.device == "cpu":
        for tokens in ([1, -1], [1, SIZE], torch.tensor([1, 2**32])):
            with pytest.raises(ValueError, match="tokens"):
                sampler.accept(tokens)


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [
        (
            "reset",
            {"row": 0},
            {
                "row": [-1, 2, 0.0, None],
                "params": [{}, [GREEDY]],
                "history": [3, "ab", b"\1", {1, 2}, [[1]], [1.0]],
            },
        ),
        ("rollback", {}, {"counts": [-1, 2, [1], [1, 2], [1, -1], 1.0, None, 2**70, {0, 1}]}),
        (
            "reorder",
            {"rows": [1, 0]},
            {
                "rows": [0, [0], [0, 2], [0, -1], [0, 1.0], {0, 1}],
                "seeds": [5, [1], [1, -1], [1, 2**64]],
            },
        ),
    ],
    ids=["reset", "rollback", "reorder"],
)
def test_row_methods(sampler, method, good, bad):
    for name, values in bad.items():
        for value in values:
            with refused(name):
                getattr(sampler, method)(**{**good, name: value})


def test_constructor():
    bad = {
        "params": [None, {}, "greedy", [GREEDY, None], [GREEDY]],
        "vocab_size": [0, -1, 5.0, None],
        "rows": [-1, 2.0, 2**40],
        "device": ["abacus", "cuda:99", 1.5, "meta"],
        "backend": ["cuda", None],
        "strict": ["no"],
        "fill_token": [2**31, 0.5, None],
        "max_history": [-1, 2**40, 1.5],
        "max_entries": [-1, 2**40],
    }
    for name, values in bad.items():
        for value in values:
            with refused(name):
                Sampler(**{"params": GREEDY, "vocab_size": SIZE, "rows": 2, name: value})


def test_sample():
    logits = torch.zeros(2, SIZE)
    bad = {
        "logits": [logits[0], logits.numpy(), logits.double(), logits.to("meta")],
        "params": [None, [GREEDY]],
        "history": [[1, 2], [[1]], 3, ["a", "b"]],
        "step": [-1, [1], 0.5, [0, -1]],
        "bitmask": [torch.ones(1, 1, dtype=torch.int32)],
        "backend": ["fast"],
        "strict": ["no"],
    }
    for name, values in bad.items():
        for value in values:
            with refused(name):
                sample(**{"logits": logits, "params": GREEDY, name: value})


def test_only_a_seeded_draw_needs_step():
    logits = torch.tensor([[0.0, 200.0]] * 2)
    with pytest.raises(ValueError, match="step"):
        sample(logits, [GREEDY, Params(seed=1)])
    for params in (Params(), Params(seed=1, temperature=0), Params(seed=1, top_k=1)):
        assert sample(logits, params).tolist() == [1, 1]
