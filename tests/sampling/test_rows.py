"""A sampler's rows: keys, slots, reset, accept, rollback and reorder."""

import pytest
import torch

from atom_fast import SamplingError
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import REFERENCE, decode, saved, scrambled
from tests.sampling.oracle import Case

SIZE = 70
LOGITS = scrambled(3, SIZE) / 4
CYCLING = Params(temperature=0, ban_window=99)


def stateful(seed):
    return Params(seed=seed, frequency_penalty=0.7, ban_window=2, no_repeat_ngram=2, top_k=30)


def alone(params, steps, history=(), stream=0, row=0):
    """A row's tokens from the reference's functions, with no sampler involved."""
    tokens = []
    for step in range(steps):
        tokens.append(
            Case(LOGITS[row].numpy(), params, [*history, *tokens], step, None, stream).token()
        )
    return tokens


def test_one_params_for_many_rows_numbers_their_streams(backend):
    sampler = backend.sampler(stateful(5), SIZE, rows=3)
    decode(sampler, backend.tensor(LOGITS[:1]).expand(3, -1), 2)
    expected = [alone(stateful(5), 2, stream=stream) for stream in range(3)]
    assert saved(sampler, "history") == expected
    assert len(set(map(tuple, expected))) == 3


def test_listed_params_all_take_stream_zero(backend):
    tokens = backend.sample(backend.tensor(LOGITS[:1]).expand(2, -1), [stateful(5)] * 2, step=0)
    assert tokens == alone(stateful(5), 1) * 2


def test_every_bit_of_seed_and_step_counts(backend):
    keys = [(0, 0), (2**32, 0), (2**63, 0), (2**64 - 1, 0), (0, 2**31), (0, 2**32), (0, 2**63 - 2)]
    flat = torch.zeros(len(keys), 1000)
    params = [Params(seed=seed, forced={1: 0}) for seed, _ in keys]
    expected = [Case(flat[0].numpy(), Params(seed=seed), step=step).token() for seed, step in keys]
    assert len(set(expected)) == len(keys)
    assert backend.sample(backend.tensor(flat), params, step=[step for _, step in keys]) == expected


def test_a_forced_step_is_not_matched_by_its_low_bits(backend):
    assert backend.sample([[0, 1]], Params(forced={1: 0}, temperature=0), step=2**32 + 1) == [1]


def test_no_seed_takes_one_from_torch(backend):
    def seeds():
        sampler = backend.sampler([Params(), Params()], SIZE)
        first = saved(sampler, "seed")
        sampler.reset(0)
        return [*first, saved(sampler, "seed")[0]]

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        first, second = seeds(), seeds()
        torch.default_generator.manual_seed(1)
        assert seeds() == first
        torch.default_generator.manual_seed(1)
        tokens = backend.sample(backend.tensor(LOGITS[:1]), Params())
    assert len({*first, *second}) == 6
    assert tokens == alone(Params(seed=first[0]), 1)


def test_seeded_sampling_leaves_torchs_generator_alone(backend):
    before = torch.get_rng_state()
    backend.sampler(stateful(1), SIZE).step(backend.tensor(LOGITS[:1]))
    assert torch.equal(torch.get_rng_state(), before)


def test_sample_is_the_stateless_form(backend):
    expected = alone(stateful(2), 3, history=[1, 2])
    histories = [[1, 2, *expected[:step]] for step in range(3)]
    logits = backend.tensor(LOGITS[:1]).expand(3, -1)
    assert backend.sample(logits, [stateful(2)] * 3, history=histories, step=[0, 1, 2]) == expected


def test_slots_choose_rows_and_others_rest(backend):
    sampler = backend.sampler([stateful(seed) for seed in range(4)], SIZE, fill_token=69)
    logits = backend.tensor(LOGITS[:1]).expand(3, -1)
    three, zero = alone(stateful(3), 2), alone(stateful(0), 1)
    assert sampler.step(logits, slots=backend.indices([3, -1, 0])).tolist() == [three[0], 69, *zero]
    assert sampler.step(logits, slots=backend.indices([-1, 3, -1])).tolist() == [69, three[1], 69]
    assert saved(sampler, "history") == [zero, [], [], three]


def test_logits_and_bitmask_rows_follow_the_batch_not_the_slots(backend):
    sampler = backend.sampler([CYCLING, Params(temperature=0, mask_ranges=[(3, 3)])], 4)
    logits = backend.tensor([[0, 1, 2, 3], [3, 2, 1, 0], [torch.nan] * 4])
    bitmask = backend.bitmask([[0, 1, 3], [2, 3], []], 4)
    slots = backend.tensor([1, 9, 0, 9, -1, 9], torch.int32)[::2]
    assert (
        sampler.probabilities(logits, bitmask, slots=slots).tolist()
        == torch.eye(4)[[1, 2, 0]].tolist()
    )
    assert sampler.step(logits, bitmask, slots=slots).tolist() == [1, 2, 0]


def test_reset_of_one_row_while_another_runs(backend):
    sampler = backend.sampler(
        [stateful(1), Params(seed=2, logit_bias={0: 50}, mask_ranges=[(9, 69)])], SIZE
    )
    logits = backend.tensor(LOGITS[:1]).expand(2, -1)
    sampler.step(logits)
    # Both the history and the entries outgrow their tables.
    prompt = [5, 6, 7] * backend.size(fast=2000, slow=60)
    newcomer = Params(
        seed=3, presence_penalty=9, bad_words=[[t, t] for t in range(SIZE)] * 2, forced={1: 8}
    )
    sampler.reset(1, newcomer, history=prompt)
    decode(sampler, logits, 2)
    assert saved(sampler, "history") == [alone(stateful(1), 3), prompt + alone(newcomer, 2, prompt)]
    assert saved(sampler, "step") == [3, 2]


def test_reset_without_params_replays_the_row(backend):
    sampler = backend.sampler(stateful(1), SIZE, rows=2)
    logits, slots = backend.tensor(LOGITS[:1]), backend.indices([1])
    sampler.accept([4, 4])
    sampler.reset(1)
    assert sampler.step(logits, slots=slots).tolist() == alone(stateful(1), 1, stream=1)
    sampler.reset(1, stateful(1))
    assert sampler.step(logits, slots=slots).tolist() == alone(stateful(1), 1, stream=0)


def test_probabilities_do_not_move_the_rows(backend):
    sampler = backend.sampler(stateful(1), SIZE)
    before = sampler.state_dict()
    found = sampler.probabilities(backend.tensor(LOGITS[:1], torch.bfloat16))
    assert (found.dtype, found.shape, found.device.type) == (
        torch.float32,
        (1, SIZE),
        backend.device,
    )
    assert sampler.state_dict() == before


def test_accepted_tokens_count_as_drawn(backend):
    expected = alone(stateful(1), 4)
    sampler = backend.sampler(stateful(1), SIZE)
    sampler.accept(expected[:1])
    sampler.accept(backend.indices(expected[1:2]))
    sampler.accept(backend.tensor(expected[2:3], torch.int32))
    assert sampler.step(backend.tensor(LOGITS[:1])).tolist() == expected[3:]


def test_accept_with_slots(backend):
    sampler = backend.sampler(Params(), SIZE, rows=3)
    sampler.accept(backend.indices([7, -5, 8, 999]), slots=backend.indices([2, -1, 0, -1]))
    assert saved(sampler, "history") == [[8], [], [7]]
    assert saved(sampler, "step") == [1, 0, 1]


def test_rollback_restores_penalties_bans_and_noise(backend):
    sampler = backend.sampler([stateful(1), stateful(2)], SIZE)
    expected = [alone(stateful(seed), 2) for seed in (1, 2)]
    for tokens in ([expected[0][0], expected[1][1]], [expected[0][1], expected[1][0]], [3, 3]):
        sampler.accept(tokens)
    sampler.rollback(1)
    sampler.rollback(backend.indices([1, 2]))
    logits = backend.tensor(LOGITS[:1]).expand(2, -1)
    assert sampler.step(logits).tolist() == [expected[0][1], expected[1][0]]


def test_rollback_brings_old_tokens_back_into_the_window(backend):
    sampler = backend.sampler(Params(temperature=0, ban_window=1), 3)
    sampler.reset(0, history=[0])
    flat = backend.tensor([[0, 0, 0]])
    assert decode(sampler, flat, 1) == [[1]]
    sampler.rollback([1])
    assert decode(sampler, flat, 1) == [[1]]


def test_rollback_never_reaches_the_given_history(backend):
    sampler = backend.sampler(Params(), SIZE, rows=2)
    sampler.accept([1, 2])
    sampler.reset(1, history=[3, 4, 5])
    with pytest.raises(ValueError, match="counts takes 1 from row 1"):
        sampler.rollback(1)
    assert saved(sampler, "history") == [[1], [3, 4, 5]]


def test_reorder_moves_whole_rows(backend):
    masked = Params(seed=2, mask_ranges=[(0, 59)], logit_bias={61: 2}, ban_window=1)
    sampler = backend.sampler([stateful(1), stateful(9), masked], SIZE)
    first, last = alone(stateful(1), 2), alone(masked, 2)
    sampler.accept([first[0], 0, last[0]])
    sampler.reorder(backend.indices([2, 0, 0]))
    sampler.step(backend.tensor(LOGITS[:1]).expand(3, -1))
    assert saved(sampler, "history") == [last, first, first]


def test_reorder_with_seeds_parts_forks(backend):
    sampler = backend.sampler(stateful(1), SIZE, rows=3)
    sampler.accept([4, 5, 6])
    sampler.reorder([1, 1, 1], seeds=[None, 2**64 - 1, 8])
    keys = [(1, 1), (2**64 - 1, 0), (8, 0)]
    expected = [
        Case(LOGITS[0].numpy(), stateful(seed), [5], 1, None, stream).token()
        for seed, stream in keys
    ]
    assert sampler.step(backend.tensor(LOGITS[:1]).expand(3, -1)).tolist() == expected
    for row in range(3):
        sampler.reset(row)
    assert list(zip(saved(sampler, "seed"), saved(sampler, "stream"), strict=True)) == keys


def test_samplers_do_not_share_state(backend):
    samplers = [backend.sampler(CYCLING, 4), backend.sampler(CYCLING, 4)]
    flat = backend.tensor([[0, 0, 0, 0]])
    assert [samplers[turn].step(flat).item() for turn in (0, 0, 1, 0)] == [0, 1, 0, 2]


def test_the_thread_count_does_not_matter(backend):
    if backend.name != "cpu":
        pytest.skip("only the C++ backend uses threads")
    logits = scrambled(16, backend.size(fast=50_257, slow=300))
    params, before = Params(seed=1, top_p=0.9), torch.get_num_threads()
    expected = REFERENCE.sample(logits, params, step=0)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert backend.sample(logits, params, step=0) == expected
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("replace", ["reset", "reorder", "load_state_dict"])
def test_replacing_a_failed_row_does_not_hide_the_failure(backend, replace):
    sampler = backend.sampler(Params(temperature=0), 2, rows=2, strict=False)
    arguments = {"reset": 1, "reorder": [0, 0], "load_state_dict": sampler.state_dict()}
    sampler.step(backend.tensor([[0, 1], [0, float("nan")]]))
    getattr(sampler, replace)(arguments[replace])
    assert sampler.status.tolist() == [0, 0]
    with pytest.raises(SamplingError, match="since been replaced: NaN"):
        sampler.check()
    sampler.check()


def test_a_mask_is_not_taken_for_ids(backend):
    sampler, mask = backend.sampler(Params(), 3, rows=3), torch.tensor([True, False, True])
    for call in (
        lambda: sampler.reorder(mask),
        lambda: sampler.reorder(list(mask)),
        lambda: sampler.reset(0, history=mask),
        lambda: sampler.accept(mask.tolist()),
        lambda: Params(stop_tokens=mask.numpy()),
    ):
        with pytest.raises(TypeError, match="not bool"):
            call()
