import dataclasses
import functools
import json

import pydantic
import pytest
import torch
import transformers

from atom_fast import (
    AtomTokenizer,
    Completion,
    Grammar,
    GrammarError,
    Intervention,
    Sampler,
    SamplingError,
    SamplingParams,
    Vocabulary,
    generate,
    generate_stream,
    score,
)
from atom_fast._adapters.models import context_length
from tests.grammar.tokenizing import new_llama

GREEDY = SamplingParams(temperature=0)
ATOMS = AtomTokenizer()
PROMPTS = ["The ferry", "On the last night of the year, the old piano in the harbour", "1, 2, 3,"]
TINY = {"vocab_size": 266, "bos_token_id": 257, "eos_token_id": 258, "initializer_range": 0.5}
LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SHAPES = {
    "gpt2": {"n_embd": 16, "n_head": 2, "n_positions": 24},
    "llama": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 4},
    "mamba": {"hidden_size": 16},
    "bloom": {"hidden_size": 16, "n_head": 2},
}


def tiny(kind="llama"):
    return _tiny(kind)


@functools.cache
def _tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, **TINY, **SHAPES[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def run(prompts, params=GREEDY, kind="llama", **options):
    return generate(tiny(kind), ATOMS, prompts, params, **{"max_new_tokens": 8, **options})


def forcing(text, **options):
    return SamplingParams(forced=dict(enumerate(text)), seed=0, **options)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_equals_transformers(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes."
    prompts = [*PROMPTS[:2], chat]
    for prompt, ours in zip(
        prompts, generate(model, tokenizer, prompts, GREEDY, max_new_tokens=8), strict=True
    ):
        inputs = tokenizer(prompt, return_tensors="pt")
        theirs = model.generate(**inputs, do_sample=False, max_new_tokens=8)
        theirs = theirs[0, inputs.input_ids.shape[1] :].tolist()
        assert ours.tokens == theirs
        assert ours.text == tokenizer.decode(theirs, skip_special_tokens=True)
        assert (ours.finish_reason == "stop") == (theirs[-1] == tokenizer.eos_token_id)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("count_prompt", [False, True])
def test_a_batch_equals_a_plain_loop_on_each_row(kind, count_prompt):
    prompts = [[257, 5], [257, 9, 9, 7, 1, 2, 3], [4]]
    params = [SamplingParams(seed=seed, frequency_penalty=3, temperature=0.7) for seed in range(3)]
    params[1] = dataclasses.replace(params[1], logit_bias={9: 20})
    ours = run(prompts, params, kind, count_prompt=count_prompt)
    for ids, each, completion in zip(prompts, params, ours, strict=True):
        sampler, tokens = Sampler(each, 266, backend="reference"), []
        sampler.reset(0, history=ids if count_prompt else ())
        while len(tokens) < 8 and 258 not in tokens:
            logits = tiny(kind)(torch.tensor([ids + tokens]), use_cache=False).logits[:, -1]
            tokens.append(sampler.step(logits.detach()).item())
        assert completion.tokens == tokens


def test_the_cache_is_used():
    widths = []
    embedding = tiny().get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1])):
        run([[1, 2, 3]], forcing(b"abcd"), max_new_tokens=4)
    assert widths == [3, 1, 1, 1]


def test_rows_stop_on_their_own():
    params = [forcing([97, 258]), forcing(b"ab\ncd", stop_tokens=[10]), forcing(b"abcd")]
    assert run(["x"] * 3, params, max_new_tokens=4) == [
        Completion("a", [97, 258], "stop"),
        Completion("ab", [97, 98, 10], "stop"),
        Completion("abcd", [97, 98, 99, 100], "length"),
    ]


def test_min_tokens_holds_back_the_models_eos():
    (completion,) = run("x", SamplingParams(logit_bias={258: 1000}, min_tokens=3, seed=0))
    assert (len(completion.tokens), completion.finish_reason) == (4, "stop")


def test_one_seed_gives_rows_that_differ_and_repeat():
    params = SamplingParams(seed=3, temperature=5)
    first, second = run(["x", "x"], params, count_prompt=True)
    assert first != second
    assert run(["x", "x"], params, count_prompt=True) == [first, second]


def test_a_row_ends_with_the_context_and_others_go_on():
    params = SamplingParams(temperature=0, mask_ranges=[(258, 258)])
    long, short = run([[1] * 22, [1]], params, "gpt2", max_new_tokens=100)
    assert (len(long.tokens), len(short.tokens), long.finish_reason) == (3, 24, "length")
    assert run([[1]], params, "gpt2", max_new_tokens=100) == [short]


def test_nothing_to_do():
    assert run([]) == []
    assert run("x", max_new_tokens=0) == [Completion("", [], "length")]
    assert run([[]]) == run([[257]])


def test_a_stream_gives_whole_characters():
    text = "é🎹 钢"
    params = [forcing([*text.encode(), 258]), forcing("é🎹".encode())]
    deltas = list(generate_stream(tiny(), ATOMS, ["x", "yy"], params, max_new_tokens=11))
    assert [delta.text for delta in deltas if delta.row == 0] == [
        "",
        "é",
        "",
        "",
        "",
        "🎹",
        " ",
        "",
        "",
        "钢",
        "",
    ]
    for row, whole in enumerate(run(["x", "yy"], params, max_new_tokens=11)):
        ours = [delta for delta in deltas if delta.row == row]
        assert [delta.token for delta in ours] == whole.tokens
        assert [delta.finish_reason for delta in ours] == [None] * 10 + [whole.finish_reason]


def test_a_character_that_is_cut_off_is_replaced():
    assert run("x", forcing("a🎹".encode()), max_new_tokens=3)[0].text == "a\ufffd"


def test_a_waiting_stream_leaves_gradients_and_the_model_alone():
    ids = torch.tensor([[1, 2]])
    before = tiny()(ids).logits
    edit = Intervention.from_json('{"skip_layers": [1]}')
    stream = generate_stream(tiny(), ATOMS, "x", GREEDY, max_new_tokens=4, intervention=edit)
    next(stream)
    during = tiny()(ids).logits
    assert during.requires_grad
    assert during.equal(before)


def test_a_grammar_for_each_row():
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    grammars = [
        'root ::= "é" [0-9]{2}',
        Grammar.from_json_schema(schema, Vocabulary.atom_stream()),
        None,
    ]
    params = SamplingParams(seed=0, mask_ranges=[(9, 32)])
    digits, array, free = run(["x"] * 3, params, grammar=grammars, max_new_tokens=40)
    assert (digits.text[0], len(digits.text), digits.text[1:].isdigit()) == ("é", 3, True)
    assert {type(item) for item in json.loads(array.text)} == {bool}
    assert (digits.finish_reason, array.finish_reason) == ("stop", "stop")
    assert free == run(["x"] * 3, params, max_new_tokens=40)[2]


@pytest.mark.parametrize("size", [100, 400])
def test_a_grammar_narrower_or_wider_than_the_logits(size):
    tokens = [bytes([token % 256]) for token in range(size)]
    grammar = Grammar('root ::= "ab"', Vocabulary(tokens, 3))
    assert run("x", grammar=grammar)[0].tokens == [97, 98, 3]


@pytest.mark.parametrize(
    "fields",
    [
        {"zero_heads": [[0, 1]], "steer": [{"layer": 0, "a": "yes", "b": "no", "strength": 2}]},
        {"patch": [{"layer": 0, "source": "other"}]},
        {"patch": [{"layer": 0, "head": 1, "source": "other text", "all_positions": True}]},
        {"mask_tokens": [[0, 99]], "logit_bias": [[120, 3], [120, 3]]},
    ],
    ids=["hooks", "patch", "patch_all", "logits"],
)
def test_an_intervention_equals_a_loop_with_no_cache(fields):
    edit, prompts = Intervention.from_json(json.dumps(fields)), [[257, 5], [257, 9, 9, 7, 1, 2, 3]]
    ours = run(prompts, intervention=edit)
    assert ours != run(prompts)
    with edit.apply(tiny(), ATOMS), torch.no_grad():
        assert run(prompts) == ours
        for ids, completion in zip(prompts, ours, strict=True):
            for step, token in enumerate(completion.tokens):
                context = torch.tensor([ids + completion.tokens[:step]])
                assert tiny()(context, use_cache=False).logits[0, -1].argmax() == token


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": [[1] * 25], "kind": "gpt2"}, ValueError, "too long: it has 25 tokens.*24"),
        ({"prompts": [[1], [266]]}, ValueError, "prompt 1 has the id 266"),
        ({"prompts": [b"x"]}, TypeError, "not bytes"),
        ({"count_prompt": "no"}, TypeError, "count_prompt"),
        (
            {"intervention": Intervention(mask_tokens=[[0, 999]]), "max_new_tokens": 0},
            ValueError,
            "999",
        ),
        ({"prompts": [1, 2]}, TypeError, "each prompt"),
        ({"prompts": "\udc80"}, ValueError, "not valid Unicode"),
        ({"params": [GREEDY] * 2}, ValueError, "params"),
        ({"params": {"top_k": 1}}, TypeError, "SamplingParams"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"grammar": 3}, TypeError, "grammar"),
        ({"intervention": "{}"}, TypeError, "Intervention"),
        ({"grammar": 'root ::= "a"', "params": forcing(b"b")}, GrammarError, "row 0: the forced"),
        ({"params": SamplingParams(mask_ranges=[(0, 265)])}, SamplingError, "row 0: no allowed"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        run(**{"prompts": "x", **arguments})


def test_a_stream_checks_its_arguments_at_once():
    with pytest.raises(TypeError, match="causal model"):
        generate_stream(torch.nn.Linear(1, 1), ATOMS, "x", GREEDY, max_new_tokens=1)


def like(kind, tokenizer=None, **changes):
    """A tiny model of its own, which a test may change."""
    torch.manual_seed(0)
    ids = (
        {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} if tokenizer else {}
    )
    shape = {"num_hidden_layers": 1, **TINY, **SHAPES.get(kind, LLAMA), **ids, **changes}
    config = transformers.AutoConfig.for_model(kind, **shape)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", [None, "pt", "np"])
def test_what_a_tokenizer_returns_gives_the_texts_own_tokens(side, tensors):
    tokenizer = new_llama()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    model, texts = like("llama", tokenizer), ["the cat", "yes or no, the cat sat on the mat"]
    params = SamplingParams(seed=1, frequency_penalty=1)

    def continued(prompts):
        return generate(model, tokenizer, prompts, params, max_new_tokens=4, count_prompt=True)

    padded = tokenizer(texts, padding=True, return_tensors=tensors, return_token_type_ids=True)
    assert continued(padded) == continued(texts)
    assert continued(tokenizer(texts[0], return_tensors=tensors)) == continued(texts[0])
    ids = padded.input_ids
    for bare in (ids, {"input_ids": ids}, {"input_ids": ids, "attention_mask": None}, ids[:1]):
        with pytest.raises(ValueError, match=r"look padded.*attention_mask"):
            continued(bare)
    all_read = {"input_ids": ids, "attention_mask": [[1] * len(ids[0])] * 2}
    assert continued(all_read)[1] == continued(texts)[1]
    assert len(continued([[tokenizer.pad_token_id, 5], [6]])) == 2


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"ids": [[1]]}, "must hold input_ids"),
        ({"input_ids": [[1.5]]}, "input_ids must be integers"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "shape of input_ids"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 2]]}, "only 0 and 1"),
        ({"input_ids": [[1]], "pixel_values": torch.zeros(1)}, "'pixel_values'"),
        ({"input_ids": [[1]], "token_type_ids": [[1]]}, "'token_type_ids'"),
    ],
)
def test_a_mapping_that_would_be_misread_is_refused(prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(prompts)


def test_the_text_continues_the_prompt_but_a_sentence_stands_alone():
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "b": 5, "▁a": 6, "▁b": 7}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")])
    model = like("llama", tokenizer, bos_token_id=1)

    def text(prompt, token, **options):
        arguments = (model, tokenizer, [prompt], forcing([token, 2]))
        (whole,) = generate(*arguments, max_new_tokens=2, **options)
        deltas = generate_stream(*arguments, max_new_tokens=2, **options)
        assert "".join(delta.text for delta in deltas) == whole.text
        return whole.text

    assert [text("a", 7), text("a", 5), text([1], 7)] == [" b", "b", "b"]
    assert text([6, *[1, 2] * 20], 7) == " b"
    assert text("a", 7, grammar='root ::= "b"') == "b"


@pytest.mark.parametrize(
    ("grammar", "min_tokens", "text", "tokens"),
    [
        (r'root ::= "a\nb"', 0, "a\nb", [97, 10, 98, 258]),
        (r'root ::= "a\nb"', 3, "a\nb", [97, 10, 98, 258]),
        (r'root ::= "a\n"', 0, "a\n", [97, 10, 258]),
        (r'root ::= "a" ("\n" | "b")*', 0, "a", [97, 10]),
        (r'root ::= "a" ("\n" | "b")*', 3, "abb", [97, 98, 98, 10]),
    ],
)
def test_under_a_grammar_a_stop_token_ends_only_a_sentence(grammar, min_tokens, text, tokens):
    rules = {"logit_bias": {10: 200, 98: 100}, "mask_ranges": [(259, 265)], "stop_tokens": [10]}
    params = SamplingParams(temperature=0, min_tokens=min_tokens, **rules)
    bound, free = run(["x", "x"], params, grammar=[grammar, None])
    assert bound == Completion(text, tokens, "stop")
    assert free == Completion("b" * min_tokens, [*[98] * min_tokens, 10], "stop")


def test_a_failed_row_names_its_conflict_and_the_others_finish():
    params = SamplingParams(temperature=0, min_tokens=4, mask_ranges=[(259, 265)])
    options = {"grammar": ['root ::= "y"', 'root ::= "abcde"', None], "max_new_tokens": 8}
    with pytest.raises(
        SamplingError, match=r"^row 0: .*grammar.*min_tokens=4 .* after 1$"
    ) as caught:
        run(["x"] * 3, params, **options)
    assert list(caught.value.causes) == [0]
    assert caught.value.completions == [
        Completion("y", [121], "error", error=caught.value.causes[0]),
        Completion("abcde", [*b"abcde", 258], "stop"),
        *run("x", params),
    ]
    stream, texts = generate_stream(tiny(), ATOMS, ["x"] * 3, params, **options), []
    with pytest.raises(SamplingError) as streamed:
        texts.extend(delta.text for delta in stream if delta.row == 1)
    assert ("".join(texts), streamed.value.completions) == ("abcde", caught.value.completions)


def test_every_kind_of_failure_spares_the_other_rows():
    only_eos = SamplingParams(mask_ranges=[(0, 257), (259, 265)], min_tokens=2)
    params = [forcing(b"ax"), only_eos, forcing(b"fine")]
    with pytest.raises(
        GrammarError, match=r"row 0: the forced .*; row 1: .*min_tokens=2"
    ) as caught:
        run(["x"] * 3, params, grammar=['root ::= "ab"', None, None], max_new_tokens=4)
    assert [(each.text, each.finish_reason) for each in caught.value.completions] == [
        ("a", "error"),
        ("", "error"),
        ("fine", "length"),
    ]
    with pytest.raises(SamplingError, match=r"row 19: .*min_tokens=2 .*and 5 more rows$") as caught:
        run(["x"] * 25, only_eos)
    assert list(caught.value.causes) == list(range(25))


def test_one_warning_names_the_rules_that_params_replaces(recwarn):
    model = like("llama")
    model.generation_config.update(do_sample=True, temperature=0.6, num_beams=1, bad_words_ids=[])
    generate(model, ATOMS, "x", GREEDY, max_new_tokens=1)
    assert not recwarn
    rules = {"suppress_tokens": [5], "bad_words_ids": [[6]]}
    rules |= {"forced_eos_token_id": 0, "repetition_penalty": 1.1}
    model.generation_config.update(**rules)
    generate(model, ATOMS, ["x", "y"], GREEDY, max_new_tokens=3)
    (warning,) = recwarn
    assert f": {', '.join(sorted(rules))}. " in str(warning.message)
    assert warning.filename == __file__
    params = SamplingParams(repetition_penalty=1.1)
    generate(model, ATOMS, "x", params, max_new_tokens=1, count_prompt=True)
    assert "forced_eos_token_id, suppress_tokens" in str(recwarn[-1].message)


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


def test_a_model_that_computes_positions_goes_past_its_stated_length():
    model = like("qwen2", max_position_embeddings=16, rope_parameters=YARN, eos_token_id=None)
    ids, params = list(range(20)), SamplingParams(temperature=0, mask_ranges=[(258, 258)])
    theirs = model.generate(torch.tensor([ids]), max_new_tokens=30, suppress_tokens=[258])
    (ours,) = generate(model, ATOMS, [ids], params, max_new_tokens=30)
    assert ours.tokens == theirs[0, 20:].tolist()
    text = "a text of over sixteen bytes"
    whole = torch.tensor([ATOMS.encode(text)[:-1]])
    expected = model(whole, labels=whole).loss.item() * (whole.shape[1] - 1)
    assert score(model, ATOMS, text, window=64).nats == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in ("llama", "gpt_neox", "phi", "gemma2")),
        ("gpt2", {"n_positions": 12}),
        ("gptj", {"rotary_dim": 4}),
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 16}),
        ("mpt", {"max_seq_len": 12}),
        ("rwkv", {"num_hidden_layers": 2}),
    ],
)
def test_there_is_a_limit_exactly_where_the_model_would_fail(kind, changes):
    model = like(kind, **changes, **{} if kind == "mpt" else {"max_position_embeddings": 12})
    model(torch.ones(1, 12, dtype=torch.int64))
    try:
        model(torch.ones(1, 13, dtype=torch.int64))
    except (IndexError, RuntimeError):
        assert context_length(model) == 12
    else:
        assert context_length(model) is None


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (
            "gpt_neo",
            {"max_position_embeddings": 16, "num_layers": 1, "attention_types": [[["global"], 1]]},
        ),
        ("mpt", {"max_seq_len": 16}),
    ],
)
def test_padding_does_not_count_against_a_short_rows_limit(kind, changes):
    model, params = like(kind, **changes), SamplingParams(temperature=0, mask_ranges=[(258, 258)])
    prompts = [[5] * 14, [5], [7] * 9]
    together = generate(model, ATOMS, prompts, params, max_new_tokens=10)
    assert [len(each.tokens) for each in together] == [3, 10, 8]
    assert together == [
        generate(model, ATOMS, [ids], params, max_new_tokens=10)[0] for ids in prompts
    ]


def test_a_grammar_may_be_a_schema_or_a_pydantic_model():
    model = pydantic.create_model("Answer", ok=(bool, ...))
    given = [
        {"enum": [7]},
        model,
        'root ::= "x"',
        Grammar.from_choices(["y"], Vocabulary.atom_stream()),
    ]
    params = SamplingParams(seed=0, logit_bias=dict.fromkeys(b",", 50))
    found = run(["a"] * 4, params, grammar=given, max_new_tokens=400)
    assert [found[row].text for row in (0, 2, 3)] == ["7", "x", "y"]
    assert list(json.loads(found[1].text)) == ["ok"]
    deltas = generate_stream(tiny(), ATOMS, "a", params, max_new_tokens=99, grammar=given[0])
    assert "".join(delta.text for delta in deltas) == "7"
    for wrong, name in [
        (model(ok=True), "an instance of Answer"),
        (int, "the class int"),
        (b"a", "bytes"),
    ]:
        with pytest.raises(TypeError, match=f"grammar must be a Grammar, .* not {name}"):
            run("a", grammar=wrong)
