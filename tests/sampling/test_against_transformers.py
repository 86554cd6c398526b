"""An outside check: transformers' own processors and warpers, on a real model's logits."""

import pytest
import torch

from atom_fast import SamplingParams as Params
from tests.sampling.helpers import assert_distribution

TEXT = "The cat sat on the mat. The dog sat on the rug. The bird sat on the"


@pytest.fixture(scope="module")
def real():
    """transformers, the ids of TEXT, and the logits that follow them."""
    transformers = pytest.importorskip("transformers")
    from atom_fast._adapters.hub import HubUnreachable, load_model

    try:
        model, tokenizer = load_model()
    except HubUnreachable as error:
        pytest.skip(f"the model is not cached, and the hub cannot be reached: {error}")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return transformers, ids, model(ids).logits[:, -1]


def top_k_then_top_p(hf, history, best):
    params = Params(repetition_penalty=1.3, temperature=1.15, top_k=150, top_p=0.9)
    return params, [
        hf.RepetitionPenaltyLogitsProcessor(1.3),
        hf.TemperatureLogitsWarper(1.15),
        hf.TopKLogitsWarper(150),
        hf.TopPLogitsWarper(0.9),
    ]


def wide_nucleus(hf, history, best):
    return Params(top_p=0.95), [hf.TopPLogitsWarper(0.95)]


def bias_and_masks(hf, history, best):
    words = [[best[0]], [history[-1], best[1]], [history[-2], best[2]]]
    params = Params(
        logit_bias={best[3]: 1.5, history[1]: 9.0},
        repetition_penalty=1.2,
        mask_ranges=[(1000, 1999)],
        no_repeat_ngram=3,
        bad_words=words,
        stop_tokens=[best[4]],
        min_tokens=1,
        temperature=0.8,
        min_p=0.002,
    )
    return params, [
        hf.SequenceBiasLogitsProcessor({(best[3],): 1.5, (history[1],): 9.0}),
        hf.RepetitionPenaltyLogitsProcessor(1.2),
        hf.NoRepeatNGramLogitsProcessor(3),
        hf.NoBadWordsLogitsProcessor(words),
        hf.MinNewTokensLengthLogitsProcessor(len(history), 1, best[4]),
        hf.SuppressTokensLogitsProcessor(list(range(1000, 2000))),
        hf.TemperatureLogitsWarper(0.8),
        hf.MinPLogitsWarper(0.002),
    ]


@pytest.mark.parametrize("recipe", [top_k_then_top_p, wide_nucleus, bias_and_masks])
def test_probabilities_match(backend, real, recipe):
    transformers, ids, logits = real
    history = ids[0].tolist()
    best = [token for token in logits[0].topk(20).indices.tolist() if token not in history]
    params, chain = recipe(transformers, history, best)
    # In float64, so that the chain's own running sum does not move the edge of the nucleus.
    scores = transformers.LogitsProcessorList(chain)(ids, logits.double())
    expected = scores.softmax(1)[0].numpy()
    assert (expected > 0).sum() > 20
    assert_distribution(backend.probabilities(logits[0], params, history=history), expected)
