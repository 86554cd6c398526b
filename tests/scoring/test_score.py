import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, processors

from atom_fast import AtomTokenizer, score
from tests.grammar.tokenizing import T5, load, new_llama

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
    options = {"window": window, "overlap": overlap, "batch_size": batch_size}
    result = score(summing, ATOMS, iter(texts), bos_each_window=False, **options)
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
def test_each_window_starts_with_a_bos(text, window, overlap):
    overlap %= window - 1
    ids, context, nats = ATOMS.encode(text)[:-1], [ATOMS.bos_id], 0
    for token in ids[1:]:
        if len(context) > window:
            context = [ATOMS.bos_id, *context[-overlap - 1 :]]
        nats -= summing(torch.tensor([context]))[0, -1].log_softmax(0)[token].item()
        context.append(token)
    found = score(summing, ATOMS, text, window=window, overlap=overlap)
    assert found.nats == pytest.approx(nats, rel=1e-5)


def test_a_bos_in_each_window_needs_room():
    with pytest.raises(ValueError, match="overlap must be 0 to 2"):
        score(summing, ATOMS, "a", window=4, overlap=3)


def test_a_tokenizer_that_refuses_to_split_special_tokens():
    class LikeMistralCommon:
        bos_token_id = eos_token_id = 257

        def encode(self, text, *, split_special_tokens=False, **_):
            if split_special_tokens:
                raise ValueError("it does not support `split_special_tokens`.")
            return ATOMS.encode(text, add_specials=False)

        def decode(self, ids, **_):
            return ATOMS.decode(ids)

    assert score(summing, LikeMistralCommon(), TEXTS) == score(summing, ATOMS, TEXTS)


def uniform(size, seen=None):
    def model(ids):
        if seen is not None:
            seen.extend(ids.tolist())
        return torch.zeros(*ids.shape, size)

    return model


@pytest.mark.parametrize("each", [None, True, False])
@pytest.mark.parametrize("added", [[], ["<s>"], ["</s>"], ["</s>", "<s>"]], ids=str)
def test_windows_start_as_the_tokenizer_starts_a_text(added, each):
    tokenizer, text, seen = new_llama(), "zqzqzqzqzqzqzqzqz", []
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        [*added, "$A"], special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    bos = tokenizer.convert_tokens_to_ids(added or ["<s>"])
    options = {"window": 5, "batch_size": 1, "bos_each_window": each}
    result = score(uniform(400, seen), tokenizer, text, **options)
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert result.nats == pytest.approx(len(ids) * math.log(400))
    assert seen[0] == [*bos, *ids][:5]
    has_bos = bool(added) if each is None else each
    assert {window[: len(bos)] == bos for window in seen[1:]} == {has_bos}
    assert [token for window in seen for token in window if token not in bos] == ids[:-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("We sail to 東京 today", "'We sail to 東京 today' comes back as 'We sail to <unk> today'"),
        ("one\ntwo", r"'one\\ntwo' comes back as 'one two'"),
        ("one  two", "'one  two' comes back as 'one two'"),
    ],
)
def test_text_that_t5_loses_is_shown(text, message):
    with pytest.raises(ValueError, match=rf"texts\[2\], line 1: .* loses text.*{message}"):
        score(uniform(32128), load(T5), ["Whole.", "", text])


def test_lower_casing_is_a_loss_and_unicode_normalisation_is_none():
    tokenizer = new_llama()
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Lowercase()]
    )
    whole = ["cafe\u0301 \ufb01n", " the cat", "  the\n\tcat \n", "<s> \ufffd 東京"]
    assert score(uniform(400), tokenizer, whole).chars == sum(map(len, whole))
    with pytest.raises(
        ValueError, match=r"line 2: .*'sat\\nthe Cat' comes back as 'sat\\nthe cat'"
    ):
        score(uniform(400), tokenizer, "sat\nthe Cat")


def tiny(kind, **fields):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 266}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=16, **sizes, **fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_robertas_spare_positions_are_no_part_of_a_window():
    model = tiny("roberta", is_decoder=True)
    assert score(model, ATOMS, TEXTS) == score(model, ATOMS, TEXTS, window=14)


def test_a_model_that_sees_its_targets_is_refused():
    with pytest.raises(TypeError, match="not causal"):
        score(tiny("roberta"), ATOMS, TEXTS)


def test_a_tuned_prompt_takes_positions_and_is_not_scored():
    model, prompt = tiny("gpt2", bos_token_id=257, eos_token_id=258), torch.tensor([[5, 6, 7]])

    def tuned(ids):
        return model(torch.cat([prompt.expand(len(ids), -1), ids], 1)).logits

    tuned.config = model.config
    tuned.active_peft_config = SimpleNamespace(is_prompt_learning=True, num_virtual_tokens=3)
    expected = score(lambda ids: tuned(ids)[:, 3:], ATOMS, TEXTS, window=13)
    assert score(tuned, ATOMS, TEXTS) == expected
