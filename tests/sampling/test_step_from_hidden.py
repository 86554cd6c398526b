"""`step_from_hidden` gives what `step` gives on `head.logits`, from few of the logits."""

import copy
import multiprocessing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast import OutputHead, Sampler, SamplingError, SamplingParams, _native
from atom_fast._base.bitmask import words_for
from atom_fast._contract.declarations import parameter
from atom_fast._contract.params import DECLARATIONS
from atom_fast._contract.request import PROBABILITIES, Request
from atom_fast.sampling import _screen
from tests.sampling.heads import awkward_heads, normal, on_threads
from tests.sampling.helpers import DTYPES, INF, NAN, bits

VOCAB, WIDTH = 6001, 64
TOP_K = SamplingParams(top_k=20, seed=1)
FILTERS = {
    "greedy": {"temperature": 0},
    "top-k": {"top_k": 20},
    "top-k, top-p": {"top_k": 30, "top_p": 0.8, "temperature": 3},
    "min-p": {"min_p": 0.1},
    "top-k, min-p": {"top_k": 30, "min_p": 0.3, "temperature": 2},
    "all three": {"top_k": 30, "top_p": 0.9, "min_p": 0.2, "temperature": 2},
    "min-p first": {"top_p": 0.7, "min_p": 0.05, "dialect": "vllm"},
    "temperature last": {"top_k": 9, "min_p": 0.1, "temperature": 5, "dialect": "llama.cpp"},
}
UNSCREENED = {"none": {}, "top-p": {"top_p": 0.9}, "top-p first": {"top_p": 0.5, "min_p": 0.1}}
EDITS = [
    {"logit_bias": {5: 100.0, 77: 14.0, 78: -INF, 900: -9.0}},
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.3},
    {"frequency_penalty": -0.8, "presence_penalty": 2.0},
    {"ban_window": 3, "no_repeat_ngram": 2},
    {"mask_ranges": [(100, 2500)]},
    {"allowed_tokens": range(0, VOCAB, 90)},
    {"forced": {1: 7}},
]


@pytest.fixture
def screenings(monkeypatch):
    """What each call did. It also spoils the unwritten logits, which could be right by chance."""
    found, screen_head = [], _native.screen_head

    def recorded(tables, request, *others):
        request.logits.fill_(NAN)
        found.append(screen_head(tables, request, *others))
        return found[-1]

    monkeypatch.setattr(_screen._native, "screen_head", recorded)
    return found


def assert_same_step(sampler, hidden, head, bitmask=None, slots=None):
    """Also compares the whole distribution, as a single draw would seldom show a lost token."""
    twin, logits = copy.copy(sampler), head.logits(hidden)
    request = Request(hidden, bitmask, slots, kind=PROBABILITIES, head=head)
    shares = [copy.copy(twin).probabilities(logits, bitmask, slots=slots)]
    shares.append(copy.copy(twin)._serve(request).probabilities)
    assert torch.equal(shares[0] > 0, shares[1] > 0)
    torch.testing.assert_close(*shares, rtol=1e-6, atol=0)
    tokens = sampler.step_from_hidden(hidden, head, bitmask, slots=slots)
    assert tokens.tolist() == twin.step(logits, bitmask, slots=slots).tolist()
    assert sampler.state_dict() == twin.state_dict()
    return tokens


def random_mask(share, *shape):
    flags = normal(*shape, VOCAB).flatten(0, -2).sigmoid() < share
    rows = [torch.from_numpy(bits(row.nonzero()[:, 0].tolist(), VOCAB)) for row in flags]
    return torch.stack(rows).view(*shape, words_for(VOCAB))


@st.composite
def any_params(draw):
    fields = dict(draw(st.sampled_from([*FILTERS.values(), *UNSCREENED.values()])))
    for edit in draw(st.lists(st.sampled_from(EDITS), max_size=3)):
        fields |= edit
    return SamplingParams(**fields, seed=draw(st.integers(0, 99)))


@settings(max_examples=40)
@given(awkward_heads([VOCAB]), st.data())
def test_any_head_gives_the_plain_steps_tokens(isa, screenings, case, data):
    head, hidden = case
    rows = len(hidden)
    params = data.draw(st.lists(any_params(), min_size=1, max_size=2))
    sampler = Sampler([params[row % len(params)] for row in range(rows)], VOCAB, strict=False)
    length = data.draw(st.sampled_from([0, 30, 700]))
    for row, best in enumerate(head.logits(hidden).topk(350).indices.tolist()):
        sampler.reset(row, history=(best * 2)[:length])
    share = data.draw(st.sampled_from([None, None, 0.1, 0.7]))
    for _ in range(2):
        assert_same_step(sampler, hidden, head, share and random_mask(share, rows))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FILTERS)
def test_filters_with_a_floor_need_few_logits(isa, screenings, name, dtype):
    head = OutputHead(normal(VOCAB, 2 * WIDTH).to(dtype) / 4)
    sampler = Sampler(SamplingParams(**FILTERS[name], repetition_penalty=1.2, seed=0), VOCAB)
    for hidden in normal(3, 1, 2 * WIDTH):
        assert_same_step(sampler, hidden, head)
    assert all(each.bounded == VOCAB and 0 < each.exact < VOCAB / 20 for each in screenings)


@pytest.mark.parametrize("name", UNSCREENED)
def test_other_filters_get_every_logit(screenings, name):
    sampler = Sampler(SamplingParams(**UNSCREENED[name], seed=0), VOCAB)
    assert_same_step(sampler, normal(1, WIDTH), OutputHead(normal(VOCAB, WIDTH)))
    assert (screenings[-1].bounded, screenings[-1].exact) == (0, VOCAB)


@pytest.mark.parametrize("params", [TOP_K, SamplingParams(top_p=0.9, seed=0)])
def test_masked_tokens_are_not_computed(screenings, params):
    allowed = [range(row, VOCAB, 100) for row in range(3)]
    bitmask = torch.stack([torch.from_numpy(bits(each, VOCAB)) for each in allowed])
    head = OutputHead(normal(VOCAB, WIDTH))
    assert_same_step(Sampler(params, VOCAB, rows=3), normal(3, WIDTH), head, bitmask)
    assert screenings[-1].bounded == 0
    assert screenings[-1].exact <= 3 * sum(map(len, allowed))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_batch_with_slots_and_mixed_rows(isa, screenings, threads):
    params = [TOP_K] * 39 + [SamplingParams(top_p=0.9, seed=0)]
    slots = torch.tensor([-1, *range(39, 5, -1), -1])
    head = OutputHead(normal(VOCAB, 4 * WIDTH))
    with on_threads(threads):
        sampler = Sampler([SamplingParams(temperature=0, seed=0)] * 30 + params[30:], VOCAB)
        assert_same_step(sampler, normal(len(slots), 4 * WIDTH), head, slots=slots)
    assert screenings[-1].bounded == 33 * VOCAB


def test_ties_go_to_the_lower_ids(isa, screenings):
    weight, hidden = normal(VOCAB, WIDTH), normal(1, WIDTH)
    weight[100::100] = hidden
    sampler = Sampler(SamplingParams(top_k=3, seed=0), VOCAB)
    tokens = {assert_same_step(sampler, hidden, OutputHead(weight)).item() for _ in range(20)}
    assert tokens == {100, 200, 300}
    assert screenings[-1].bounded


def test_a_loose_bound_is_given_up_for_a_while(screenings):
    head, sampler = OutputHead(normal(VOCAB, WIDTH)), Sampler(TOP_K, VOCAB)
    assert_same_step(sampler, torch.zeros(1, WIDTH), head)  # All logits tie.
    screenings.clear()
    for _ in range(40):
        sampler.step_from_hidden(normal(1, WIDTH), head)
    assert not screenings[0].bounded
    assert screenings[-1].bounded


@pytest.mark.parametrize("value", [NAN, INF, -INF, 3e38])
@pytest.mark.parametrize("where", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("masked", [False, True])
def test_values_that_are_not_finite_do_what_they_do_in_a_step(screenings, where, value, masked):
    tensors = {"hidden": normal(2, WIDTH), "weight": normal(VOCAB, WIDTH), "bias": normal(VOCAB)}
    tensors[where].view(-1)[-1] = value
    params = SamplingParams(top_k=5, mask_ranges=[(VOCAB - 1, VOCAB - 1)] * masked, seed=0)
    sampler = Sampler(params, VOCAB, rows=2, strict=False)
    assert_same_step(sampler, tensors["hidden"], OutputHead(tensors["weight"], tensors["bias"]))


def test_a_failed_row_is_raised():
    head, nothing = OutputHead(normal(VOCAB, WIDTH)), torch.zeros(1, 0, dtype=torch.int32)
    with pytest.raises(SamplingError, match="allowed"):
        Sampler(TOP_K, VOCAB).step_from_hidden(normal(1, WIDTH), head, nothing)


@pytest.mark.parametrize("share", [None, 0.7])
@pytest.mark.parametrize("length", [0, 600])
def test_drafts_are_screened_with_their_own_history(screenings, share, length):
    params = SamplingParams(top_k=2, presence_penalty=50, seed=0)
    head, sampler = OutputHead(normal(VOCAB, WIDTH)), Sampler(params, VOCAB, rows=3)
    for row in range(3):
        sampler.reset(row, history=range(length))
    hidden = normal(3, 1, WIDTH).expand(
        -1, 31, -1
    )  # Each token drawn leaves its place to the next.
    masks, logits = share and random_mask(share, 3, 31), head.logits(hidden[:, 0])
    twin, at = copy.copy(sampler), lambda place: share and masks[:, place]
    plain = torch.stack([twin.step(logits, at(place)) for place in range(31)], dim=1)
    drafts = plain[:, :30].clone()
    drafts[1, 4:], drafts[2, 2] = -1, 0

    after = drafts[:, :30]
    wanted = copy.copy(sampler).peek(logits, at(30), after=after)
    assert torch.equal(sampler.peek(hidden[:, 0], at(30), after=after, head=head), wanted)
    tokens, counts = sampler.verify(hidden, drafts, masks, head=head)
    assert counts.tolist() == [31, 5, 3]
    for found, wanted, count in zip(tokens, plain, counts, strict=True):
        assert torch.equal(found[:count], wanted[:count])
    assert all(each.bounded for each in screenings)


def test_a_report_from_hidden_states_is_that_of_all_the_logits():
    head, hidden = OutputHead(normal(VOCAB, WIDTH)), normal(1, WIDTH)
    found = Sampler(TOP_K, VOCAB).step_with_logprobs(hidden, top=30, head=head)
    expected = Sampler(TOP_K, VOCAB).step_with_logprobs(head.logits(hidden), top=30)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_stage_that_declares_nothing_gets_every_logit(screenings, monkeypatch):
    undeclared = DECLARATIONS["ban_window"]._replace(
        keeps_bound=parameter(0, None).metadata["declaration"].keeps_bound
    )
    monkeypatch.setitem(DECLARATIONS, "ban_window", undeclared)
    head, hidden = OutputHead(normal(VOCAB, WIDTH)), normal(1, WIDTH)
    for window in (0, 12_345):  # No other test has packed these parameters.
        Sampler(SamplingParams(top_k=20, ban_window=window), VOCAB).step_from_hidden(hidden, head)
    assert [each.exact == VOCAB for each in screenings] == [False, True]


def _assign(weight, row):
    weight.data = weight.detach().index_copy(0, torch.tensor([4321]), row)


def _optimize(weight, row):
    weight.grad = torch.zeros_like(weight)
    weight.grad[4321, 8:] = -9 * row[0, 8:]
    torch.optim.SGD([weight], lr=1, fused=True).step()


CHANGES = {
    "in place": lambda weight, row: weight.detach()[4321].copy_(row[0]),
    "one value": lambda weight, row: weight.detach()[4321, 40].fill_(1000 * row[0, 40]),
    "new memory": _assign,
    "later columns through data": lambda weight, row: weight.data[4321, 8:].add_(9 * row[0, 8:]),
    "a fused optimizer": _optimize,
    "a row through data": lambda weight, row: weight.data[4321].copy_(row[0]),
    "a row through NumPy": lambda weight, row: weight.detach().numpy().__setitem__(4321, row[0]),
    "a column through data": lambda weight, row: weight.data[:, 40].copy_(
        1000 * row[0, 40] * (torch.arange(VOCAB) == 4321)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_noticed_at_once(screenings, change):
    weight, hidden = torch.nn.Parameter(normal(VOCAB, WIDTH)), normal(1, WIDTH)
    head, sampler = OutputHead(weight), Sampler(SamplingParams(temperature=0, seed=0), VOCAB)
    assert sampler.step_from_hidden(hidden, head).item() != 4321
    CHANGES[change](weight, 2 * hidden)
    assert [sampler.step_from_hidden(hidden, head).item() for _ in range(2)] == [4321] * 2
    assert screenings[-1].bounded


@torch.inference_mode()
def test_weights_of_inference_mode_are_watched_too():
    weight, hidden = normal(VOCAB, WIDTH), normal(1, WIDTH)
    head, sampler = OutputHead(weight), Sampler(SamplingParams(temperature=0, seed=0), VOCAB)
    weight[4321] = 2 * hidden
    assert sampler.step_from_hidden(hidden, head).item() == 4321


def test_a_new_type_and_a_new_bias_are_noticed():
    layer, hidden = torch.nn.Linear(WIDTH, VOCAB), normal(1, WIDTH)
    head, sampler = OutputHead(layer.weight, layer.bias), Sampler(TOP_K, VOCAB)
    layer.bfloat16().bias.data[99] = 1000
    assert assert_same_step(sampler, hidden, head).item() == 99


def test_one_head_does_not_hide_a_write_from_another():
    weight, hidden = normal(VOCAB, WIDTH), normal(1, WIDTH)
    first, sampler = OutputHead(weight), Sampler(SamplingParams(temperature=0, seed=0), VOCAB)
    weight.data[4321, 40] = 1000 * hidden[0, 40]
    second = OutputHead(weight)
    assert [sampler.step_from_hidden(hidden, each).item() for each in (second, first)] == [4321] * 2


@pytest.mark.parametrize("memory", ["NumPy's", "lent to NumPy", "shared"])
def test_memory_that_others_can_write_to_gets_no_table(screenings, memory):
    weight, hidden = normal(VOCAB, WIDTH), normal(1, WIDTH)
    array = weight.share_memory_().numpy() if memory == "shared" else weight.numpy()
    head = OutputHead(torch.from_numpy(array) if memory == "NumPy's" else weight)
    sampler = Sampler(SamplingParams(temperature=0, seed=0), VOCAB)
    assert sampler.step_from_hidden(hidden, head).item() != 4321
    array[4321, 40] = 1000 * hidden[0, 40]
    assert sampler.step_from_hidden(hidden, head).item() == 4321
    assert not any(each.bounded for each in screenings)


def test_reading_keeps_the_table_and_a_write_moves_no_memory():
    layer, hidden = torch.nn.Linear(WIDTH, VOCAB), normal(1, WIDTH)
    address, head = layer.weight.data_ptr(), OutputHead(layer.weight)
    table = head._table.current()
    layer(hidden), head.logits(hidden), Sampler(TOP_K, VOCAB).step_from_hidden(hidden, head)
    assert head._table.current() is table is not None
    layer.weight.data[0] = 0
    assert layer.weight.data_ptr() == address


def test_every_backend_takes_hidden_states(backend):
    head, hidden = OutputHead(backend.tensor(normal(70, 8))), backend.tensor(normal(2, 8))
    sampler, twin = (backend.sampler(TOP_K, 70, rows=2) for _ in range(2))
    out = backend.indices([0, 0])
    assert sampler.step_from_hidden(hidden, head, out=out) is out
    assert torch.equal(out, twin.step(head.logits(hidden)))


def test_a_compiled_function_can_call_it():
    head, hidden = OutputHead(normal(VOCAB, WIDTH)), normal(1, WIDTH)
    sampler, twin = Sampler(TOP_K, VOCAB), Sampler(TOP_K, VOCAB)
    step = torch.compile(lambda x: sampler.step_from_hidden(x * 2, head), backend="eager")
    assert all(torch.equal(step(hidden), twin.step(head.logits(hidden * 2))) for _ in range(3))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    head, hidden = OutputHead(normal(VOCAB, 4 * WIDTH)), normal(1, 4 * WIDTH)
    with on_threads(2):
        head.logits(hidden)
        child = multiprocessing.get_context("fork").Process(target=head.logits, args=(hidden,))
        child.daemon = True
        child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"head": torch.ones(9, 4)}, TypeError, "head must be an OutputHead, not Tensor"),
        ({"head": OutputHead(torch.ones(8, 4))}, ValueError, "8 tokens, but vocab_size is 9"),
        ({"hidden": [[1.0] * 4]}, TypeError, "hidden must be a torch tensor"),
        ({"hidden": torch.ones(1, 5)}, ValueError, "5 columns, but the head's width is 4"),
        ({"hidden": torch.ones(1, 1, 4)}, ValueError, "hidden must have 2 dimensions"),
        ({"hidden": torch.ones(2, 4)}, ValueError, "hidden must have 1 rows, not 2"),
        ({"hidden": torch.ones(1, 4, device="meta")}, ValueError, "hidden is on meta"),
        ({"bitmask": torch.ones(2, 1).int()}, ValueError, "bitmask must have 1 rows"),
        ({"slots": torch.tensor([1])}, ValueError, "slots"),
        ({"out": torch.ones(1)}, TypeError, "out must be torch.int64"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, error, message):
    sampler = Sampler(TOP_K, 9)
    before, good = (
        sampler.state_dict(),
        {"hidden": torch.ones(1, 4), "head": OutputHead(normal(9, 4))},
    )
    with pytest.raises(error, match=message):
        sampler.step_from_hidden(**good | arguments)
    assert sampler.state_dict() == before
