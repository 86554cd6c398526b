import math

import numpy as np
import pytest
import torch
import transformers

from atom_fast import AtomTokenizer, SamplingParams, generate, new_tokens, score, sign_code
from tests.grammar.tokenizing import new_llama

SIZE = 50_304  # Wider than the tokenizer, as padded tables are.
WORDS = ["harbourmaster", "ferryboat"]
TEXT = "The harbourmaster saw a ferryboat, and the harbourmaster waved."


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")


def tiny(kind="gpt2"):
    """GPT-2's head is tied and has no bias. GPT-J's is its own, and has one."""
    torch.manual_seed(0)
    shape = {"vocab_size": SIZE, "n_embd": 8, "n_layer": 1, "n_head": 1, "rotary_dim": 4}
    config = transformers.AutoConfig.for_model(kind, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model


@torch.no_grad()
def last_logits(model):
    return model(torch.tensor([[1, 2, 3]])).logits[0, -1]


@pytest.mark.parametrize("kind", ["gpt2", "gptj"])
@pytest.mark.parametrize("init", ["first", "sum", "mean"])
def test_new_rows(tokenizer, kind, init):
    model = tiny(kind)
    before = last_logits(model)
    with new_tokens(model, tokenizer, WORDS, init) as (extended, merging):
        assert merging.new_ids == {"harbourmaster": SIZE, "ferryboat": SIZE + 1}
        torch.testing.assert_close(last_logits(extended)[:SIZE], before)
        for table in (extended.get_input_embeddings().weight, extended.lm_head.weight):
            for word, token in merging.new_ids.items():
                rows = table[tokenizer.encode(f" {word}")]
                expected = {"first": rows[0], "sum": sum(rows), "mean": sum(rows) / len(rows)}
                torch.testing.assert_close(table[token], expected[init])


@pytest.mark.parametrize("kind", ["gpt2", "gptj"])
def test_everything_is_put_back_after_an_error(tokenizer, kind):
    model = tiny(kind)
    parameters, description, logits = list(model.parameters()), repr(model), last_logits(model)
    with pytest.raises(KeyError), new_tokens(model, tokenizer, WORDS, prior="count", sample=TEXT):
        raise KeyError
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (repr(model), model.config.vocab_size, len(tokenizer)) == (description, SIZE, 50_257)
    assert last_logits(model).equal(logits)


@pytest.mark.parametrize("kind", ["gpt2", "gptj"])
def test_a_cast_inside_the_block_holds_and_a_save_is_refused(tokenizer, kind, tmp_path):
    model = tiny(kind)
    with new_tokens(model, tokenizer, WORDS):
        model.double()
        with pytest.raises(RuntimeError, match="save it after the block"):
            model.save_pretrained(tmp_path)
    assert {each.dtype for each in model.parameters()} == {torch.float64}
    assert "save_pretrained" not in vars(model)


def test_words_are_merged_wherever_they_occur_and_scored(tokenizer):
    model = tiny()
    with new_tokens(model, tokenizer, [*WORDS, "\ufeff ferryboat\r"]) as (model, merging):
        ids = merging.encode(TEXT)
        assert [token - SIZE for token in ids if token >= SIZE] == [0, 1, 0]
        assert (merging.decode(torch.tensor(ids)), len(merging)) == (TEXT, SIZE + 2)
        row = torch.tensor([[tokenizer.bos_token_id, *ids]])
        result = score(model, merging, TEXT)
        assert result.nats == pytest.approx(model(row, labels=row).loss.item() * len(ids), rel=1e-5)
        assert (result.tokens, result.chars) == (len(ids), len(TEXT))
        forced = SamplingParams(forced={0: SIZE + 1})
        assert generate(model, merging, "A", forced, max_new_tokens=1)[0].text == " ferryboat"


def test_sentencepiece_words_match_running_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    with new_tokens(tiny(), tokenizer, WORDS) as (_, merging):
        assert sum(token >= SIZE for token in merging.encode(TEXT)) == 3
    with pytest.raises(ValueError, match="cannot spell"), new_tokens(tiny(), tokenizer, ["钢琴"]):
        pass


def added_by(kind, tokenizer, init, prior, **options):
    model = tiny(kind)
    with new_tokens(model, tokenizer, WORDS, init):
        plain = last_logits(model)
    with new_tokens(model, tokenizer, WORDS, init, prior, **options):
        change = last_logits(model) - plain
    assert change[:SIZE].abs().max() < 1e-6
    return change[SIZE:].tolist()


def log_frequency(count, seen, total):
    return math.log((count * total / seen + 1) / (total + SIZE + 2))


def test_priors_on_a_head_with_a_bias(tokenizer):
    quartile = np.quantile(tiny("gptj").lm_head.bias.detach().numpy(), 0.25)
    assert added_by("gptj", tokenizer, "mean", 0.25) == pytest.approx([quartile] * 2, abs=1e-5)
    sample = [TEXT, "A ferry", "boat"]  # No word is counted across two texts.
    seen = sum(len(tokenizer.encode(text)) for text in sample)
    added = added_by("gptj", tokenizer, "mean", "count", sample=sample, corpus_tokens=10**6)
    assert added == pytest.approx([log_frequency(count, seen, 10**6) for count in (2, 1)], abs=1e-5)


@pytest.mark.parametrize("init", ["first", "mean"])
def test_priors_on_a_head_with_none(tokenizer, init):
    sample = TEXT + " ferry ferry"
    ids, pieces = tokenizer.encode(sample), tokenizer.encode(" ferryboat")
    of_pieces = [log_frequency(ids.count(piece), len(ids), len(ids)) for piece in pieces]
    inherited = of_pieces[0] if init == "first" else np.mean(of_pieces)
    for prior, count in (("count", 1), (0.5, 0), (1, 3)):
        expected = log_frequency(count, len(ids), len(ids)) - inherited
        assert added_by("gpt2", tokenizer, init, prior, sample=sample)[1] == pytest.approx(
            expected, abs=1e-5
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("granite", {"logits_scaling": 8}),
        ("cohere", {}),
        ("mixtral", {"num_local_experts": 2}),
        ("llama", {"logit_scale": 4}),
    ],
)
def test_a_prior_moves_the_logit_alike_on_any_head(tokenizer, kind, options):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": SIZE}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **shape, **heads, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    counts = {"sample": TEXT, "corpus_tokens": 10**6}
    with new_tokens(model, tokenizer, WORDS):
        plain, ids = last_logits(model), torch.tensor([[1, SIZE]])
        assert model(ids, labels=ids).loss.isfinite()
    with new_tokens(model, tokenizer, WORDS, prior=0.5, **counts):
        added = (last_logits(model) - plain)[SIZE:].tolist()
    assert added == pytest.approx(added_by("gpt2", tokenizer, "mean", 0.5, **counts), abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gptj"])
def test_a_scale_that_no_configuration_names_is_measured(tokenizer, kind):
    model, counts = tiny(kind), {"sample": TEXT, "corpus_tokens": 10**6}
    forward = model.forward

    def rescaled(*args, **options):
        output = forward(*args, **options)
        output.logits = output.logits * 0.3 + 2
        return output

    model.forward = rescaled
    with new_tokens(model, tokenizer, WORDS):
        plain = last_logits(model)
    with new_tokens(model, tokenizer, WORDS, prior="count", **counts):
        added = (last_logits(model) - plain)[SIZE:].tolist()
    assert added == pytest.approx(added_by(kind, tokenizer, "mean", "count", **counts), abs=1e-3)


def gemma4(per_layer_rows):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": SIZE}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    second = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": per_layer_rows}
    config = transformers.AutoConfig.for_model("gemma4_text", **shape, **heads, **second)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_a_second_table_of_tokens_gets_new_rows_too(tokenizer):
    model, first = gemma4(SIZE), tokenizer.encode(" ferryboat")[0]
    before = model(torch.tensor([[5, first]])).logits
    with new_tokens(model, tokenizer, WORDS, "first"):
        torch.testing.assert_close(model(torch.tensor([[5, SIZE + 1]])).logits[..., :SIZE], before)
    assert len(model.model.embed_tokens_per_layer.weight) == SIZE
    refusal = pytest.raises(TypeError, match=r"cannot extend model\.embed_tokens_per_layer")
    with refusal, new_tokens(gemma4(SIZE - 4), tokenizer, WORDS):
        pass


def test_a_table_of_positions_that_is_handed_the_ids_is_left_alone(tokenizer):
    shape = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=SIZE, **shape))
    with new_tokens(model, tokenizer, WORDS) as extended:
        assert score(*extended, TEXT).tokens == len(tokenizer.encode(TEXT)) - 3


def test_a_model_that_would_crash_or_ignore_the_prior_is_refused_on_entry(tokenizer):
    model = tiny()
    head = model.lm_head
    head.forward = lambda hidden: hidden @ head.weight.T
    refusal = pytest.raises(TypeError, match=r"a prior needs .* bias of its head")
    with refusal, new_tokens(model, tokenizer, WORDS, prior="count", sample=TEXT):
        pass
    head.forward = lambda hidden: hidden @ head.weight.T * torch.ones(SIZE)
    refusal = pytest.raises(TypeError, match="cannot extend a GPT2LMHeadModel")
    with refusal, new_tokens(model, tokenizer, WORDS):
        pass
    assert (len(head.weight), head.bias) == (SIZE, None)


def test_a_character_in_bytes_streams_beside_new_words():
    with new_tokens(tiny(), new_llama(), ["catmat"]) as (model, merging):
        forced = dict(enumerate([SIZE, *(byte + 3 for byte in "日本".encode()[:5])]))
        (made,) = generate(model, merging, "a", SamplingParams(forced=forced), max_new_tokens=6)
    assert made.text == " catmat日\ufffd"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"words": ["ferryboat", "the"]}, ValueError, "'the' is already one token"),
        ({"words": ["ferryboat", " "]}, ValueError, r"words\[1\] is empty"),
        ({"words": []}, ValueError, "words"),
        ({"words": "ferryboat"}, TypeError, "not one str"),
        ({"words": [3]}, TypeError, r"words\[0\] must be a str"),
        ({"init": "last"}, ValueError, "init"),
        ({"prior": -9.0}, ValueError, "quantile from 0 to 1"),
        ({"prior": "count"}, ValueError, "give sample"),
        ({"prior": 0.5, "sample": ""}, ValueError, "no text in sample"),
        ({"prior": "count", "sample": TEXT, "corpus_tokens": 2}, ValueError, "corpus_tokens"),
        ({"tokenizer": AtomTokenizer()}, TypeError, "Hugging Face"),
    ],
)
def test_bad_arguments(tokenizer, arguments, error, message):
    given = {"model": tiny(), "tokenizer": tokenizer, "words": WORDS, **arguments}
    with pytest.raises(error, match=message), new_tokens(**given):
        pass


def test_sign_codes():
    projection = torch.tensor([[1.0, -1.0, 2.0], [1.0, 0.0, 1.0]])
    rows = torch.tensor([[2.0, 0.0], [1.0, 1.0]], dtype=torch.bfloat16)
    codes = sign_code(rows, torch.ones(2), projection)
    assert (codes.tolist(), codes.dtype) == ([[1, -1, 1], [1, 1, 1]], torch.bfloat16)
    with pytest.raises(ValueError, match=r"not \[2, 2\], \[3\], \[2, 3\]"):
        sign_code(rows, torch.ones(3), projection)
