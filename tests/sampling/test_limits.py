"""What is too long is refused unread. No memory could hold these inputs as lists."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

from atom_fast import Atomizer, Sampler, sample
from atom_fast import SamplingParams as Params
from atom_fast._contract import checks as contract

GREEDY = Params(temperature=0)
HUGE = 2**50
ONE = torch.ones((), dtype=torch.int32)

TOO_LONG = {
    "tensor": ONE.expand(HUGE),
    "wide tensor": ONE.expand(2, HUGE),
    "deep tensor": ONE.expand(2, 2, HUGE),
    "array": np.broadcast_to(1, HUGE),
    "wide array": np.broadcast_to(1, (2, HUGE)),
    "range": range(HUGE),
    "range past len": range(2**70),
}


def _with_history(state, history):
    return {**state, "rows": [{**row, "history": history} for row in state["rows"]]}


# The last word is the name that the error gives.
CALLS = {
    "reset history": lambda sampler, x: sampler.reset(0, history=x),
    "accept tokens": lambda sampler, x: sampler.accept(x),
    "accept with slots": lambda sampler, x: sampler.accept(x, slots=torch.tensor([0])),
    "rollback counts": lambda sampler, x: sampler.rollback(x),
    "reorder rows": lambda sampler, x: sampler.reorder(x),
    "reorder seeds": lambda sampler, x: sampler.reorder([0, 1], seeds=x),
    "load rows": lambda sampler, x: sampler.load_state_dict({**sampler.state_dict(), "rows": x}),
    "load history": lambda sampler, x: sampler.load_state_dict(
        _with_history(sampler.state_dict(), x)
    ),
    "sample history": lambda _, x: sample(torch.zeros(2, 9), GREEDY, history=x),
    "sample step": lambda _, x: sample(torch.zeros(2, 9), GREEDY, step=x),
    "new params": lambda _, x: Sampler(x, 9),
}
LISTS = ["stop_tokens", "allowed_tokens", "logit_bias", "forced", "mask_ranges", "bad_words"]


def refused(name):
    return pytest.raises((ValueError, TypeError), match=name)


@pytest.mark.parametrize("call", CALLS)
def test_calls_refuse_what_is_too_long(call):
    sampler = Sampler(GREEDY, 9, rows=2, max_history=50)
    before = sampler.state_dict()
    for values in [*TOO_LONG.values(), itertools.repeat(1)]:
        with refused(call.split()[-1].replace("slots", "slots|tokens")):
            CALLS[call](sampler, values)
    assert sampler.state_dict() == before


def test_slots_and_a_bitmask_are_measured_before_they_are_copied():
    sampler, logits = Sampler(GREEDY, 9), torch.zeros(1, 9)
    with refused("slots must have 1 rows"):
        sampler.step(logits, slots=ONE.expand(HUGE))
    with refused("slots must have 1 rows"):
        sampler.accept([1], slots=ONE.expand(HUGE))
    assert sampler.step(logits, (ONE * 8).expand(1, HUGE)).tolist() == [3]


def test_a_history_one_past_the_limit():
    history = ONE.expand(2**28 + 1)
    message = "268435457 tokens, but max_history is 268435456"
    with pytest.raises(ValueError, match=message):
        Sampler(GREEDY, 9).reset(0, history=history)
    with pytest.raises(ValueError, match=message):
        sample(torch.zeros(1, 9), GREEDY, history=[history])


@pytest.mark.parametrize("form", [list, iter, np.array, torch.tensor])
@pytest.mark.parametrize("room", [0, 5, 2**16 + 1])
def test_a_history_may_fill_its_room_and_no_more(form, room):
    sampler, ids = Sampler(GREEDY, 9, max_history=room), [index % 9 for index in range(room)]
    sampler.reset(0, history=form(ids))
    with pytest.raises(ValueError, match=f"max_history is {room}"):
        sampler.reset(0, history=form([*ids, 1]))
    assert sampler.state_dict()["rows"][0]["history"] == ids


@pytest.mark.parametrize("name", LISTS)
def test_parameters_refuse_what_is_too_long(name):
    for values in TOO_LONG.values():
        for given in (values, [values]):
            with refused(name):
                Params(**{name: given})
    with refused(name):
        Params(**{name: [itertools.repeat(1)]})


@pytest.mark.parametrize("name", LISTS)
def test_parameters_stop_reading_an_endless_iterator(name, monkeypatch):
    monkeypatch.setattr(contract, "MAX_ENTRIES", 100)
    with pytest.raises(ValueError, match=f"{name} must .* at most"):
        Params(**{name: itertools.repeat(1 if name.endswith("tokens") else (1, 1))})


def test_a_context_group_that_is_too_long():
    for values in TOO_LONG.values():
        with pytest.raises(ValueError, match="context_group must have shape"):
            Atomizer().load_state_dict({"context_group": values})


@pytest.mark.parametrize("form", [torch.from_numpy, np.asarray])
def test_a_long_array_is_not_made_a_list(form):
    history = form(np.arange(100_000) % 700 + 300)
    sampler, logits = Sampler(Params(temperature=0, ban_window=700), 1000), torch.arange(1000.0)
    tracemalloc.start()
    try:
        sampler.reset(0, history=history)
        drawn = sample(logits[None], Params(temperature=0, ban_window=700), history=history[None])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * len(history)  # A list takes 40 bytes for each of these ids.
    assert drawn.tolist() == sampler.step(logits[None]).tolist() == [299]


@pytest.mark.parametrize("length", [1, 500])
def test_arrays_of_every_kind_are_checked_as_lists_are(length):
    sampler, good = Sampler(GREEDY, 9), [1] * length
    for dtype in (np.uint8, np.int16, np.uint32, np.uint64, ">i8", object):
        sampler.reset(0, history=np.array([8, 5, 0, 5] * length, dtype)[-2::-2])
        assert sampler.state_dict()["rows"][0]["history"] == [0, 8] * length
    for bad in (
        *(torch.tensor([*good, token]) for token in (9, -1, 2**32)),
        *(torch.tensor(good, dtype=dtype) for dtype in (torch.bfloat16, torch.bool)),
        torch.tensor(good)[:, None],
        torch.tensor(1),
        np.array([*good, 2**63], np.uint64),
        np.array([*good, 1.5], object),
        np.ma.masked_equal([*good, 99], 99),
    ):
        with refused("history"):
            sampler.reset(0, history=bad)
