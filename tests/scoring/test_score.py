import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from atom_fast import AtomTokenizer, score

ATOMS = AtomTokenizer(max_span_bytes=4)
TEXTS = ["The night ferry left at 23:40, carrying one piano.", "Été 钢琴 🎹", "x"]
TABLE = torch.randn(266, 266, generator=torch.Generator().manual_seed(0))


def summing(ids):
    """Causal, and changed by every id of its context."""
    return TABLE[ids].cumsum(1)


@pytest.fixture(scope="module")
def gpt2():
    name = "distilbert/distilgpt2"
    return transformers.AutoModelForCausalLM.from_pretrained(
        name
    ), transformers.AutoTokenizer.from_pretrained(name)


def test_it_agrees_with_transformers_loss(gpt2):
    model, tokenizer = gpt2
    nats = tokens = 0
    for text in TEXTS:
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
        tokens += ids.shape[1] - 1
        nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    result = score(model, tokenizer, TEXTS)
    assert result.nats == pytest.approx(nats, rel=1e-5)
    assert (result.tokens, result.chars, result.bytes) == (tokens, 59, 68)
    assert result.nats_per_char == result.nats / 59
    assert result.bits_per_byte == pytest.approx(result.nats / math.log(2) / 68)


def test_dropout_is_off_and_comes_back(gpt2):
    model, tokenizer = gpt2
    expected = score(model, tokenizer, TEXTS[0])
    model.train().lm_head.eval()
    try:
        assert score(model, tokenizer, TEXTS[0]) == expected
        assert (model.training, model.lm_head.training) == (True, False)
    finally:
        model.eval()


def test_the_name_of_a_special_token_is_text(gpt2):
    assert score(*gpt2, "<|endoftext|>").tokens == 7


@given(
    texts=st.lists(st.text("ab é.\n", max_size=20), max_size=4).filter(any),
    window=st.integers(1, 12),
    overlap=st.integers(0, 11),
    batch_size=st.sampled_from([None, 1, 3]),
)
def test_each_token_is_scored_once_with_its_windows_context(texts, window, overlap, batch_size):
    overlap %= window
    nats = tokens = 0
    for text in texts:
        ids, first = ATOMS.encode(text)[:-1], 0
        for position in range(1, len(ids)):
            if position - first > window:
                first += window - overlap
            logits = summing(torch.tensor([ids[first:position]]))[0, -1]
            nats -= logits.double().log_softmax(0)[ids[position]].item()
            tokens += 1
    result = score(
        summing, ATOMS, iter(texts), window=window, overlap=overlap, batch_size=batch_size
    )
    assert result.tokens == tokens
    assert result.nats == pytest.approx(nats, rel=1e-5, abs=1e-4)


def test_markers_count_and_eos_does_not():
    result = score(lambda ids: (torch.zeros(*ids.shape, 266), None), AtomTokenizer(), "é\nb")
    assert (result.tokens, result.chars, result.bytes) == (6, 3, 4)
    assert result.nats == pytest.approx(6 * math.log(266))


def test_windows_go_in_batches(capsys):
    shapes = []

    def model(ids):
        shapes.append(tuple(ids.shape))
        return summing(ids)

    score(model, AtomTokenizer(), ["a", "abc", "ab"], batch_size=2, progress=True)
    assert shapes == [(2, 4), (1, 2)]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"texts": []}, ValueError, "no text"),
        ({"texts": ["", ""]}, ValueError, "no text"),
        ({"texts": ["a", b"b"]}, TypeError, r"texts\[1\] must be a str"),
        ({"texts": "a\ud800"}, ValueError, "lone surrogate"),
        ({"window": 4, "overlap": 4}, ValueError, "overlap"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must be"),
        ({"model": "gpt2"}, TypeError, "callable"),
        ({"model": lambda ids: summing(ids)[:, -1]}, ValueError, "rows, length, vocabulary"),
        ({"model": lambda ids: summing(ids)[..., :256]}, ValueError, "264"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        score(**{"model": summing, "tokenizer": ATOMS, "texts": "ab", **arguments})


def test_a_window_past_the_context(gpt2):
    with pytest.raises(ValueError, match=r"window.*1,?024"):
        score(*gpt2, "a", window=1025)


@given(
    text=st.text("ab .", min_size=1, max_size=30),
    window=st.integers(2, 9),
    overlap=st.integers(0, 7),
)
def test_each_window_can_start_with_a_bos(text, window, overlap):
    overlap %= window - 1
    ids, context, nats = ATOMS.encode(text)[:-1], [ATOMS.bos_id], 0
    for token in ids[1:]:
        if len(context) > window:
            context = [ATOMS.bos_id, *context[-overlap - 1 :]]
        nats -= summing(torch.tensor([context]))[0, -1].log_softmax(0)[token].item()
        context.append(token)
    found = score(summing, ATOMS, text, window=window, overlap=overlap, bos_each_window=True)
    assert found.nats == pytest.approx(nats, rel=1e-5)


def test_a_bos_in_each_window_needs_room():
    with pytest.raises(ValueError, match="overlap must be 0 to 2"):
        score(summing, ATOMS, "a", window=4, overlap=3, bos_each_window=True)


def test_a_tokenizer_that_refuses_to_split_special_tokens():
    class LikeMistralCommon:
        bos_token_id = eos_token_id = 257

        def encode(self, text, *, split_special_tokens=False, **_):
            if split_special_tokens:
                raise ValueError("it does not support `split_special_tokens`.")
            return ATOMS.encode(text, add_specials=False)

    assert score(summing, LikeMistralCommon(), TEXTS) == score(summing, ATOMS, TEXTS)
