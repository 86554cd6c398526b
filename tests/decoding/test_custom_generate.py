import copy
import datetime
import functools
import os
import sys

import pydantic
import pytest
import torch
import transformers

from atom_fast import (
    Grammar,
    SamplerLogitsProcessor,
    SamplingError,
    SamplingParams,
    Vocabulary,
    custom_generate,
    generate,
)
from atom_fast._adapters import hub
from atom_fast.decoding._drawing import Drawing
from tests.grammar.tokenizing import new_llama

LLAMA = new_llama()
IDS = torch.tensor([[0, 0, 0, 5, 9, 5], [7, 8, 9, 7, 8, 9], [0, 3, 4, 3, 11, 12]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
SHAPES = {
    "gpt2": {"n_embd": 16, "n_head": 2, "n_positions": 32},
    "llama": {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2},
}


@functools.cache
def tiny(kind="llama", layers=2, vocab_size=24):
    torch.manual_seed(0)
    ids = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, initializer_range=0.5, **ids, **SHAPES[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def ours(model=None, **options):
    return (model or tiny()).generate(**options, custom_generate=custom_generate)


def agreed(model=None, **options):
    found, expected = ours(model, **options), (model or tiny()).generate(**options)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    return found


def early_tokens(model=None):
    """Tokens that would end the first two rows early, at different steps."""
    plain = (model or tiny()).generate(**BATCH, max_new_tokens=4)
    return [int(plain[0, 7]), int(plain[1, 9])]


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 11},
        {"max_new_tokens": 9, "pad_token_id": 23},
        {"max_new_tokens": 9, "min_new_tokens": 5},
        {"max_length": 15, "min_length": 11},
        {"max_length": 9, "min_length": 8, "forced_eos_token_id": 2},
        {"max_new_tokens": 9, "repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 9, "eos_token_id": None},
        {"max_new_tokens": 9, "eos_token_id": 500},
        {"max_new_tokens": 9, "use_cache": False},
        {"max_new_tokens": 9, "cache_implementation": "sliding_window"},
    ],
    ids=str,
)
def test_greedy_output_is_transformers(kind, options):
    agreed(tiny(kind), **BATCH, **{"eos_token_id": early_tokens(tiny(kind)), **options})


def test_finished_rows_are_padded():
    found = agreed(**BATCH, max_new_tokens=9, eos_token_id=early_tokens(), pad_token_id=23)
    assert found[0, -1] == 23


def test_prompts_without_a_mask_or_without_ids():
    agreed(inputs=IDS, pad_token_id=0, max_new_tokens=5)
    agreed(inputs=IDS[1:2].int(), max_new_tokens=5)
    agreed(max_new_tokens=5)


def test_a_config_object_and_an_output_object():
    config = transformers.GenerationConfig(max_new_tokens=4, return_dict_in_generate=True)
    found = ours(**BATCH, generation_config=config)
    expected = tiny().generate(**BATCH, generation_config=config)
    assert type(found) is type(expected)
    assert torch.equal(found.sequences, expected.sequences)


def test_returned_sequences_share_a_prefill_and_follow_the_seed():
    options = {**BATCH, "do_sample": True, "num_return_sequences": 4, "max_new_tokens": 6}
    agreed(**options, top_k=1)
    shapes = []
    embeddings = tiny().get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, given, __: shapes.append(given[0].shape)):
        torch.manual_seed(1)
        first = ours(**options, temperature=5.0)
    assert sum(rows for rows, length in shapes if length > 1) == len(IDS)
    assert len(first.unique(dim=0)) == 12
    assert not torch.equal(ours(**options, temperature=5.0), first)
    torch.manual_seed(1)
    assert torch.equal(ours(**options, temperature=5.0), first)


def test_a_streamer_gets_the_same_calls():
    options = {**BATCH, "max_new_tokens": 9, "eos_token_id": early_tokens()}
    found, expected = Recorder(), Recorder()
    ours(**options, streamer=found, prompt_lookup_num_tokens=3)
    tiny().generate(**options, streamer=expected)
    assert found.calls == expected.calls


def test_a_streamer_is_ended_after_a_refusal():
    streamer = Recorder()
    with pytest.raises(ValueError, match="output_scores"):
        ours(**BATCH, max_new_tokens=2, streamer=streamer, output_scores=True)
    assert streamer.calls[-1] == "end"


@pytest.mark.parametrize("draft", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_are_checked_and_change_no_token(draft):
    model = tiny()
    options = {"inputs": IDS[1:2], "max_new_tokens": 24, "sequence_bias": [[[7], 8.0]]}
    lengths = []
    with model.lm_head.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1])):
        found = ours(**options, **{draft: tiny(layers=1) if "model" in draft else 3})
    assert max(lengths) > 1
    assert torch.equal(found, model.generate(**options))


@pytest.mark.parametrize("ends", [{}, {"eos_token_id": 23}])
def test_a_callers_stopping_criteria(ends):
    class Staggered(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores):
            return input_ids.shape[1] == torch.tensor([8, 10, 7])

    found = agreed(**BATCH, max_new_tokens=9, stopping_criteria=[Staggered()], **ends)
    assert found.shape[1] <= 10


def test_stop_strings():
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.MODEL)
    model = tiny(vocab_size=len(tokenizer))
    options = {**BATCH, "max_new_tokens": 9, "eos_token_id": 2}
    plain = model.generate(**options)
    # The first starts in the prompt.
    stops = [tokenizer.decode(plain[0, 5:7]), tokenizer.decode(plain[1, 8:10])[1:]]
    found = agreed(model, **options, stop_strings=stops, tokenizer=tokenizer)
    assert found[0, 7] == found[1, 10] == 2
    with pytest.raises(ValueError, match="stop_strings needs the model's tokenizer"):
        ours(model, **options, stop_strings=stops)


def test_rows_end_at_the_models_last_position():
    found = ours(tiny("gpt2"), inputs=IDS[1:2], max_new_tokens=40)
    assert torch.equal(found, tiny("gpt2").generate(IDS[1:2], max_length=33))


def test_a_row_that_cannot_go_on_raises():
    with pytest.raises(SamplingError, match="no allowed token"):
        ours(**BATCH, max_new_tokens=30, no_repeat_ngram_size=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits_processor", [transformers.TemperatureLogitsWarper(2.0)]),
        ("prefix_allowed_tokens_fn", lambda *_: [1]),
        ("num_beams", 2),
        ("output_scores", True),
        ("output_logits", True),
        ("output_hidden_states", True),
        ("inputs_embeds", torch.zeros(3, 6, 16)),
        ("past_key_values", transformers.DynamicCache()),
        ("position_ids", torch.zeros_like(IDS)),
        ("cache_implementation", "offloaded_static"),
        ("begin_suppress_tokens", [3]),
        ("synced_gpus", True),
        ("attention_mask", BATCH["attention_mask"].flip(1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_do_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        ours(**{**BATCH, name: value}, max_new_tokens=2)


def test_a_model_that_also_takes_images_takes_text_alone():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = {"vocab_size": 24, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.5}
    vision = {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=sizes | text,
        vision_config=sizes | vision,
        mm_tokens_per_image=4,
        image_token_index=23,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    agreed(model, **BATCH, max_new_tokens=4)
    agreed(model, **BATCH, max_new_tokens=4, token_type_ids=torch.zeros_like(IDS))
    for name, value in [("pixel_values", torch.zeros(3, 3, 8, 8)), ("token_type_ids", IDS // 9)]:
        with pytest.raises(ValueError, match=name):
            ours(model, **BATCH, max_new_tokens=4, **{name: value})


def test_token_types_that_change_the_output_are_refused():
    sizes = {**SHAPES["llama"], "num_hidden_layers": 1}
    text = {**sizes, "model_type": "gemma", "vocab_size": 24, "num_key_value_heads": 1}
    config = transformers.PaliGemmaConfig(text_config=text, vision_config=sizes, projection_dim=16)
    for model in (transformers.PaliGemmaForConditionalGeneration(config), tiny("gpt2")):
        with pytest.raises(ValueError, match="token_type_ids"):
            ours(model, **BATCH, max_new_tokens=1, token_type_ids=torch.zeros_like(IDS))


def sharded_rank(rank, store):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=60), world_size=2, rank=rank
    )
    options = {"inputs": IDS[1:2], "max_new_tokens": 2 + 3 * rank}
    expected = agreed(**options)  # Ranks with a whole model each do not wait for one another.
    model = fully_shard(tiny(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"synced_gpus.* FSDP"):
        ours(model, **options)
    advised = [SamplerLogitsProcessor(SamplingParams(temperature=0))]
    assert torch.equal(model.generate(**options, logits_processor=advised), expected)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_sharded_model_is_refused_on_every_rank(tmp_path):
    torch.multiprocessing.spawn(sharded_rank, (tmp_path / "store",), nprocs=2)


def test_a_direct_call_is_refused():
    with pytest.raises(TypeError, match="pass it as"):
        custom_generate(tiny(), IDS, [], [], tiny().generation_config)


def test_an_encoder_decoder_is_refused_and_the_processors_work_there():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=len(LLAMA), eos_token_id=2, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with pytest.raises(TypeError, match=r"not T5.*SamplerLogitsProcessor.*logits_processor\(\)"):
        ours(model, **BATCH, max_new_tokens=2)
    grammar = Grammar.from_choices(["yes", "no"], Vocabulary.from_tokenizer(LLAMA))

    def answers(seed):
        processors = [grammar.logits_processor(), SamplerLogitsProcessor(SamplingParams(seed=seed))]
        found = model.generate(**BATCH, max_new_tokens=6, logits_processor=processors)
        return LLAMA.batch_decode(found[:, 1:], skip_special_tokens=True)

    assert {text for seed in range(4) for text in answers(seed)} == {"yes", "no"}
    assert answers(0) == answers(0)


SEEDED = SamplingParams(seed=3, top_k=20, frequency_penalty=1.0, dry_multiplier=1.0)
DIGITS = "root ::= [0-9]{1,6}"


@pytest.mark.parametrize(
    "options",
    [
        {"params": SEEDED},
        {"params": SEEDED, "count_prompt": True, "fuse_head": True},
        {
            "params": [SEEDED, SamplingParams(seed=4), SEEDED],
            "grammar": [DIGITS, None, {"const": 1}],
        },
        {"params": SamplingParams(seed=1, stop_tokens=range(100, 200))},
    ],
    ids=["params", "fused", "lists", "stops"],
)
def test_our_arguments_give_the_tokens_of_generate(options):
    model, common = tiny(vocab_size=len(LLAMA)), {"max_new_tokens": 8, **options}
    expected = generate(model, LLAMA, BATCH, n=2, **common)
    call = {"tokenizer": LLAMA, "do_sample": True, "num_return_sequences": 2, "pad_token_id": 0}
    found = ours(model, **BATCH, **call, **common, eos_token_id=2)[:, IDS.shape[1] :].tolist()
    assert found == [each.tokens + [0] * (len(found[0]) - len(each.tokens)) for each in expected]


def test_fuse_head_leaves_the_models_head_out(monkeypatch):
    widths, draw = [], Drawing.draw

    def spy(self, scores, *others):
        widths.append(scores.shape[-1])
        return draw(self, scores, *others)

    monkeypatch.setattr(Drawing, "draw", spy)
    plain, fused = (ours(**BATCH, max_new_tokens=2, fuse_head=each) for each in (None, True))
    assert torch.equal(plain, fused)
    assert widths == [24, 24, 16, 16]  # Logits, and then hidden states.


def test_rows_under_a_grammar_end_by_it_alone():
    model, vocabulary = tiny(vocab_size=len(LLAMA)), Vocabulary.from_tokenizer(LLAMA)
    grammars = [Grammar.from_choices([each], vocabulary) for each in ("é", "ééé", "éé")]
    # The model has no EOS and no pad. Then it gets an EOS that is the first byte of "é".
    for ends in ({}, {"eos_token_id": 3 + 0xC3, "pad_token_id": 2}):
        found = ours(model, **BATCH, max_new_tokens=12, grammar=grammars, **ends)[:, IDS.shape[1] :]
        assert LLAMA.batch_decode(found, skip_special_tokens=True) == ["é", "ééé", "éé"]


def test_what_params_replaces_or_a_grammar_lacks_is_named():
    options = {**BATCH, "max_new_tokens": 2, "params": SamplingParams()}
    with pytest.warns(UserWarning, match="config: min_new_tokens, repetition_penalty\\."):
        ours(**options, repetition_penalty=2.0, min_new_tokens=1, max_time=99.0, eos_token_id=2)
    with pytest.raises(ValueError, match="num_beams"):
        ours(**options, num_beams=2)
    with pytest.raises(ValueError, match=r"grammar .* pass it as tokenizer="):
        ours(**options, grammar=DIGITS)


def test_a_pipeline_takes_our_arguments():
    model, tokenizer = copy.deepcopy(tiny(vocab_size=len(LLAMA))), new_llama()
    tokenizer.pad_token, tokenizer.padding_side = "<unk>", "left"
    pipe = transformers.pipeline(
        "text-generation", model, tokenizer=tokenizer, custom_generate=custom_generate, device="cpu"
    )
    answer = pydantic.create_model("Answer", ok=(bool, ...))
    options = {"params": SEEDED, "grammar": answer, "fuse_head": True, "max_new_tokens": 300}
    prompts = ["yes", "the cat sat"]
    found = pipe(prompts, **options, tokenizer=tokenizer, batch_size=2, return_full_text=False)
    texts = [each["generated_text"].strip() for (each,) in found]
    assert texts == [each.text for each in generate(model, tokenizer, prompts, **options)]
    assert all(map(answer.model_validate_json, texts))
