"""What only a GPU can show: graphs, streams, no waiting, and checks made on the device."""

import contextlib

import pytest
import torch

from atom_fast import Sampler, SamplingError, Status, sample
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import DTYPES, REFERENCE, Backend, decode, saved, scrambled
from tests.sampling.oracle import Case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPU = Backend("triton", "cuda")
SIZE = 9001
GREEDY = Params(temperature=0)
MIXED = [
    Params(seed=1),
    Params(seed=2, top_k=50, frequency_penalty=0.5, ban_window=5),
    Params(seed=3, top_p=0.9, repetition_penalty=1.2, no_repeat_ngram=2),
    Params(seed=4, temperature=0, ban_window=20),
]
# Each stage changes one of its row's first ten tokens.
FURTHER = [
    Params(seed=1, logit_bias={5: 30.0}, dry_multiplier=20, dry_allowed_length=1, dry_breakers=[9]),
    Params(seed=2, top_n_sigma=0.5, temperature=9),
    Params(seed=3, top_k=5, xtc_probability=0.9),
    Params(seed=4, thinking_budget=2, thinking_start=[7], thinking_end=[8, 9], forced={1: 7}),
]
EVERY_STAGE = Params(
    forced={1: 7},
    logit_bias={5: 3.0, 6: -torch.inf},
    repetition_penalty=1.1,
    frequency_penalty=0.3,
    presence_penalty=0.2,
    penalty_window=16,
    mask_ranges=[(100, 4000)],
    ban_window=3,
    no_repeat_ngram=2,
    bad_words=[[7, 5], [9]],
    stop_tokens=[8],
    min_tokens=4,
    temperature=0.7,
    top_k=300,
    top_p=0.8,
    min_p=0.05,
    seed=99,
)


def on_gpu(params, size=SIZE, **options):
    return Sampler(params, size, device="cuda", **options)


def captured(sampler, logits, *arguments, **options):
    """Returns a function that replays one step. Warming up leaves the rows as they were."""
    before = sampler.state_dict()
    sampler.step(logits, *arguments, **options)
    sampler.load_state_dict(before)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sampler.step(logits, *arguments, **options)

    def replay():
        graph.replay()
        return tokens.tolist()

    return replay


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_replays_equal_eager_steps():
    logits = torch.zeros(len(MIXED), SIZE, device="cuda")
    replay = captured(on_gpu(MIXED), logits)
    replayed = [replay() for _ in range(100)]
    assert replayed == decode(on_gpu(MIXED), logits, 100)
    assert replayed[:10] == decode(REFERENCE.sampler(MIXED, SIZE), logits.cpu(), 10)
    assert len({tokens[0] for tokens in replayed}) > 90


def test_capture_needs_no_warm_up_of_the_same_sampler():
    logits = scrambled(len(MIXED), SIZE).cuda()
    expected = decode(on_gpu(MIXED), logits, 1)
    sampler, graph = on_gpu(MIXED), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sampler.step(logits)
    assert saved(sampler, "step") == [0] * len(MIXED)
    graph.replay()
    assert [tokens.tolist()] == expected


def test_every_method_works_between_replays():
    logits = scrambled(4, SIZE)
    static = logits.cuda()
    # Captured with the plainest rows there are, so no stage can have been compiled out.
    plain = Params(temperature=0, seed=0)
    sampler, twin = on_gpu(plain, rows=4), REFERENCE.sampler(plain, SIZE, rows=4)
    replay = captured(sampler, static)
    checkpoint = REFERENCE.sampler(MIXED, SIZE)
    decode(checkpoint, logits, 2)
    changes = [
        lambda each: each.reset(1, EVERY_STAGE, history=[5, 7, 5] * 100),
        lambda each: each.reset(2, Params(seed=5, top_p=0.95)),
        lambda each: each.accept([1, 2, 3, 4]),
        lambda each: each.reorder([1, 1, 2, 0], seeds=[None, 6, None, None]),
        lambda each: each.rollback([2, 1, 0, 3]),
        lambda each: each.load_state_dict(checkpoint.state_dict()),
    ]
    for change in changes:
        change(sampler)
        change(twin)
        assert [replay() for _ in range(3)] == decode(twin, logits, 3)
    assert sampler.state_dict() == twin.state_dict()


def test_further_stages_join_a_captured_graph():
    logits, plain = scrambled(4, SIZE), Params(temperature=0, seed=0)
    sampler = on_gpu(plain, rows=4)
    replay = captured(sampler, logits.cuda())
    for row, params in enumerate(FURTHER):
        sampler.reset(row, params)
    assert [replay() for _ in range(10)] == decode(REFERENCE.sampler(FURTHER, SIZE), logits, 10)


def test_replays_read_new_logits_bitmasks_and_slots():
    sampler = on_gpu(GREEDY, 64, rows=3, fill_token=63)
    logits, slots = torch.zeros(2, 64, device="cuda"), GPU.indices([0, 1])
    bitmask, logprobs = GPU.bitmask([[1, 2], [3, 4]], 64), GPU.tensor([7, 7])
    replay = captured(sampler, logits, bitmask, slots=slots, logprobs_out=logprobs)
    assert replay() == [1, 3]
    logits[:, 41] = 1
    bitmask.copy_(GPU.bitmask([[40, 41]] * 2, 64))
    slots.copy_(GPU.indices([2, -1]))
    logprobs.fill_(7)
    assert replay() == [41, 63]
    assert logprobs.tolist() == [0, 0]
    assert saved(sampler, "history") == [[1], [3], [41]]


def test_a_graph_survives_eager_calls_of_other_sizes():
    logits = scrambled(64, SIZE).cuda()
    params = Params(seed=1, top_k=40, ban_window=4)
    sampler, twin = on_gpu(params, rows=64), on_gpu(params, rows=64)
    slots = GPU.indices([3, 1])
    replay = captured(sampler, logits[:2], slots=slots)
    for each in (sampler, twin):
        each.step(logits)
        each.step(logits.repeat(2, 1), slots=GPU.indices([*range(64), *[-1] * 64]))
    # Whatever those calls freed is handed out again here, and must not be written by a replay.
    bystanders = [
        torch.full((1 << power,), 7, device="cuda") for power in range(4, 20) for _ in range(8)
    ]
    assert [replay() for _ in range(3)] == [
        twin.step(logits[:2], slots=slots).tolist() for _ in range(3)
    ]
    assert all(bool((each == 7).all()) for each in bystanders)


def test_probabilities_and_accept_can_be_captured():
    sampler = on_gpu(Params(temperature=0, ban_window=9), 8)
    logits = torch.zeros(1, 8, device="cuda")
    sampler.accept(sampler.probabilities(logits).argmax(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampler.accept(sampler.probabilities(logits).argmax(1))
    for _ in range(3):
        graph.replay()
    assert saved(sampler, "history") == [[0, 1, 2, 3]]


def test_outgrowing_reserved_history_in_a_graph_is_a_named_failure():
    sampler = on_gpu(Params(temperature=0, ban_window=9), 8, max_history=3, fill_token=7)
    replay = captured(sampler, torch.zeros(1, 8, device="cuda"))
    assert [replay() for _ in range(5)] == [[0], [1], [2], [7], [7]]
    with pytest.raises(SamplingError, match="max_history"):
        sampler.check()


def test_capture_turns_the_present_room_into_the_limit():
    sampler = on_gpu(GREEDY)
    replay = captured(sampler, GPU.tensor([range(SIZE)]))
    with pytest.raises(ValueError, match="max_history"):
        sampler.reset(0, history=[0] * 100_000)
    with pytest.raises(ValueError, match="max_entries"):
        sampler.reset(0, Params(logit_bias=dict.fromkeys(range(SIZE), 1.0)))
    assert replay() == [SIZE - 1]


@pytest.mark.parametrize("params", [MIXED, FURTHER], ids=["mixed", "further"])
def test_no_host_synchronisation(params):
    sampler, logits = on_gpu(params), scrambled(4, SIZE).cuda()
    bitmask, slots = GPU.bitmask([range(SIZE)] * 4, SIZE), GPU.indices([3, 2, -1, 0])
    out, logprobs = GPU.indices([0] * 4), GPU.tensor([0] * 4)

    def use():
        sampler.accept(sampler.step(logits))
        sampler.step(logits, bitmask, slots=slots, out=out, logprobs_out=logprobs)
        sampler.probabilities(logits, bitmask, slots=slots)
        sampler.accept(out, slots=slots)
        sampler.accept([1, 2, 3, 4])
        sampler.reorder([1, 0, 2, 3], seeds=[1, None, None, None])
        return sampler.status

    use()
    with no_synchronisation():
        with pytest.raises(RuntimeError, match="synchroniz"):
            out.tolist()
        sampler.reset(1, EVERY_STAGE, history=[1, 2, 3] * 3000)
        sampler.reset(2)
        use()
        sample(logits, params, history=[[1]] * 4, step=1, strict=False)
        for _ in range(1100):  # Long enough for the history's room to be reviewed.
            sampler.step(logits)
    sampler.check()


def test_a_side_stream():
    source = scrambled(len(MIXED), SIZE).cuda()
    expected = decode(on_gpu(MIXED), source, 5)
    sampler, logits = on_gpu(MIXED), torch.full_like(source, torch.nan)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # A launch on any other stream would run during this wait, and read NaN.
        torch.cuda._sleep(100_000_000)
        logits.copy_(source)
        tokens = [sampler.step(logits) for _ in range(5)]
    stream.synchronize()
    assert torch.stack(tokens).tolist() == expected


def test_the_history_grows_on_a_side_stream():
    sampler, logits = on_gpu(Params(temperature=0, ban_window=9), 8), GPU.tensor([[0] * 8])
    sampler.reset(0, history=[0, 1])
    on_gpu(GREEDY, 8).step(logits)
    old_table, stream = sampler._state.history.shape, torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        sampler._state.fit(history=10_000, entries=0)
        token = sampler.step(logits)
    # These would take the old table's memory while its copy still waits.
    _ = [torch.full(old_table, 7, dtype=torch.int32, device="cuda") for _ in range(8)]
    stream.synchronize()
    assert token.item() == 2


def test_contiguous_rows_past_two_to_the_31():
    rows, size = 8200, 262_144
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    logits = torch.zeros(rows, size, dtype=torch.bfloat16, device="cuda")
    every_row = torch.arange(rows, device="cuda")
    favourites = every_row * 31 + 5
    logits[every_row, favourites] = 100
    sampler = on_gpu(Params(seed=1), size, rows=rows)
    assert torch.equal(sampler.probabilities(logits).argmax(1), favourites)
    assert torch.equal(sampler.step(logits), favourites)


def test_ten_thousand_launches_back_to_back():
    steps, logits = 10_000, scrambled(2, SIZE)
    params = [
        Params(seed=1, top_k=64, ban_window=8),
        Params(seed=2, top_p=0.9, frequency_penalty=0.5, penalty_window=64),
    ]
    sampler, static = on_gpu(params), logits.cuda()
    tokens = torch.empty(steps, 2, dtype=torch.int64, device="cuda")
    for out in tokens:
        sampler.step(static, out=out)
    sampler.check()
    histories = tokens.T.tolist()
    assert saved(sampler, "history") == histories
    for row, each, history in zip(logits.numpy(), params, histories, strict=True):
        for step in range(0, steps, 41):
            Case(row, each, history[:step], step).assert_token(history[step])
    twin = on_gpu(params, max_history=steps)
    assert decode(twin, static, steps) == tokens.tolist()


@pytest.mark.parametrize("stray", [3, -2, 2**32, -(2**63)])
@pytest.mark.parametrize("method", ["step", "accept"])
def test_a_slot_that_names_no_row_is_reported(method, stray):
    sampler, slots = on_gpu(GREEDY, 4, rows=3, fill_token=1), GPU.indices([stray, 2])
    if method == "step":
        assert sampler.step(GPU.tensor([[0, 0, 0, 1]] * 2), slots=slots).tolist() == [1, 3]
    else:
        sampler.accept(GPU.indices([3, 3]), slots=slots)
    with pytest.raises(SamplingError, match="slots held a value outside -1 to 2"):
        sampler.check()
    assert saved(sampler, "history") == [[], [], [3]]
    sampler.check()


@pytest.mark.parametrize("method", ["step", "accept"])
def test_a_repeated_slot_fails_its_row(method):
    sampler, slots = on_gpu(GREEDY, 4, rows=3, fill_token=1), GPU.indices([0, 2, 0])
    logits = GPU.tensor([[0, 0, 0, 1]] * 3)
    if method == "step":
        assert sampler.step(logits, slots=slots).tolist() == [1, 3, 1]
    else:
        sampler.accept(GPU.indices([3, 3, 3]), slots=slots)
    assert sampler.status.tolist() == [Status.REPEATED_SLOT, 0, 0]
    with pytest.raises(SamplingError, match="row 0: slots names this row more than once"):
        sampler.check()
    assert saved(sampler, "history") == [[], [], [3]]
    assert sampler.step(logits, slots=GPU.indices([2, 1, 0])).tolist() == [3, 3, 3]
    sampler.check()


@pytest.mark.parametrize("token", [-1, 4, 2**31, 2**32 + 1])
def test_a_bad_accepted_token_fails_its_row(token):
    sampler = on_gpu(GREEDY, 4, rows=2)
    sampler.accept(GPU.indices([token, 2]))
    assert sampler.status.tolist() == [Status.BAD_TOKEN, 0]
    with pytest.raises(SamplingError, match="row 0: accept was given a token id outside"):
        sampler.check()
    assert saved(sampler, "history") == [[], [2]]


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_host_backends_take_cuda_tensors(name):
    logits, slots = scrambled(2, SIZE), torch.tensor([2, 1])
    bitmask = REFERENCE.bitmask([range(0, SIZE, 3)] * 2, SIZE)
    sampler, twin = on_gpu(MIXED, backend=name), REFERENCE.sampler(MIXED, SIZE)
    logprobs, expected_logprobs = GPU.tensor([7, 7]), torch.zeros(2)
    inputs = (logits.cuda(), bitmask.cuda())
    found = sampler.probabilities(*inputs, slots=slots.cuda())
    tokens = sampler.step(*inputs, slots=slots.cuda(), logprobs_out=logprobs)
    assert all(each.is_cuda for each in (found, tokens, sampler.status))
    torch.testing.assert_close(found.cpu(), twin.probabilities(logits, bitmask, slots=slots))
    assert (
        tokens.tolist()
        == twin.step(logits, bitmask, slots=slots, logprobs_out=expected_logprobs).tolist()
    )
    torch.testing.assert_close(logprobs.cpu(), expected_logprobs)
    sampler.accept(tokens, slots=slots.cuda())
    assert saved(sampler, "step") == [0, 2, 2, 0]


def test_tensors_on_the_wrong_side_are_named():
    sampler, logits = on_gpu(GREEDY, 4), torch.zeros(1, 4)
    with pytest.raises(ValueError, match="logits is on cpu"):
        sampler.step(logits)
    with pytest.raises(ValueError, match="slots is on cpu"):
        sampler.step(logits.cuda(), slots=torch.tensor([0]))
    with pytest.raises(ValueError, match="logits is on cuda"):
        Sampler(GREEDY, 4).step(logits.cuda())


def test_cuda_as_the_default_device():
    logits = scrambled(len(MIXED), SIZE)
    expected = decode(REFERENCE.sampler(MIXED, SIZE), logits, 1)
    with torch.device("cuda"):
        assert decode(on_gpu(MIXED), logits.cuda(), 1) == expected
        assert decode(Sampler(MIXED, SIZE), logits, 1) == expected


@pytest.mark.parametrize(
    ("size", "dtype"), list(zip([50_257, 151_936, 262_144], DTYPES, strict=True)), ids=str
)
def test_large_batches_match_the_reference(size, dtype):
    kinds = [*MIXED, *FURTHER, EVERY_STAGE, Params(seed=6, min_p=0.02), Params(seed=7, top_k=5000)]
    rows = 512
    generator = torch.Generator("cuda").manual_seed(size)
    spread = torch.linspace(0.1, 6, rows, device="cuda")[:, None]
    logits = (torch.randn(rows, size, device="cuda", generator=generator) * spread).to(dtype)
    params = [kinds[row % len(kinds)] for row in range(rows)]
    sampler = on_gpu(params, size)
    steps = decode(sampler, logits, 3)
    sampler.check()
    for row in [*range(0, rows, 25), rows - 1]:
        *history, token = (tokens[row] for tokens in steps)
        Case(logits[row].float().cpu().numpy(), params[row], history, 2).assert_token(token)
    # The rows that the reference did not see must not depend on their batch.
    for first in range(0, rows, 37):
        part = slice(first, first + 37)
        assert decode(on_gpu(params[part], size), logits[part], 3) == [
            tokens[part] for tokens in steps
        ]
