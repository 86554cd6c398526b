"""An outside check: at each step, the scores that `model.generate` itself chooses from."""

import json
import warnings

import pytest
import torch

from atom_fast import AtomTokenizer, Sampler, generate
from atom_fast import SamplingParams as Params
from tests.sampling.helpers import INF, assert_distribution

transformers = pytest.importorskip("transformers")
Config = transformers.GenerationConfig

SIZE, STEPS, PROMPT = 266, 6, [4, 5, 6, 4, 7, 4]
FOLLOWED = [
    {},
    {"temperature": 0.5, "top_k": 5, "typical_p": 0.5, "repetition_penalty": 1.5},
    {"do_sample": True},
    {"do_sample": True, "top_k": 0, "penalty_alpha": 0.5, "renormalize_logits": True},
    {"do_sample": True, "top_p": 0.0},
    {"do_sample": True, "temperature": 0.7, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
    *(
        {"do_sample": True, "top_k": 0, **rules}
        for rules in (
            {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
            {"suppress_tokens": [0, 9, 10], "min_length": 1},
            {"bad_words_ids": [[1], [2], [4, 8], [7, 4, 9], [4, 3]], "eos_token_id": [2, 3]},
            {"min_new_tokens": 3, "min_length": 99, "eos_token_id": [2, 3]},
            {"min_new_tokens": STEPS, "eos_token_id": 2, "forced_eos_token_id": 2},
            {"sequence_bias": {(4,): 2.0, (5,): -INF, (4, 8): -INF}, "repetition_penalty": 2.0},
            {"sequence_bias": [[[9], 1.0], [[9], -2.0], [[4, 8], 0.0]]},
        )
    ),
]
REFUSED = {
    "num_beams": 2,
    "guidance_scale": 1.5,
    "encoder_repetition_penalty": 1.2,
    "encoder_no_repeat_ngram_size": 2,
    "remove_invalid_values": True,
    "constraints": [object()],
    "force_words_ids": [[1]],
    "dola_layers": "high",
    "watermarking_config": transformers.WatermarkingConfig(),
    "begin_suppress_tokens": [0],
    "exponential_decay_length_penalty": (5, 1.1),
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "assistant_ensemble_weight": 0.5,
    "token_healing": True,
    "top_h": 0.5,
    "typical_p": 0.9,
    "epsilon_cutoff": 1e-3,
    "eta_cutoff": 1e-3,
    "min_length": 5,
    "sequence_bias": [[[1, 2], 3.0]],
}
# These say when to stop, what to return or how to run, or act only on beams.
PASSED_OVER = """
    max_length max_new_tokens max_time stop_strings num_return_sequences return_dict_in_generate
    output_attentions output_hidden_states output_scores output_logits pad_token_id bos_token_id
    decoder_start_token_id use_cache cache_implementation cache_config max_cache_len compile_config
    disable_compile continuous_batching_config low_memory prefill_chunk_size transformers_version
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
    assistant_early_exit assistant_lookbehind target_lookbehind
    early_stopping length_penalty diversity_penalty num_beam_groups
"""


@pytest.fixture(scope="module")
def model():
    sizes = {"vocab_size": SIZE, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("fields", FOLLOWED, ids=str)
def test_each_step_has_the_distribution_of_model_generate(model, fields):
    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    config = Config(**fields, **outputs, max_new_tokens=STEPS, pad_token_id=0)
    sampler = Sampler(Params(seed=0), SIZE)
    sampler.reset(0, Params.from_generation_config(config), PROMPT)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        run = model.generate(torch.tensor([PROMPT]), generation_config=config)
    assert len(run.scores) > 3
    tokens = run.sequences[0, len(PROMPT) :]
    for logits, scores, token in zip(run.logits, run.scores, tokens, strict=True):
        expected = scores[0].double().softmax(0) if config.do_sample else torch.eye(SIZE)[token]
        assert_distribution(sampler.probabilities(logits)[0].numpy(), expected.numpy())
        sampler.accept(token[None])


@pytest.mark.parametrize("field", REFUSED)
def test_what_cannot_be_honoured_is_named(field):
    config = Config(do_sample=True)
    setattr(config, field, REFUSED[field])
    with pytest.raises(ValueError, match=field):
        Params.from_generation_config(config)


@pytest.mark.parametrize(
    ("field", "value", "others"),
    [
        ("penalty_alpha", 0.6, {}),
        ("forced_eos_token_id", [1, 2], {"max_new_tokens": 5}),
        ("forced_eos_token_id", 1, {"max_new_tokens": 5, "suppress_tokens": [1]}),
        ("forced_decoder_ids", [[1, 5]], {}),
        ("do_sample", "yes", {}),
        ("no_repeat_ngram_size", 2000, {}),
        ("min_new_tokens", -1, {}),
        ("suppress_tokens", [2**20], {}),
        ("eos_token_id", "</s>", {}),
        ("bad_words_ids", [1], {}),
        ("bad_words_ids", [[]], {}),
        ("sequence_bias", [[[], 1.0]], {}),
    ],
)
def test_a_refusal_uses_the_configs_name(field, value, others):
    with pytest.raises((ValueError, TypeError), match=field):
        Params.from_generation_config({field: value, **others})


def test_every_field_of_the_installed_transformers_is_accounted_for():
    known = {*REFUSED, *PASSED_OVER.split(), *(name for each in FOLLOWED for name in each)}
    assert {name for name in vars(Config()) if not name.startswith("_")} <= known


def test_the_defaults_that_generate_fills_in_change_nothing():
    for samples in (False, True):
        filled = {**Config._get_default_generation_params(), "do_sample": samples}
        bare = Config(do_sample=samples)
        assert Params.from_generation_config(filled) == Params.from_generation_config(bare)


def test_the_saved_file_reads_as_the_config_does():
    config = Config(do_sample=True, top_p=0.9, eos_token_id=[2, 3], sequence_bias=[[[9], 1.0]])
    expected = Params(top_k=50, top_p=0.9, stop_tokens=[2, 3], logit_bias={9: 1})
    assert Params.from_generation_config(json.loads(config.to_json_string())) == expected
    assert Params.from_generation_config(config) == expected


def test_nothing_else_passes_for_a_config(model):
    for other in (None, model, model.config):
        with pytest.raises(TypeError, match="config must be a GenerationConfig"):
            Params.from_generation_config(other)


def test_generate_follows_the_converted_rules_without_a_warning(model, monkeypatch):
    rules = {"suppress_tokens": [258], "bad_words_ids": [[4, 8]], "sequence_bias": [[[9], 1.0]]}
    rules |= {"repetition_penalty": 1.3, "forced_eos_token_id": 2, "eos_token_id": 2}
    monkeypatch.setattr(model, "generation_config", Config(**rules, max_new_tokens=STEPS))
    arguments = model, AtomTokenizer(), [PROMPT]
    params = Params.from_generation_config(model.generation_config)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (found,) = generate(*arguments, params, max_new_tokens=STEPS, count_prompt=True)
    assert PROMPT + found.tokens == model.generate(torch.tensor([PROMPT]))[0].tolist()
    with pytest.warns(UserWarning, match=r": bad_words_ids, repetition_penalty\."):
        generate(*arguments, params, max_new_tokens=1)


def test_the_eos_that_continuous_batching_writes_is_none():
    assert Params.from_generation_config({"eos_token_id": -1}).stop_tokens == ()
