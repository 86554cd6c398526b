import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from atom_fast import AtomTokenizer, SamplingError, SamplingParams, reference, sample
from atom_fast.decoding import generate_with_surgery
from tests.decoding.engines import Numbers, Recorder, Recurrent, whole_block

GREEDY = {
    "temperature": 0,
    "phase_noise": 0,
    "thought_noise": 0,
    "ban_window": 0,
    "escape_every": 0,
    "freq_penalty": 0,
}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def run(engine, prompt="5 6 7", tokenizer=None, **options):
    return generate_with_surgery(engine, tokenizer or Numbers(), prompt, **{"seed": 0} | options)[1]


def falling(size):
    return -torch.arange(size)


@torch.no_grad()
def plain_loop(engine, prompt, seed, eos, ban_window=20, escape_every=4):
    """The manual's steps with the default settings, on the reference sampler."""
    noise = {"generator": torch.Generator().manual_seed(seed)}
    params = SamplingParams(
        frequency_penalty=1.2, ban_window=ban_window, temperature=1.15, top_k=150, seed=seed
    )
    for block in engine.blocks:
        block.moe.temperature = 3.0
    engine.reset_thought(1)
    current, ids = 0, []
    for current in prompt:
        engine.tick(torch.tensor([current]))
    for step in range(48):
        for block in engine.blocks:
            block.kuramoto_phases += 0.55 * torch.randn(1, 4, **noise)
            block.kuramoto_phases %= 2 * math.pi
        engine.thought_state = 0.9 * engine.thought_state + 0.08 * torch.randn(1, 16, **noise)
        if step > 0 and escape_every and step % escape_every == 0:
            banned = [eos, *ids[::-1][:ban_window]]
            pool = [token for token in range(300) if token not in banned]
            current = pool[torch.randint(len(pool), (), **noise)]
            engine.tick(torch.tensor([current]))
            for block in engine.blocks:
                block.kuramoto_phases = 2 * math.pi * torch.rand(1, 4, **noise)
        else:
            logits, _ = engine.tick(torch.tensor([current]))
            current = sample(logits, params, history=[ids], step=step, backend="reference").item()
        ids.append(current)
    return ids


@pytest.mark.parametrize("prompt", [[], [5, 6, 7], list(range(100))], ids=len)
@pytest.mark.parametrize("options", [{}, {"ban_window": 0}, {"escape_every": 0}], ids=str)
def test_equals_a_plain_loop(prompt, options):
    engine, twin, tokenizer = Recurrent(), Recurrent(), Numbers(eos_id=9)
    text, ids = generate_with_surgery(
        engine, tokenizer, tokenizer.decode(prompt), seed=3, **options
    )
    assert ids == plain_loop(twin, prompt, 3, eos=9, **options)
    assert text == tokenizer.decode(ids)
    assert torch.equal(engine.thought_state, twin.thought_state)


def test_surgery_cures_an_engine_that_collapses():
    engine = Recurrent()
    assert len(set(run(engine, **GREEDY)[-24:])) == 1
    assert min(len(set(run(engine, seed=seed))) for seed in range(3)) >= 36


def test_order_of_ticks():
    engine = Recorder(falling(50))
    a, b, c, d, e, _ = run(engine, max_new=6, escape_every=2)
    assert engine.calls == ["eval", "reset 1", 5, 6, 7, 7, a, c, c, e, e]
    assert b != c != d


def test_noise_comes_before_a_tick_and_the_redraw_after_an_escape():
    engine = Recorder(falling(50))
    run(engine, "5", max_new=4, escape_every=2, phase_noise=0.1, thought_noise=0.2)
    prompt, first, _, escape, after = engine.ticks
    assert (prompt.thought.unique().item(), prompt.kuramoto_phases.unique().item()) == (1, 3)
    assert first.thought.mean() == pytest.approx(0.9, abs=0.02)
    assert first.thought.std() == pytest.approx(0.2, rel=0.1)
    assert first.kuramoto_phases.std() == pytest.approx(0.1, rel=0.1)
    assert escape.kuramoto_phases.std() == pytest.approx(0.1 * 3**0.5, rel=0.1)
    assert after.kuramoto_phases.std() == pytest.approx(math.tau / 12**0.5, rel=0.1)
    assert 0 <= after.kuramoto_phases.min() < after.kuramoto_phases.max() <= math.tau
    assert after.attn_S.all()


def test_bans_and_penalties_do_not_see_the_prompt():
    options = GREEDY | {"ban_window": 2, "freq_penalty": 0.1}
    assert run(Recorder(falling(9)), "0 1", max_new=5, **options) == [0, 1, 2, 0, 1]


def test_only_the_best_150_are_sampled():
    # Bans and penalties would change which are the best.
    unpenalised = {"escape_every": 0, "ban_window": 0, "freq_penalty": 0}
    ids = run(Recorder(falling(400) / 1e4, []), max_new=2000, **unpenalised)
    assert set(ids) == set(range(150))


def test_no_new_tokens():
    engine = Recorder(falling(9))
    assert generate_with_surgery(engine, Numbers(), "5 6", 0) == ("", [])
    assert engine.calls == ["eval", "reset 1", 5, 6]


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_fixes_the_engines_own_noise_and_spares_the_callers(device):
    engine, results = Recurrent(jitter=1.0).to(device), []
    for outer in (1, 2):
        torch.manual_seed(outer)
        expected = torch.rand(3, device=device)
        torch.manual_seed(outer)
        results.append(run(engine, seed=2**64 - 1, max_new=12))
        assert torch.equal(torch.rand(3, device=device), expected)
    assert results[0] == results[1] != run(engine, seed=1, max_new=12)


def test_no_seed_follows_torch():
    engine = Recurrent(jitter=1.0)
    torch.manual_seed(1)
    first, second = (run(engine, seed=None, max_new=12) for _ in range(2))
    torch.manual_seed(1)
    assert run(engine, seed=None, max_new=12) == first != second


@pytest.mark.parametrize("kind", [float, torch.tensor, lambda x: nn.Parameter(torch.tensor(x))])
@pytest.mark.parametrize("fail_at", [None, 5])
def test_gate_temperatures_are_raised_and_restored(kind, fail_at):
    cold, hot = kind(0.5), kind(7.0)
    gates = [nn.Module(), nn.Module(), nn.Module()]
    for gate, temperature in zip(gates, (cold, hot, cold), strict=True):
        gate.temperature = temperature
    engine = Recorder(falling(50), [SimpleNamespace(moe=gate) for gate in gates * 2], fail_at)
    before = torch.get_rng_state()
    if fail_at:
        with pytest.raises(KeyboardInterrupt):
            run(engine)
    else:
        run(engine)
    assert {tuple(seen.gates) for seen in engine.ticks} == {(3, 7, 3) * 2}
    assert [id(gate.temperature) for gate in gates] == [id(cold), id(hot), id(cold)]
    assert (cold, hot) == (0.5, 7)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled()


def test_learned_phases_are_shaken_and_then_restored():
    block = nn.Module()
    block.kuramoto_phases = phases = nn.Parameter(torch.ones(8))
    engine = Recorder(falling(50), [block])
    run(engine)
    assert (engine.ticks[-1].kuramoto_phases != 1).all()
    assert block.kuramoto_phases is phases
    assert phases.tolist() == [1] * 8


def test_no_gradients_are_kept_and_training_can_go_on():
    engine = Recurrent()
    run(engine, max_new=6)
    assert not engine.training
    assert not any(state.requires_grad for state in (engine.thought_state, *engine.buffers()))
    assert not any(state.is_inference() for state in (engine.thought_state, *engine.buffers()))
    assert "kuramoto_phases" in dict(engine.blocks[0].named_buffers())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_state_keeps_its_type(dtype, device):
    engine = Recurrent().to(device, dtype)
    assert len(set(run(engine, max_new=5))) == 5
    assert {state.dtype for state in (engine.thought_state, *engine.buffers())} == {dtype}


def test_optional_parts_may_be_missing():
    empty = SimpleNamespace(moe=None, kuramoto_phases=None, attn_S=None)
    engine = Recorder(falling(9), [object(), empty, SimpleNamespace(moe=object())])
    assert run(engine, max_new=4, max_cycle=1, **GREEDY) == [0, 0, 1, 0]
    assert vars(empty) == {"moe": None, "kuramoto_phases": None, "attn_S": None}


def test_bans_that_leave_nothing_are_lifted():
    options = GREEDY | {"ban_window": 20, "freq_penalty": 1.5}
    assert run(Recorder(falling(3)), max_new=7, **options) == [0, 1, 2, 0, 1, 0, 2]
    assert run(Recorder([0, -math.inf]), max_new=4, max_cycle=2, **options) == [0] * 4
    assert set(run(Recorder(falling(3)), escape_every=1, eos_id=1)[1:]) == {0, 2}
    with pytest.raises(ValueError, match="no token to escape to"):
        run(Recorder([0]), eos_id=0)


def test_broken_logits_are_an_error():
    with pytest.raises(SamplingError, match="NaN"):
        run(Recorder([0, math.nan]))


class WithAddedTokens(Numbers):
    vocab_size = 4

    def __len__(self):
        return 6


@pytest.mark.parametrize(
    "tokenizer", [Numbers(vocab_size=6), Numbers(n_vocab=6), WithAddedTokens()]
)
def test_ids_past_the_tokenizer_never_come(tokenizer):
    assert set(run(Recorder(torch.arange(40)), tokenizer=tokenizer, ban_window=3)) == set(range(6))


@pytest.mark.parametrize(
    ("attributes", "eos_id", "avoided"),
    [
        ({"eos_token_id": 0}, None, 0),
        ({"eos_token_id": None, "eos_id": 2}, None, 2),
        ({"eot_token": 3}, None, 3),
        ({"eos_id": lambda: 1}, None, 1),
        ({"eos_id": lambda: -1}, None, None),
        ({"eos_id": 2, "vocab_size": 99}, 0, 0),
        ({"eos_id": 50256}, None, None),
        ({}, None, None),
    ],
)
def test_escapes_are_uniform_but_for_end_of_text(attributes, eos_id, avoided):
    options = {"max_new": 201, "escape_every": 1, "ban_window": 0, "eos_id": eos_id}
    counts = Counter(run(Recorder(falling(4), []), tokenizer=Numbers(**attributes), **options)[1:])
    assert set(counts) == set(range(4)) - {avoided}
    assert min(counts.values()) > 0.6 * 200 / len(counts)


def test_end_of_text_may_be_sampled_and_does_not_stop():
    assert run(Recorder(falling(4)), max_new=3, eos_id=0, **GREEDY) == [0, 0, 0]


@pytest.mark.parametrize("convert", [tuple, np.int16, torch.tensor, lambda x: torch.tensor([x])])
@pytest.mark.parametrize(("prompt", "ticked"), [("5 6", [5, 6, 6]), ("", [0])])
def test_what_encode_may_return(convert, prompt, ticked):
    engine = Recorder(falling(9))
    run(engine, prompt, Numbers(convert), max_new=1)
    assert engine.calls[2:] == ticked


@pytest.mark.parametrize("tokenizer", [AtomTokenizer(), reference.AtomTokenizer()])
def test_the_id_stream(tokenizer):
    engine = Recorder(torch.arange(272), [])
    options = GREEDY | {"escape_every": 1, "ban_window": 250, "valid_text": False}
    text, ids = generate_with_surgery(engine, tokenizer, "Hi.\nBy", 251, seed=0, **options)
    assert engine.calls[2:11] == [257, *b"Hi.\n", 261, *b"Byy"]
    assert ids[0] == 265
    assert len(set(ids[1:]) & set(range(256))) == 250
    assert text == bytes(ids[1:]).decode(errors="replace")


@pytest.mark.parametrize(
    ("ban_window", "max_cycle", "expected", "broken_at"),
    [
        (0, 0, [0, 0, 0, 0], None),
        (0, 1, [0, 0, 1, 0, 0, 1], 2),
        (2, 2, [0, 1, 2, 0, 1, 2, 0], None),
        (2, 3, [0, 1, 2, 0, 1, 2, 3, 0], 6),
    ],
)
def test_cycles(ban_window, max_cycle, expected, broken_at):
    # The favourites are ids 31 and up, to cross a word of the bitmask at its sign bit.
    engine = Recorder(falling(70).roll(31))
    options = GREEDY | {"ban_window": ban_window, "max_cycle": max_cycle}
    assert run(engine, "", max_new=len(expected), **options) == [31 + each for each in expected]
    for step, seen in enumerate(engine.ticks):
        is_intact = broken_at is None or step < broken_at
        assert seen.attn_S.any() == seen.attn_z.any() == is_intact
        assert (seen.kuramoto_phases == 3).all() == is_intact


def test_an_escape_avoids_the_cycle_before_it():
    options = GREEDY | {"escape_every": 2, "max_cycle": 1, "max_new": 3}
    runs = {tuple(run(Recorder(falling(2), [whole_block()]), seed=s, **options)) for s in range(20)}
    assert runs == {(0, 0, 1)}


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_new", -1, ValueError),
        ("max_new", 2.0, TypeError),
        ("temperature", -1, ValueError),
        ("phase_noise", math.nan, ValueError),
        ("thought_noise", -0.1, ValueError),
        ("ban_window", -1, ValueError),
        ("escape_every", -1, ValueError),
        ("freq_penalty", "1", TypeError),
        ("eos_id", -1, ValueError),
        ("seed", -1, ValueError),
        ("max_cycle", True, TypeError),
        ("prompt", [1, 2], TypeError),
        ("tokenizer", object(), TypeError),
    ],
)
def test_a_bad_argument_is_named_before_the_engine_is_touched(name, value, error):
    engine = Recorder(falling(9))
    with pytest.raises(error, match=name):
        run(engine, **{name: value})
    assert not engine.calls


def test_an_engine_of_another_shape_is_named():
    with pytest.raises(TypeError, match="engine must have reset_thought"):
        run(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"\[1, V\], not \[1, 1, 2\]"):
        run(Recorder([[0, 1]]))
    engine = Recorder([0, 1])
    engine.tick = lambda token: engine.logits
    with pytest.raises(TypeError, match="must return a pair"):
        run(engine)
    engine = Recorder([0, 1])
    engine.reset_thought = lambda rows: None
    with pytest.raises(TypeError, match="thought_state"):
        run(engine)
