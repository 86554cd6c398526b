"""`step_with_logprobs`: the token's log-probability, the best tokens and the entropy."""

import pickle

import numpy as np
import pytest
import torch

from atom_fast import Draws, Sampler, SamplingError
from atom_fast import SamplingParams as Params
from atom_fast._contract.request import Mode
from atom_fast.reference.report import ranking
from atom_fast.sampling._backends import ThroughCopies
from tests.sampling.helpers import DTYPES, INF, NAN, saved, scrambled
from tests.sampling.oracle import sampler_for
from tests.sampling.test_agreement import random_batch

MODES = ["raw", "scaled", "processed"]
FILL = -7
MIXED = [
    Params(seed=1),
    Params(temperature=0, logit_bias={3: 20}),
    Params(seed=2, temperature=0.7, top_k=4, mask_ranges=[(0, 30)]),
    Params(seed=3, temperature=1.4, top_p=0.8, min_p=0.01, presence_penalty=1),
]


def assert_close(found, expected):
    """Within 1e-5: relative, or absolute below 1."""
    found = found.tolist() if isinstance(found, torch.Tensor) else found
    expected = np.asarray(expected, np.float64)
    assert np.array(found) == pytest.approx(expected, rel=1e-5, abs=1e-5, nan_ok=True)


def assert_row(draws, row, logprobs):
    """`logprobs` is the row's whole distribution, as float64 `[vocab]`."""
    top = draws.top_tokens.shape[1]
    support = [each for each in np.argsort(-logprobs, kind="stable") if logprobs[each] > -INF]
    listed, blank = support[:top], max(0, top - len(support))
    assert draws.top_tokens[row].tolist() == listed + [FILL] * blank
    assert_close(draws.top_logprobs[row], [*logprobs[listed], *[-INF] * blank])
    assert_close(draws.logprobs[row], logprobs[draws.tokens[row].item()])
    assert_close(draws.entropy[row], -np.exp(logprobs[support]) @ logprobs[support])


def assert_undefined(draws, row):
    assert (draws.top_tokens[row] == FILL).all()
    assert all(each[row].isnan().all() for each in (draws.logprobs, draws.entropy, draws[-1]))


def assert_same(first, second):
    torch.testing.assert_close(tuple(first), tuple(second), rtol=0, atol=0, equal_nan=True)


def log_softmax(row, temperature=1):
    row = torch.as_tensor(row).cpu().double()
    return torch.log_softmax(row / float(np.float32(temperature)), 0).numpy()


def draws_of(backend, params, logits, bitmask=None, **options):
    logits = logits.to(backend.device) if torch.is_tensor(logits) else backend.tensor(logits)
    sampler = backend.sampler(params, logits.shape[1], rows=len(logits), fill_token=FILL)
    return sampler.step_with_logprobs(logits, bitmask, **options)


@pytest.mark.parametrize("mode", MODES)
def test_the_tokens_and_the_state_are_those_of_step(backend, mode):
    plain, reporting = (backend.sampler(MIXED, 70) for _ in range(2))
    for step in range(backend.size(fast=300, slow=20, interpreted=1)):  # 300 outgrow the history.
        logits = backend.tensor(scrambled(4, 70, step))
        draws = reporting.step_with_logprobs(logits, top=step % 3, mode=mode)
        assert draws.tokens.tolist() == plain.step(logits).tolist()
    assert saved(reporting, "history") == saved(plain, "history")
    assert saved(reporting, "step") == saved(plain, "step")


def test_by_default_it_is_raw_and_lists_no_tokens(backend):
    logits = scrambled(4, 70)
    draws = draws_of(backend, MIXED, logits)
    assert draws._fields == ("tokens", "logprobs", "entropy", "top_tokens", "top_logprobs")
    assert [each.shape for each in draws] == [(4,)] * 3 + [(4, 0)] * 2
    assert [each.is_floating_point() for each in draws] == [False, True, True, False, True]
    for row in range(4):
        assert_row(draws, row, log_softmax(logits[row]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_raw_is_the_softmax_before_any_stage(backend, dtype):
    logits = backend.tensor(scrambled(4, 600), dtype)[:, ::2]
    draws = draws_of(backend, MIXED, logits, backend.bitmask([range(3, 200)] * 4, 300), top=7)
    for row in range(4):
        assert_row(draws, row, log_softmax(logits[row]))


def test_scaled_is_at_the_temperature_or_at_one_in_place_of_zero(backend):
    logits = scrambled(5, 300)
    params = [*MIXED, Params(top_k=1, temperature=0.5)]
    draws = draws_of(backend, params, logits, top=7, mode="scaled")
    for row, temperature in enumerate([1, 1, 0.7, 1.4, 0.5]):
        assert_row(draws, row, log_softmax(logits[row], temperature))


def test_processed_is_what_probabilities_gives(backend):
    sampler = backend.sampler(MIXED, 300, fill_token=FILL)
    sampler.reset(3, history=range(0, 300, 2))
    logits, bitmask = backend.tensor(scrambled(4, 300)), backend.bitmask([range(3, 200)] * 4, 300)
    expected = sampler.probabilities(logits, bitmask).cpu().double().log().numpy()
    draws = sampler.step_with_logprobs(logits, bitmask, top=7, mode="processed")
    for row in range(4):
        assert_row(draws, row, expected[row])


@pytest.mark.parametrize("mode", MODES)
def test_ties_list_the_lower_id_first(backend, mode):
    logits = torch.full((1, 300), -1.0)
    logits[0, [290, 40]], logits[0, [5, 130]], logits[0, 70] = 2, 0.0, -0.0
    draws = draws_of(backend, Params(seed=1), logits, top=8, mode=mode)
    assert draws.top_tokens.tolist() == [[40, 290, 5, 70, 130, 0, 1, 2]]


def test_processed_lists_only_the_ties_that_the_filters_keep(backend):
    params = [Params(seed=1, top_k=3), Params(seed=1, top_p=0.02), Params(temperature=0)]
    draws = draws_of(backend, params, torch.zeros(3, 100), top=4, mode="processed")
    for row, kept in enumerate([3, 2, 1]):
        assert_row(draws, row, log_softmax([0] * kept + [-INF] * (100 - kept)))


@pytest.mark.parametrize("mode", MODES)
def test_places_past_the_support_and_the_vocabulary_are_filled(backend, mode):
    row = [-INF, 1, -INF, -5000, 2]
    draws = draws_of(backend, Params(seed=1), [row], top=8, mode=mode)
    assert draws.top_tokens.tolist() == [[4, 1, 3, *[FILL] * 5]]
    assert_row(draws, 0, log_softmax(row))


def test_the_largest_top(backend):
    logits = scrambled(1, backend.size(fast=50_000, slow=1500))
    assert_row(draws_of(backend, Params(seed=1), logits, top=1024), 0, log_softmax(logits[0]))


@pytest.mark.parametrize("mode", MODES)
def test_a_forced_token(backend, mode):
    rows = [[1, 2, -3, 0], [1, 2, -INF, 0], [1, NAN, 0, 0]]
    draws = draws_of(backend, Params(forced={0: 2}, temperature=0.5), rows, top=2, mode=mode)
    assert draws.tokens.tolist() == [2, 2, 2]
    for index, row in enumerate(rows):
        if mode == "processed":
            assert_row(draws, index, log_softmax([-INF, -INF, 0, -INF]))
        elif index == 2:
            assert_undefined(draws, index)
        else:
            assert_row(draws, index, log_softmax(row, 0.5 if mode == "scaled" else 1))


@pytest.mark.parametrize("mode", MODES)
def test_nan_or_inf_under_a_mask_spoils_only_the_figures_before_the_mask(backend, mode):
    logits = scrambled(3, 300)
    logits[1, 100], logits[2, 299] = NAN, INF
    params = Params(temperature=0, mask_ranges=[(100, 299)])
    draws = draws_of(backend, params, logits, top=2, mode=mode)
    assert draws.tokens.tolist() == logits[:, :100].argmax(1).tolist()
    if mode == "processed":
        assert_close([draws.logprobs.tolist(), draws.entropy.tolist()], np.zeros((2, 3)))
        return
    assert_row(draws, 0, log_softmax(logits[0]))
    assert_undefined(draws, 1)
    assert_undefined(draws, 2)


@pytest.mark.parametrize("mode", MODES)
def test_failed_and_skipped_rows_beside_a_healthy_one(backend, mode):
    sampler = backend.sampler(Params(seed=1), 40, rows=3, fill_token=FILL)
    logits = scrambled(4, 40)
    logits[0, 5] = NAN
    bitmask = backend.bitmask([range(40), range(40), [], range(40)], 40)
    slots = backend.indices([2, -1, 0, 1])
    with pytest.raises(SamplingError, match="row 2: NaN") as caught:
        sampler.step_with_logprobs(backend.tensor(logits), bitmask, slots=slots, top=2, mode=mode)
    draws = caught.value.draws
    assert caught.value.tokens.tolist() == draws.tokens.tolist()
    assert draws.tokens[:3].tolist() == [FILL] * 3
    assert_undefined(draws, 0)
    assert [each[1].tolist() for each in draws] == [FILL, 0, 0, [FILL] * 2, [-INF] * 2]
    assert_undefined(draws, 2)
    assert_row(draws, 3, log_softmax(logits[3]))
    assert saved(sampler, "step") == [0, 1, 0]


def test_a_full_history_is_a_failed_row(backend):
    sampler = backend.sampler(Params(seed=1), 4, fill_token=FILL, max_history=0, strict=False)
    assert_undefined(sampler.step_with_logprobs(backend.tensor([[0, 1, 2, 3]]), top=1), 0)
    with pytest.raises(SamplingError, match="history is full"):
        sampler.check()


def test_a_long_faint_tail_counts(backend):
    size = backend.size(fast=262_144, slow=2000)
    logits = torch.full((3, size), -20.5)
    logits[0, 7], logits[1, -1], logits[2] = 0, -9, 1000 + scrambled(1, size) / 100
    draws = draws_of(backend, Params(seed=1), logits, top=2)
    for row in range(3):
        assert_row(draws, row, log_softmax(logits[row]))


@pytest.mark.parametrize("mode", ["scaled", "processed"])
def test_extreme_temperatures_and_logits(backend, mode):
    rows = [[3e38, -3e38, 0, 1e38], [0, -1e-30, -3e-30, -1], [0, -3e38, -1, -2]]
    temperatures = [2e38, 1e-30, 1]
    params = [Params(seed=1, temperature=each) for each in temperatures]
    draws = draws_of(backend, params, rows, top=4, mode=mode)
    for index, row in enumerate(rows):
        assert_row(draws, index, log_softmax(row, temperatures[index]))


@pytest.mark.parametrize("mode", MODES)
def test_random_batches(fast_path, mode):
    rng = np.random.default_rng(MODES.index(mode))
    for _ in range(fast_path.size(fast=25, slow=2)):
        cases, logits, bitmask = random_batch(rng, fast_path)
        sampler = sampler_for(fast_path, cases, strict=False, fill_token=FILL)
        top = int(rng.choice([0, 1, 5, 20, fast_path.size(fast=1024, slow=40)]))
        draws = sampler.step_with_logprobs(logits, bitmask, top=top, mode=mode)
        assert sampler.status.tolist() == [case.failure() for case in cases]
        for row, case in enumerate(cases):
            inputs = (case.logits, case.params, case.history, case.step, case.bitmask)
            ranked = None if case.failure() else ranking(Mode[mode.upper()], *inputs)
            if not case.failure():
                case.assert_token(draws.tokens[row].item())
            if ranked is None:
                assert_undefined(draws, row)
                continue
            expected = np.full(len(case.logits), -INF)
            expected[ranked.tokens] = ranked.logprobs
            assert_row(draws, row, expected)


@pytest.mark.parametrize("strided", [False, True])
def test_out_is_filled_and_returned(backend, strided):
    logits = scrambled(4, 70)
    expected = draws_of(backend, MIXED, logits, top=3)
    with torch.inference_mode():
        buffers = [each.new_full((2, *each.shape), 99) for each in expected]
        if strided:
            buffers = [each.movedim(0, -1).contiguous().movedim(-1, 0) for each in buffers]
        out = Draws(*(each[1] for each in buffers))
    assert draws_of(backend, MIXED, logits, top=3, out=out) is out
    assert_same(out, expected)
    assert all((each[0] == 99).all() for each in buffers)


def test_no_rows(backend):
    sampler = backend.sampler(Params(), 4)
    draws = sampler.step_with_logprobs(
        backend.tensor(torch.zeros(0, 4)), slots=backend.indices([]), top=2
    )
    assert [each.shape for each in draws] == [(0,)] * 3 + [(0, 2)] * 2


def test_through_the_host():
    direct, copying = (Sampler(MIXED, 70, backend="reference") for _ in range(2))
    copying._backend = ThroughCopies(copying._backend, torch.device("cpu"))
    logits = scrambled(4, 70)
    assert_same(*(each.step_with_logprobs(logits, top=3) for each in (direct, copying)))


def test_an_error_keeps_its_draws_when_pickled():
    with pytest.raises(SamplingError) as caught:
        Sampler(Params(), 2, backend="reference").step_with_logprobs(torch.tensor([[NAN, 0]]))
    assert_same(pickle.loads(pickle.dumps(caught.value)).draws, caught.value.draws)


def blank(**changes):
    ids, figures = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 3)
    return Draws(ids[:, 0].clone(), torch.zeros(2), torch.zeros(2), ids, figures)._replace(
        **changes
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top": -1}, ValueError, "top must be 0 to 1,024, not -1"),
        ({"top": 1025}, ValueError, "top must be 0 to 1,024, not 1025"),
        ({"top": True}, TypeError, "top must be an integer"),
        ({"mode": "RAW"}, ValueError, "mode must be one of 'raw', 'scaled', 'processed'"),
        ({"mode": 0}, TypeError, "mode must be a string"),
        ({"out": torch.zeros(2)}, TypeError, "out must be a Draws, not Tensor"),
        ({"out": blank(), "top": 2}, ValueError, r"out.top_tokens must have shape \[2, 2\]"),
        ({"out": blank(entropy=None)}, TypeError, "out.entropy must be a torch tensor"),
        ({"out": blank(tokens=torch.zeros(2))}, TypeError, "out.tokens must be torch.int64"),
        (
            {"out": blank(logprobs=torch.zeros(3))},
            ValueError,
            r"out.logprobs must have shape \[2\]",
        ),
        ({"out": blank(entropy=torch.zeros(2, device="meta"))}, ValueError, "entropy is on meta"),
        ({"out": blank(top_logprobs=torch.zeros(2, 1).expand(2, 3))}, ValueError, "is expanded"),
        ({"logits": torch.zeros(2, 5)}, ValueError, "logits has 5 columns"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, error, message):
    sampler = Sampler(Params(seed=1), 4, rows=2)
    with pytest.raises(error, match=message):
        sampler.step_with_logprobs(**{"logits": torch.zeros(2, 4), "top": 3, **arguments})
    assert saved(sampler, "step") == [0, 0]
