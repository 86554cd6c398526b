"""Each dialect beside its engine. The default's check is in test_against_transformers.py.

llama.cpp is the real library. vLLM is not installed: its rules are restated here in plain torch.
"""

import dataclasses

import pytest
import torch

from atom_fast import SamplingParams as Params
from atom_fast._adapters import hub, stage_texts
from tests.sampling.helpers import INF, REFERENCE, Backend, assert_distribution, scrambled

SIZE = 300
LOGITS = scrambled(1, SIZE)[0]
BEST = LOGITS.topk(8).indices.tolist()
PROMPT = [BEST[0], BEST[1], BEST[1], int(LOGITS.argmin())]
OUTPUT = [BEST[1], BEST[2], BEST[2], BEST[3]]
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.4}


def ours(backend, params):
    sampler = backend.sampler(params, SIZE)
    sampler.reset(0, history=PROMPT)
    for token in OUTPUT:
        sampler.accept([token])
    return sampler.probabilities(backend.tensor(LOGITS[None]))[0].cpu().numpy()


def is_like_the_default(params):
    default = dataclasses.replace(params, dialect="transformers")
    return abs(ours(REFERENCE, params) - ours(REFERENCE, default)).max() < 1e-4


def vllm_restated(params):
    scores = LOGITS.double()
    for token, bias in params.logit_bias:
        scores[token] += bias
    seen = torch.bincount(torch.tensor(PROMPT + OUTPUT), minlength=SIZE) > 0
    counts = torch.bincount(torch.tensor(OUTPUT), minlength=SIZE)
    penalty = params.repetition_penalty
    scores = torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    scores /= params.temperature

    shares = scores.softmax(0)
    scores[shares < params.min_p * shares.max()] = -INF
    if params.top_k:
        scores[scores < scores.topk(params.top_k).values[-1]] = -INF
    ascending, order = scores.sort()
    scores[order[ascending.softmax(0).cumsum(0) <= 1 - params.top_p]] = -INF
    return scores.softmax(0).numpy()


@pytest.mark.parametrize(
    "fields",
    [
        PENALTIES,
        {"top_p": 0.8, "min_p": 0.3},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.4, "temperature": 0.7},
        {**PENALTIES, "logit_bias": {BEST[1]: 2}, "top_p": 0.7, "min_p": 0.2, "temperature": 1.6},
    ],
    ids=str,
)
def test_vllm_against_a_restatement_of_its_rules(backend, fields):
    params = Params(**fields, dialect="vllm")
    assert not is_like_the_default(params)
    assert_distribution(ours(backend, params), vllm_restated(params))


@pytest.mark.parametrize(
    ("fields", "differs"),
    [
        ({"top_p": 0.8, "temperature": 2}, True),
        ({"min_p": 0.1, "temperature": 0.5}, True),
        ({"top_k": 150, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8}, True),
        ({**PENALTIES, "logit_bias": {BEST[1]: 2}, "top_p": 0.7, "temperature": 1.6}, True),
        ({**PENALTIES, "penalty_window": 3, "top_p": 0.9, "min_p": 0.3, "temperature": 3}, True),
        ({"top_p": 0.8, "min_p": 0.3}, False),
        ({**PENALTIES, "top_p": 0.5, "temperature": 0}, False),
    ],
    ids=str,
)
def test_llama_cpp_against_the_library(backend, fields, differs):
    peers = pytest.importorskip("benchmarks.peers")
    params = Params(**fields, dialect="llama.cpp")
    try:
        chain = peers.LlamaChain(params, SIZE, PROMPT + OUTPUT)
    except peers.PeerUnavailable as error:
        pytest.skip(str(error))
    assert is_like_the_default(params) != differs
    assert_distribution(ours(backend, params), chain.probabilities(chain.candidates(LOGITS)))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """The tokenizer, and llama.cpp's copy of it."""
    peers = pytest.importorskip("benchmarks.peers")
    try:
        peers.LlamaChain(Params(), 1, [])
    except peers.PeerUnavailable as error:
        pytest.skip(str(error))
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(hub.MODEL)
    return tokenizer, peers.llama_vocabulary(tokenizer, tmp_path_factory.mktemp("llama") / "gguf")


LOOP = 'He said: "the night ferry is late, so late."\n*The* night ferry is here. ' * 2 + "He said:"


@pytest.mark.parametrize("breakers", [stage_texts.USUAL_BREAKERS, ("e", " "), ()], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {
            "dry_allowed_length": 1,
            "dry_penalty_last_n": 30,
            "repeat_penalty": 1.1,
            "repeat_last_n": 9,
        },
        {"dry_allowed_length": 0, "dry_base": 1.1, "top_n_sigma": 1.5},
        {"top_n_sigma": 2.5, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "temperature": 1.5}
        | {"xtc_probability": 1, "xtc_threshold": 0.04},
    ],
    ids=str,
)
def test_llama_cpp_further_stages(gpt2, breakers, fields):
    """After each token of a text that loops, with a third of the vocabulary masked."""
    from benchmarks.peers import LlamaChain

    tokenizer, vocabulary = gpt2
    request = {"dry_multiplier": 0.8, "dry_sequence_breakers": breakers, **fields}
    params = Params.from_openai(request, tokenizer, dialect="llama.cpp")
    ids, size, backend = tokenizer.encode(LOOP), len(tokenizer), Backend("cpu", "cpu")
    logits = scrambled(1, size)[0] / 2
    logits[-size // 3 :] = -INF
    logits[ids] += 8
    for end in range(3, len(ids) + 1):
        chain = LlamaChain(params, size, ids[:end], vocabulary, breakers)
        found = backend.probabilities(logits, params, history=ids[:end])
        expected = chain.probabilities(chain.candidates(logits))
        # llama.cpp sums in float32, which may move the floor of top-n-sigma past a light token.
        assert abs(found - expected.numpy()).sum() < 1e-4


def test_llama_cpps_coin_gives_our_mixture(gpt2):
    from benchmarks.peers import LlamaChain

    params = Params(top_k=5, xtc_probability=0.3, temperature=0.7, dialect="llama.cpp")
    chain = LlamaChain(params, SIZE, [])
    mean = sum(chain.probabilities(chain.candidates(LOGITS)) for _ in range(4000)) / 4000
    assert ours(REFERENCE, params) == pytest.approx(mean.numpy(), abs=0.02)


def test_sample_needs_step_to_tell_vllms_prompt_from_its_output(backend):
    params = Params(presence_penalty=9, temperature=0, dialect="vllm")
    with pytest.raises(ValueError, match="need step"):
        backend.sample([[3, 2, 1]], params, history=[[0, 1]])
    assert backend.sample([[3, 2, 1]] * 2, params, history=[[0, 1]] * 2, step=[1, 2]) == [0, 2]


@pytest.mark.parametrize(
    ("dialect", "step", "token"), [("vllm", 1, 4), ("vllm", 2, 0), ("transformers", 0, 0)]
)
def test_vllms_bad_words_see_only_the_output(backend, dialect, step, token):
    params = Params(bad_words=[[2, 3, 4], [1]], temperature=0, dialect=dialect)
    assert backend.sample([[1, 3, 0, 0, 2]], params, history=[[2, 3]], step=step) == [token]


def test_vllms_bad_words_need_step_too():
    params = Params(bad_words=[[3, 4]], temperature=0, dialect="vllm")
    assert REFERENCE.sample([[0, 0, 0, 0, 1]], params, history=[[3]], step=0) == [4]
    with pytest.raises(ValueError, match="need step"):
        REFERENCE.sample([[0, 0, 0, 0, 1]], params, history=[[3]])
