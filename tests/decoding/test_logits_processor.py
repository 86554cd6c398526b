import dataclasses
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from atom_fast import Grammar, Sampler, SamplingError, SamplingParams, Vocabulary
from atom_fast.decoding import SamplerLogitsProcessor

PARAMS = SamplingParams(frequency_penalty=0.7, ban_window=2, temperature=0.9, top_k=20, seed=5)
PROMPTS = torch.tensor([[3, 4, 5, 3, 4], [9, 8, 7, 6, 5]])
FALLING = -torch.arange(10.0)[None]
EOS = 1


def tiny(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 40, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.2, bos_token_id=None, eos_token_id=None)
    return GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On models this small, threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def model():
    return tiny(0)


def generate(model, *processors, prompts=PROMPTS, **options):
    options = {"max_new_tokens": 12, "attention_mask": torch.ones_like(prompts)} | options
    if "prompt_lookup_num_tokens" in options:
        options["eos_token_id"] = 500  # Early releases need one to look up, and none draws this.
    ids = model.generate(prompts, logits_processor=list(processors), **options)
    return ids[:, prompts.shape[1] :].tolist()


@torch.no_grad()
def plain_loop(model, params, prompts=PROMPTS, steps=12):
    sampler = Sampler(params, model.config.vocab_size, rows=len(prompts), backend="reference")
    ids = prompts
    for _ in range(steps):
        ids = torch.cat([ids, sampler.step(model(ids).logits[:, -1])[:, None]], dim=1)
    return ids[:, prompts.shape[1] :].tolist()


def picks(processor, ids, scores=FALLING):
    return processor(torch.tensor(ids), scores.expand(len(ids), -1)).argmax(dim=1).tolist()


def greedy(**fields):
    return SamplingParams(temperature=0, **fields)


def dead_end(row, length):
    """A processor that leaves a row nothing, once its ids are this long."""

    def process(ids, scores):
        return (
            scores.index_fill(0, torch.tensor(row), -torch.inf)
            if ids.shape[1] >= length
            else scores
        )

    return process


@pytest.mark.parametrize("params", [PARAMS, [greedy(ban_window=3), PARAMS]])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "temperature": 50.0, "top_k": 7, "top_p": 0.9}]
)
def test_equals_a_plain_loop(model, params, options):
    assert generate(model, SamplerLogitsProcessor(params), **options) == plain_loop(model, params)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_result_is_new_and_leaves_one_token(dtype):
    scores = FALLING.to(dtype, copy=True)
    result = SamplerLogitsProcessor(greedy(logit_bias={2: 9}))(PROMPTS[:1], scores)
    assert result.dtype == dtype
    assert result.tolist() == [[-torch.inf] * 2 + [0] + [-torch.inf] * 7]
    assert scores.tolist() == FALLING.tolist()


def test_a_counted_prompt_equals_transformers_own_penalties_on_distilgpt2():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["one two one two one two one", "Hello"], return_tensors="pt", padding=True)
    common = {"prompts": batch.input_ids, "attention_mask": batch.attention_mask}
    common |= {"max_new_tokens": 5, "pad_token_id": tokenizer.eos_token_id}
    rules = greedy(repetition_penalty=1.3, no_repeat_ngram=2)
    expected = generate(model, repetition_penalty=1.3, no_repeat_ngram_size=2, **common)
    assert generate(model, SamplerLogitsProcessor(rules, count_prompt=True), **common) == expected
    assert generate(model, SamplerLogitsProcessor(rules), **common) != expected


def test_left_padding_is_left_out_of_a_counted_prompt():
    prompts, params = [[0, 0, 1], [1, 0, 99]], greedy(ban_window=9)
    assert picks(SamplerLogitsProcessor(params), prompts) == [0, 0]
    assert picks(SamplerLogitsProcessor(params, count_prompt=True), prompts) == [2, 2]
    processor = SamplerLogitsProcessor(params, count_prompt=True, pad_token_id=0)
    assert picks(processor, prompts) == [0, 2]


def test_a_replaced_token_counts_in_place_of_the_drawn_one():
    processor = SamplerLogitsProcessor(greedy(ban_window=9, forced={3: 8}))
    assert picks(processor, [[7], [7]]) == [0, 0]
    assert picks(processor, [[7, 1], [7, 0]]) == [0, 1]
    assert picks(processor, [[7, 1, 0], [7, 0, 1]]) == [2, 2]
    assert picks(processor, [[7, 1, 0, 2], [7, 0, 1, 99]]) == [8, 8]


def test_a_loop_may_rewrite_its_own_tensor():
    processor, ids = SamplerLogitsProcessor(greedy(forced={0: 4})), torch.tensor([[7, 7]])
    processor(ids[:, :1], FALLING)
    ids[0, 0] = 8
    assert processor(ids, FALLING).argmax() == 4


def test_reuse_starts_afresh(model):
    processor = SamplerLogitsProcessor(PARAMS)
    for prompts in (PROMPTS, PROMPTS, PROMPTS.flip(0), PROMPTS.repeat(1, 2), PROMPTS[:1, :2]):
        assert generate(model, processor, prompts=prompts) == plain_loop(model, PARAMS, prompts)


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_a_prompt_that_looks_like_a_step_of_the_last_call_starts_afresh(model, options):
    processor, prompt = SamplerLogitsProcessor(PARAMS), PROMPTS[:1]
    for _ in range(3):
        found = generate(model, processor, prompts=prompt, max_new_tokens=4, **options)
        assert found == plain_loop(model, PARAMS, prompt, 4)
        prompt = torch.cat([prompt, torch.tensor(found)[:, :1]], dim=1)


def test_the_attention_mask_keeps_padding_out_of_a_counted_prompt(model):
    processor = SamplerLogitsProcessor(greedy(ban_window=9, logit_bias={6: 99}), count_prompt=True)
    prompts, mask = torch.tensor([[6, 4], [6, 4]]), torch.tensor([[0, 1], [1, 1]])
    padded, whole = generate(model, processor, prompts=prompts, attention_mask=mask)
    assert padded[0] == 6 != whole[0]


def test_min_tokens_holds_back_the_calls_eos(model):
    processor = SamplerLogitsProcessor(greedy(logit_bias={EOS: 99}, min_tokens=3))
    rows = generate(model, processor, eos_token_id=[EOS, 500])
    assert [row.index(EOS) for row in rows] == [3, 3]


def test_without_a_seed_each_generation_differs_and_follows_torch(model):
    processor = SamplerLogitsProcessor(SamplingParams())
    torch.manual_seed(0)
    first, second = generate(model, processor), generate(model, processor)
    torch.manual_seed(0)
    assert generate(model, processor) == first != second


def test_several_samples_of_a_prompt(model):
    options = {"prompts": PROMPTS[:1], "do_sample": True, "num_return_sequences": 3}
    rows = generate(model, SamplerLogitsProcessor(PARAMS), **options)
    assert rows == plain_loop(model, PARAMS, PROMPTS[[0, 0, 0]])


def test_embeddings_for_a_prompt(model):
    ids = model.generate(
        inputs_embeds=model.transformer.wte(PROMPTS),
        logits_processor=[SamplerLogitsProcessor(PARAMS, count_prompt=True)],
        max_new_tokens=12,
    )
    assert ids.tolist() == plain_loop(model, PARAMS)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("draft", ["other", "same", "lookup"])
def test_assisted_decoding_gives_the_same_tokens(model, draft, do_sample):
    options = {"assistant_model": tiny(draft == "other")}
    if draft == "lookup":
        options = {"prompt_lookup_num_tokens": 3}
    processor = SamplerLogitsProcessor(PARAMS)
    found = generate(model, processor, prompts=PROMPTS[:1], do_sample=do_sample, **options)
    assert found == plain_loop(model, PARAMS, PROMPTS[:1])


@pytest.mark.filterwarnings("error:row")
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("pad", [0, EOS, 39])
def test_a_finished_row_is_padded_and_may_fail(model, pad, do_sample):
    params = [greedy(forced={0: 7, 1: EOS}), dataclasses.replace(PARAMS, mask_ranges=[(EOS, EOS)])]
    options = {"eos_token_id": EOS, "pad_token_id": pad, "do_sample": do_sample}
    rows = generate(model, dead_end(0, 7), SamplerLogitsProcessor(params), **options)
    assert rows == [[7, EOS] + [pad] * 10, plain_loop(model, params)[1]]


@pytest.mark.parametrize(
    ("rows", "length", "steps"), [([1], 5, 1), ([0, 1], 6, 2), ([1], 6, 3), ([1], 6, 2)]
)
def test_a_running_row_that_fails_is_an_error(model, rows, length, steps):
    processor = SamplerLogitsProcessor(PARAMS)
    with pytest.raises(SamplingError, match="row 1: no allowed token") as caught:
        generate(model, dead_end(rows, length), processor, max_new_tokens=steps)
    assert list(caught.value.causes) == rows
    assert generate(model, processor) == plain_loop(model, PARAMS)


def test_in_a_loop_of_ones_own_only_a_row_that_has_stopped_may_fail():
    processor, second_fails = SamplerLogitsProcessor(greedy(stop_tokens=[3])), FALLING.repeat(2, 1)
    second_fails[1] = -torch.inf
    picks(processor, [[7], [7]])
    assert picks(processor, [[7, 0], [7, 3]], second_fails)[0] == 0
    picks(processor, [[7], [3]])
    with pytest.raises(SamplingError, match=r"row 1: no allowed .* one of stop_tokens"):
        picks(processor, [[7, 0], [3, 0]], second_fails)


@pytest.mark.parametrize("draft", ["model", "lookup"])
def test_with_drafts_a_failure_counts_only_if_the_loop_keeps_it(model, draft):
    options = {"assistant_model": tiny(1)} if draft == "model" else {"prompt_lookup_num_tokens": 3}
    options |= {"prompts": PROMPTS[:1], "max_new_tokens": 6}
    (right,), astray = plain_loop(model, PARAMS, PROMPTS[:1], 6), []

    def off_the_path(ids, scores):
        output = ids[0, 5:].tolist()
        astray.append(output != right[: len(output)])
        return scores - torch.inf if astray[-1] else scores

    assert generate(model, off_the_path, SamplerLogitsProcessor(PARAMS), **options) == [right]
    assert any(astray) or draft == "lookup"
    for length in (5, 7, 10):  # At 10, no later call would see the token.
        with pytest.raises(SamplingError, match="row 0: no allowed token"):
            generate(model, dead_end(0, length), SamplerLogitsProcessor(PARAMS), **options)


def test_ids_that_jump_within_a_call_are_refused(model):
    processor = SamplerLogitsProcessor(PARAMS)
    with pytest.raises(ValueError, match="share the model's tokenizer"):
        generate(model, lambda ids, scores: processor(ids + 1, scores), processor)


def letters(text):
    return Grammar(text, Vocabulary([None, None, *(bytes([65 + n]) for n in range(38))], EOS))


def test_after_a_grammar_whose_eos_the_ban_window_forbids_once_a_row_has_ended(model):
    params = [
        dataclasses.replace(PARAMS, forced={0: 2}),
        dataclasses.replace(PARAMS, forced={0: 3}),
    ]
    grammar = letters('root ::= "A" | "B" [C-H]{6}').logits_processor()
    options = {"eos_token_id": EOS, "pad_token_id": EOS}
    short, long = generate(model, grammar, SamplerLogitsProcessor(params), **options)
    assert short == [2] + [EOS] * 7
    text = "".join(chr(63 + token) for token in long[:-1])
    assert re.fullmatch("B[C-H]{6}", text)
    assert not re.search(r"(.).?\1", text)


def test_a_clash_with_a_grammar_is_reported_as_ours(model):
    grammar = letters('root ::= "A" [B-C] "A" [A-Z]+').logits_processor()
    with pytest.raises(SamplingError, match="row 1"):
        generate(model, grammar, SamplerLogitsProcessor([greedy(), greedy(ban_window=2)]))


@pytest.mark.parametrize("do_sample", [False, True])
def test_beam_search_is_refused(model, do_sample):
    with pytest.raises(ValueError, match="num_beams=1"):
        generate(model, SamplerLogitsProcessor(PARAMS), num_beams=2, do_sample=do_sample)


def test_a_loop_that_reorders_rows_is_refused():
    processor = SamplerLogitsProcessor(PARAMS)
    picks(processor, [[7], [7]])
    picks(processor, [[7, 1], [7, 2]])
    with pytest.raises(ValueError, match="changed places"):
        picks(processor, [[7, 2, 3], [7, 2, 4]])


def test_bad_arguments():
    with pytest.raises(TypeError, match="params must be SamplingParams"):
        SamplerLogitsProcessor({"top_k": 3})
    with pytest.raises(TypeError, match="count_prompt"):
        SamplerLogitsProcessor(PARAMS, count_prompt="yes")
    with pytest.raises(ValueError, match="pad_token_id"):
        SamplerLogitsProcessor(PARAMS, pad_token_id=-1)
    with pytest.raises(ValueError, match="one item per row: 1, not 2"):
        picks(SamplerLogitsProcessor([PARAMS] * 2), [[7]])
    with pytest.raises(ValueError, match="2 rows of ids"):
        SamplerLogitsProcessor(PARAMS)(PROMPTS, FALLING)
    with pytest.raises(TypeError, match="input_ids"):
        SamplerLogitsProcessor(PARAMS)([[7]], FALLING)


def test_transformers_is_not_imported():
    code = "import sys; from atom_fast import SamplerLogitsProcessor; "
    subprocess.run(
        [sys.executable, "-c", code + "sys.exit('transformers' in sys.modules)"], check=True
    )
