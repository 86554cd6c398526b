"""A loop under `torch.compile` gives the tokens of the same loop without it."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from atom_fast import Draws, Sampler, SamplingError, sample
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import NAN, saved, scrambled

SIZE = 96
PARAMS = Params(seed=5, top_p=0.9, frequency_penalty=0.5, ban_window=3)
TABLE = scrambled(SIZE, SIZE)


@pytest.fixture(autouse=True)
def _no_graphs_from_other_tests():
    torch.compiler.reset()


def compiled(function, **options):
    """aot_eager functionalises and prunes the graph as Inductor does, but builds no C++."""
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def loop_step(sampler, table, tokens):
    return sampler.step(table[tokens] * 2)


def run(step, sampler, steps, device="cpu"):
    tokens, table = torch.tensor([1, 2], device=device), TABLE.to(device)
    return [(tokens := step(sampler, table, tokens)).tolist() for _ in range(steps)]


def test_the_same_tokens_on_every_backend(backend):
    steps = backend.size(fast=300, slow=20, interpreted=2)  # 300 outgrow the history's table.
    first, second = (backend.sampler(PARAMS, SIZE, rows=2) for _ in range(2))
    expected = run(loop_step, first, steps, backend.device)
    assert run(compiled(loop_step), second, steps, backend.device) == expected
    assert second.state_dict() == first.state_dict()


@pytest.mark.slow
def test_inductor_keeps_every_step_and_their_order():
    def three_steps(sampler, table, tokens):
        sampler.step(table[tokens])  # Nothing reads this token, but the history holds it.
        return torch.maximum(sampler.step(table[:2]), sampler.step(table[2:4] * 2))

    first, second = (Sampler(PARAMS, SIZE, rows=2) for _ in range(2))
    # Probing for vector instructions and precompiling headers take longer than this one graph.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    step = compiled(three_steps, backend="inductor", options=options)
    assert run(step, second, 5) == run(three_steps, first, 5)
    assert second.state_dict() == first.state_dict()


def test_one_graph_serves_every_sampler():
    counter = CompileCounterWithBackend("aot_eager")
    step = compiled(loop_step, backend=counter)
    for seed in range(12):
        sampler = Sampler(Params(seed=seed, top_k=seed), SIZE, rows=2)
        twin = copy.copy(sampler)
        assert run(step, twin, 3) == run(loop_step, sampler, 3)
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_argument_reaches_the_step(mode):
    def step(sampler, logits, out, logprobs):
        bitmask = torch.tensor([[0, 0xFF, 0]] * 3, dtype=torch.int32)
        slots = torch.tensor([1, -1, 0])
        return sampler.step(logits * 2, bitmask, slots=slots, out=out[:, 1], logprobs_out=logprobs)

    found = []
    for each in (step, compiled(step)):
        logits = TABLE[:3].clone().requires_grad_()
        with mode():
            outputs = torch.zeros(3, 2, dtype=torch.int64), torch.zeros(3)
            tokens = each(Sampler(PARAMS, SIZE, rows=2, fill_token=7), logits, *outputs)
        found.append([tensor.tolist() for tensor in (tokens, *outputs)])
    assert found[0] == found[1]


def test_errors_are_the_eager_ones():
    sampler = Sampler(Params(temperature=0), 2, rows=2)
    step = compiled(lambda logits: sampler.step(logits))
    with pytest.raises(SamplingError, match="row 1: NaN") as caught:
        step(torch.tensor([[0, 1], [NAN, 0]]))
    assert caught.value.tokens.tolist() == [1, 0]
    with pytest.raises(ValueError, match="logits has 3 columns"):
        step(torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slots": [0, 1]}, "slots must be a torch tensor"),
        ({"logits": [[0.0, 1]]}, "logits must be a torch tensor"),
        ({"logits": torch.zeros(())}, "logits must have 2 dimensions"),
    ],
)
def test_what_no_graph_can_hold_is_named_too(arguments, message):
    sampler = Sampler(PARAMS, SIZE, rows=2)
    step = compiled(lambda: sampler.step(**{"logits": TABLE[:2], **arguments}), fullgraph=False)
    with pytest.raises((TypeError, ValueError), match=message):
        step()


def test_other_calls_break_the_graph_and_see_the_steps_before_them():
    def mixed(sampler, table, tokens):
        first = sampler.step(table[tokens])
        sampler.accept(first.flip(0))
        sampler.step(table[first])
        sampler.rollback(1)
        best = sample(sampler.probabilities(table[:2]), Params(temperature=0))
        return best + sampler.status

    first, second = (Sampler(PARAMS, SIZE, rows=2) for _ in range(2))
    assert run(compiled(mixed, fullgraph=False), second, 3) == run(mixed, first, 3)
    assert saved(second, "history") == saved(first, "history")


def test_a_subclass_adds_its_own_part_once():
    class Negating(Sampler):
        def step(self, logits):
            return super().step(-logits)

    sampler = Negating(Params(temperature=0), 2)
    assert compiled(lambda logits: sampler.step(logits))(torch.tensor([[1.0, 0]])).item() == 1


def test_an_eager_step_does_not_go_through_the_operation(monkeypatch):
    monkeypatch.delattr("atom_fast.sampling._compile.sampler_step")
    assert Sampler(Params(temperature=0), 2).step(torch.tensor([[0.0, 1]])).item() == 1


@pytest.mark.parametrize("has_options", [False, True])
def test_opcheck(has_options):
    # It runs the operation many times and compares, so the token must not depend on the step.
    sampler = Sampler(Params(temperature=0), SIZE, rows=2)
    bitmask, slots, logprobs, kept = (None,) * 4
    if has_options:
        bitmask, slots = torch.full((2, 3), 6, dtype=torch.int32), torch.tensor([1, 0])
        logprobs, kept = torch.ones(2), torch.ones(2, -(-SIZE // 32), dtype=torch.int32)
    out = torch.zeros(2, dtype=torch.int64)
    inputs = TABLE[:2].clone(), bitmask, slots, None
    arguments = (sampler._handle, 0, *inputs, out, logprobs, None, kept, "", 0, [])
    results = torch.library.opcheck(torch.ops.atom_fast.sampler_step.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("has_out", [False, True])
def test_a_step_with_logprobs_on_every_backend(backend, has_out):
    def step(sampler, logits, top, out):
        slots = torch.tensor([1, 0], device=logits.device)
        return sampler.step_with_logprobs(logits * 2, slots=slots, top=top, mode="scaled", out=out)

    first, second = (backend.sampler(PARAMS, SIZE, rows=2) for _ in range(2))
    logits = backend.tensor(TABLE[:2])
    for top in (3, 0, 5)[: backend.size(fast=3, slow=1)]:  # The second makes `top` symbolic.
        expected = step(first, logits, top, None)
        out = Draws(*map(torch.zeros_like, expected)) if has_out else None
        found = compiled(step)(second, logits, top, out)
        assert type(found) is Draws
        torch.testing.assert_close(tuple(out or found), tuple(expected), rtol=0, atol=0)
    assert second.state_dict() == first.state_dict()


@pytest.mark.parametrize("name", ["top", "mode", "out"])
def test_a_bad_argument_for_logprobs_is_named(name):
    sampler = Sampler(PARAMS, SIZE, rows=2)
    step = compiled(lambda: sampler.step_with_logprobs(TABLE[:2], **{name: -1}), fullgraph=False)
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        step()
