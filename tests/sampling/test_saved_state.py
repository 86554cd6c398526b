import copy
import io
import json
import pickle

import pytest
import torch

from atom_fast import SamplingError, Status
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import INF, NAN, REFERENCE, decode, saved, scrambled

SIZE = 70
LOGITS = scrambled(2, SIZE) / 4
PARAMS = Params(
    logit_bias={3: -INF, 4: 0.1}, frequency_penalty=0.5, ban_window=2, bad_words=[[1, 2]], top_p=0.9
)


def under_way(backend, **options):
    """Two streams of a seed that only the sampler knows, one of them with a given history."""
    sampler = backend.sampler(PARAMS, SIZE, rows=2, **options)
    sampler.reset(1, history=[5, 6])
    sampler.accept([7, 1])
    return sampler


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.fixture(autouse=True)
def _seeded_torch():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@pytest.mark.parametrize("carry", [through_torch, through_json])
def test_a_state_resumes_on_another_backend_and_back(backend, carry):
    original, resumed = under_way(REFERENCE), backend.sampler(Params(temperature=0), SIZE, rows=2)
    resumed.load_state_dict(carry(original.state_dict()))
    assert decode(resumed, backend.tensor(LOGITS), 2) == decode(original, LOGITS, 2)
    returned = REFERENCE.sampler(Params(), SIZE, rows=2)
    returned.load_state_dict(carry(resumed.state_dict()))
    assert returned.state_dict() == original.state_dict()
    assert saved(returned, "step") == [3, 3]


@pytest.mark.parametrize(
    "clone",
    [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_copies_are_independent_and_keep_their_options(backend, clone):
    original = under_way(backend, strict=False, fill_token=9, max_history=3)
    twin = clone(original)
    tokens = original.step(backend.tensor(LOGITS)).tolist()
    assert saved(twin, "step") == [1, 1]
    assert twin.step(backend.tensor(LOGITS)).tolist() == [tokens[0], 9]
    assert twin.status.tolist() == [0, Status.HISTORY_FULL]


def test_a_state_is_a_snapshot(backend):
    sampler = under_way(backend)
    state = sampler.state_dict()
    sampler.accept([8, 8])
    assert [row["history"] for row in state["rows"]] == [[7], [5, 6, 1]]
    sampler.load_state_dict(state)
    state["rows"][0]["history"].append(1)
    assert saved(sampler, "history") == [[7], [5, 6, 1]]


def test_a_loaded_row_keeps_its_stream_through_reset(backend):
    resumed = backend.sampler([PARAMS, PARAMS], SIZE)
    resumed.load_state_dict(under_way(backend).state_dict())
    resumed.reset(1)
    assert saved(resumed, "stream") == [0, 1]


def test_an_unchecked_failure_is_saved(backend):
    sampler, resumed = under_way(backend, strict=False), under_way(backend)
    sampler.step(backend.tensor([[NAN] * SIZE]), slots=backend.indices([1]))
    resumed.load_state_dict(sampler.state_dict())
    with pytest.raises(SamplingError, match="row 1: NaN"):
        resumed.check()
    resumed.load_state_dict(sampler.state_dict())
    with pytest.raises(SamplingError, match="row 1: NaN"):
        resumed.step(backend.tensor([[0] * SIZE]), slots=backend.indices([0]))


def test_a_bad_state_is_named_and_changes_nothing(backend):
    sampler = under_way(backend, max_history=9)
    before = sampler.state_dict()
    first, last = under_way(backend).state_dict()["rows"]

    def with_row(**changes):
        return {**before, "rows": [first, {**last, **changes}]}

    bad = [
        ("state", None),
        ("version", {}),
        ("version", {**before, "version": "sampler-v99"}),
        ("vocab_size", {**before, "vocab_size": SIZE + 1}),
        ("rows", {**before, "rows": [first]}),
        ("rows", {**before, "rows": [first, None]}),
        ("seed", {**before, "rows": [first, {"params": {}}]}),
        ("seed", with_row(seed=-1)),
        ("stream", with_row(stream=2**32)),
        ("step", with_row(step=4)),
        ("status", with_row(status=99)),
        ("history", with_row(history=[SIZE])),
        ("max_history", with_row(history=[0] * 10)),
        ("params", with_row(params=None)),
        ("top_p", with_row(params={"top_p": 2})),
        ("typical_p", with_row(params={"typical_p": 0.5})),
        ("logit_bias", with_row(params={"logit_bias": [[SIZE, 1]]})),
    ]
    for name, state in bad:
        with pytest.raises((ValueError, TypeError), match=name):
            sampler.load_state_dict(state)
        assert sampler.state_dict() == before
