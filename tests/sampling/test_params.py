import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import INF, NAN

REFUSED = {
    "forced": [{-1: 0}, {0: -1}, {0: 2**31}, {0.5: 1}, [(0, 1), (0, 2)], [1, 2], 3],
    "logit_bias": [
        {-1: 0},
        {2**31: 0},
        {0: NAN},
        {0: INF},
        {0: 1e39},
        {"0": 1},
        {0: "1"},
        [(1, 2, 3)],
        None,
    ],
    "repetition_penalty": [0, -1, 1e-50, NAN, INF, "2"],
    "frequency_penalty": [NAN, INF, -INF, 1e39, 10**400, None],
    "presence_penalty": [NAN, -INF, 1j],
    "penalty_window": [-1, 1.0, 2**63],
    "mask_ranges": [[(3, 2)], [(-1, 2)], [(0, 2**31)], (1, 2), [(1,)], [(0.0, 1.0)]],
    "allowed_tokens": [
        [],
        set(),
        iter(()),
        [-1],
        [2**20],
        [0, True],
        [1.0],
        ["1"],
        5,
        "ab",
        {1: 1},
    ],
    "ban_window": [-1, "1"],
    "no_repeat_ngram": [-1, 1025],
    "bad_words": [[[]], [[-1]], [1, 2], ["ab"], "ab", [[0] * 1025], [b"ab"]],
    "stop_tokens": [[-1], [2**31], 5, "ab", b"ab", [1.0]],
    "min_tokens": [-1, None],
    "temperature": [-0.1, -1e-50, NAN, INF, None, torch.ones(2)],
    "thinking_budget": [-1, 1.5, 2**31],
    "thinking_start": [[-1], "<think>", 5, {1, 2}],
    "thinking_end": [[0] * 1025, None],
    "dry_multiplier": [-1, NAN, INF],
    "dry_base": [0.9, NAN, INF],
    "dry_allowed_length": [-1, 1.5],
    "dry_window": [-1, None],
    "dry_breakers": [[-1], ["\n"], ":"],
    "top_n_sigma": [-1, NAN, INF],
    "xtc_probability": [-0.1, 1.5, NAN],
    "xtc_threshold": [0.009, 1.5],
    "top_k": [-2, 2.5, None],
    "top_p": [0, -0.5, 1.0001, NAN],
    "min_p": [-0.1, 1.1, NAN],
    "seed": [-1, 2**64, 1.5, "1"],
    "dialect": ["vLLM", "", None, 1, ["vllm"]],
}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Params)])
def test_a_bad_value_names_its_field(field):
    for value in REFUSED[field]:
        with pytest.raises((ValueError, TypeError), match=field):
            Params(**{field: value})


def test_keyword_only_and_immutable():
    with pytest.raises(TypeError):
        Params(1.0)
    with pytest.raises(AttributeError):
        Params().top_k = 3
    bias, words = {1: 2.0}, [[1, 2]]
    params = Params(logit_bias=bias, bad_words=words)
    bias[3] = 4
    words[0].append(3)
    assert (params.logit_bias, params.bad_words) == (((1, 2.0),), ((1, 2),))


def test_equal_however_they_were_spelled():
    plain = Params(logit_bias={1: 0.5, 2: -INF}, stop_tokens=[3], top_k=4, top_p=0.5)
    other = Params(
        logit_bias=iter([(np.int64(2), -1e300), [1, np.float32(0.5)]]),
        stop_tokens=torch.tensor([3]),
        top_k=torch.tensor(4),
        top_p=torch.tensor(0.5),
    )
    assert plain == other
    assert hash(plain) == hash(other)
    assert plain != dataclasses.replace(plain, top_k=5)


def test_copies_and_pickles():
    params = Params(forced={0: 1}, bad_words=[[1, 2]], mask_ranges=[(1, 2)], seed=2**64 - 1)
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    assert b"_params" not in pickle.dumps(params)


def test_repr_shows_what_was_set():
    assert repr(Params(top_k=5, seed=0)) == "SamplingParams(top_k=5, seed=0)"
