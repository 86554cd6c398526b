import dataclasses
import json

import pytest
import transformers

from atom_fast import AtomTokenizer
from atom_fast import SamplingParams as Params
from atom_fast._adapters import hub
from tests.sampling.helpers import INF


def vllm(**fields):
    return Params(dialect="vllm", **fields)


def test_a_request_as_it_comes_over_the_wire():
    body = """{
        "model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": true, "user": "u",
        "n": 3, "best_of": 3, "max_tokens": 9, "stop": ["."], "logprobs": true, "top_logprobs": 2,
        "response_format": {"type": "json_object"}, "tools": [], "ignore_eos": false,
        "temperature": 0.7, "top_p": 0.9, "frequency_penalty": -1, "presence_penalty": 2, "seed": 7,
        "logit_bias": {"50256": -100, "11": 1.5}, "top_k": 40.0, "min_p": 0.05, "min_tokens": 2,
        "repetition_penalty": 1.1, "stop_token_ids": [13], "allowed_token_ids": [13, 11]
    }"""
    assert Params.from_openai(json.loads(body)) == vllm(
        temperature=0.7,
        top_p=0.9,
        frequency_penalty=-1,
        presence_penalty=2,
        seed=7,
        logit_bias={11: 1.5, 50256: -100},
        top_k=40,
        min_p=0.05,
        min_tokens=2,
        repetition_penalty=1.1,
        stop_tokens=[13],
        allowed_tokens=[11, 13],
    )


def test_none_is_unset():
    names = [field.name for field in dataclasses.fields(Params)]
    names += ["stop_token_ids", "allowed_token_ids", "extra_body", "best_of", "typical_p"]
    assert Params.from_openai(dict.fromkeys(names)) == Params.from_openai({}) == vllm()


def test_features_that_are_switched_off_pass():
    off = {"use_beam_search": False, "length_penalty": 1.0, "best_of": 1, "typical_p": 1}
    off |= {"mirostat": 0, "mirostat_tau": 5, "repeat_penalty": 1, "repeat_last_n": 64}
    off |= {"bad_words": [], "logits_processors": [], "logit_bias": {}, "custom_token_bans": ""}
    assert Params.from_openai(off) == vllm()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"seed": -1}, {}),
        ({"seed": 0}, {"seed": 0}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"seed": -(2**63)}, {"seed": 2**63}),
        ({"seed": 2**64 - 1}, {"seed": 2**64 - 1}),
        ({"top_k": -1}, {"top_k": -1}),
        ({"top_p": 0, "top_k": 5}, {"top_k": 1}),
        ({"logit_bias": [[3, -INF], ["4", 1]]}, {"logit_bias": {3: -INF, 4: 1}}),
        ({"bad_words": [[1, 2]]}, {"bad_words": [[1, 2]]}),
        (
            {"min_keep": 1, "watermarking": False, "top_n_sigma": -1, "thinking_token_budget": -1},
            {},
        ),
        (
            {
                "dry_multiplier": 0,
                "dry_penalty_last_n": -1,
                "repeat_last_n": -1,
                "xtc_threshold": 0,
            },
            {},
        ),
        (
            {"repeat_penalty": 1.1, "repeat_last_n": 64},
            {"repetition_penalty": 1.1, "penalty_window": 64},
        ),
        ({"repeat_penalty": 1.1, "presence_penalty": 1, "repeat_last_n": 0}, {}),
        ({"dry_multiplier": 1, "dry_base": 2, "dry_penalty_last_n": 0}, {}),
        (
            {"dry_multiplier": 1, "dry_sequence_breakers": []},
            {"dry_multiplier": 1, "dry_breakers": None},
        ),
        ({"thinking_token_budget": 0}, {"thinking_budget": 0}),
        ({"thinking_budget_tokens": 9, "reasoning_budget_tokens": -1}, {"thinking_budget": 9}),
        ({"reasoning_budget_tokens": 9, "reasoning_budget_message": ""}, {"thinking_budget": 9}),
        ({"reasoning_budget_end_tag": "</a>", "dry_range": 9, "repetition_decay": 9}, {}),
        ({"temperature_last": True, "top_p": 0.5}, {"top_p": 0.5}),
        ({"temperature_last": True, "temperature": 2}, {"temperature": 2}),
        ({"seed": 2**32 - 1}, {"seed": 2**32 - 1}),
        ({"top_k": 2, "extra_body": {"top_k": 3, "min_p": None}}, {"top_k": 3}),
    ],
    ids=str,
)
def test_spellings(given, expected):
    assert Params.from_openai(given) == vllm(**expected)


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "temperature": [-1, "0.7", True, [1]],
        "top_p": [-0.1, 2, "1", False],
        "top_k": [-2, 1.5, INF, True],
        "seed": [-(2**63) - 1, 2**64, 0.5, "1"],
        "logit_bias": [{"a": 1}, {"1_0": 1}, {"-1": 1}, {"9" * 5000: 1}, {"1": 1, 1: 2}, "x"],
        "stop_token_ids": [[-1], ["."], 5],
        "allowed_token_ids": [[], [2**20]],
        "bad_words": [["darn"], "darn", [[]]],
        "extra_body": [[1]],
        "use_beam_search": [True],
        "best_of": [2],
        "mirostat": [2],
        "typical_p": [0.9, "1"],
        "logits_processors": [["a.B"]],
        "repeat_penalty": [0, True],
        "watermarking": [True],
        "min_keep": [2],
        "skew": [0.5],
        "sampler_seed": [3],
        "thinking_budget_tokens": [-2],
        "dry_multiplier": [-1, True],
        "thinking_token_budget": [-2, 1.5, True],
        "do_sample": [False],
        "dialect": ["llama.cpp"],
    }.items(),
)
def test_a_refusal_uses_the_clients_name(field, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=field):
            Params.from_openai({field: value})


def test_a_ban_in_llama_cpps_style_is_not_read_as_no_bias():
    with pytest.raises(TypeError, match="logit_bias must be a number, not bool"):
        Params.from_openai({"logit_bias": [[3, False]]})


def test_one_refusal_names_every_field():
    request = {"top_a": 0.2, "presence_penalty": 1, "rep_pen_range": 64, "extra_body": {"tfs": 0.5}}
    with pytest.raises(ValueError, match=r"top_a=0\.2, tfs=0\.5, rep_pen_range=64, which"):
        Params.from_openai(request)


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Params)])
def test_no_parameter_of_ours_is_passed_over(name):
    with pytest.raises((ValueError, TypeError), match=name):
        Params.from_openai({name: "nonsense"})


@pytest.mark.parametrize("given", [None, "{}", [("top_k", 1)]])
def test_a_request_is_a_mapping(given):
    with pytest.raises(TypeError, match="request must be a dict"):
        Params.from_openai(given)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"temprature": 0.2}, "'temprature'.*did you mean 'temperature'"),
        ({"temp": 0.2}, "did you mean 'temperature'"),
        ({"topP": 0.5}, "did you mean 'top_p'"),
        ({"tpo_k": 5}, "did you mean 'top_k'"),
        ({"Seed": 5}, "did you mean 'seed'"),
        ({"extra_body": {"frequency-penalty": 1}}, "did you mean 'frequency_penalty'"),
        ({"options": {"num_ctx": 9, "temperature": 0}}, "inside 'options'.* set 'temperature'"),
        ({"generationConfig": {"topK": 3}}, "inside 'generationConfig'.* set 'top_k'"),
        ({"options": {"repeat_penalty": 1.2}}, "'repeat_penalty' inside 'options'"),
    ],
    ids=str,
)
def test_a_misspelt_or_misplaced_field_is_named(request_, message):
    with pytest.raises(ValueError, match=message):
        Params.from_openai(request_)


def test_other_fields_of_real_apis_pass():
    names = """max_tokens max_completion_tokens max_new_tokens stop top_logprobs store speed echo
        prompt_logprobs prompt_token_ids return_token_ids eos_token_id allowed_tools request_id
        reasoning_effort service_tier stream_options truncate_prompt_tokens skip_special_tokens
        dry_penalty_last_n mirostat_tau n_predict n_keep n_probs template top_n a_future_field"""
    request = dict.fromkeys(names.split(), 1)
    request |= {"metadata": {"seed": "7"}, "chat_template_kwargs": {"temperature": 1}}
    request |= {"guided_json": {"properties": {"temperature": {}}}, "options": {"seed": None}}
    assert Params.from_openai(request) == vllm()


PRESET = {
    "samplers": [
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    ],
    **{"temperature": 0.8, "min_p": 0.02, "top_k": 0, "top_n_sigma": 2, "min_keep": 1},
    **{"dry_multiplier": 0.8, "dry_base": 1.5, "dry_allowed_length": 3, "dry_penalty_last_n": 512},
    **{"xtc_probability": 0.5, "xtc_threshold": 0.15, "temperature_last": True},
}


@pytest.fixture(scope="module")
def tokenizer():
    made = transformers.AutoTokenizer.from_pretrained(hub.MODEL)
    made.add_tokens(["<think>", "</think>"])
    return made


def test_a_preset_of_llama_cpp(tokenizer):
    params = Params.from_openai(PRESET, tokenizer, dialect="llama.cpp")
    assert dataclasses.replace(params, dry_breakers=()) == Params(
        **{"temperature": 0.8, "min_p": 0.02, "top_n_sigma": 2, "dialect": "llama.cpp"},
        **{"dry_multiplier": 0.8, "dry_base": 1.5, "dry_allowed_length": 3, "dry_window": 512},
        **{"xtc_probability": 0.5, "xtc_threshold": 0.15},
    )
    texts = map(tokenizer.decode, range(len(tokenizer)))
    assert list(params.dry_breakers) == [n for n, x in enumerate(texts) if set(x) & set('\n:"*')]


@pytest.mark.parametrize(
    "more",
    [
        {"rep_pen": 1.1, "repetition_penalty": 1.1, "nsigma": 2, "dry_range": 512},
        {"rep_pen_range": 64, "repetition_penalty_range": 64, "repetition_decay": 0},
        {"seed": -1, "sampler_seed": -1, "adaptive_target": -0.01},
        {"seed": 2**32 - 1},
        {"samplers": "edskypmxt"},
    ],
    ids=str,
)
def test_what_changes_nothing_in_a_preset(more):
    preset = PRESET | {"repeat_penalty": 1.1, "repeat_last_n": 64}
    expected = Params.from_openai(preset, dialect="llama.cpp")
    assert Params.from_openai(preset | more, dialect="llama.cpp") == expected


def test_texts_become_ids(tokenizer):
    request = {"bad_words": ["darn", [5]], "thinking_token_budget": 9, "dry_multiplier": 1}
    params = Params.from_openai({**request, "dry_sequence_breakers": ["ferry"]}, tokenizer)
    assert list(map(tokenizer.decode, map(list, params.bad_words))) == ["darn", " darn", "&"]
    assert tokenizer.decode([*params.thinking_start, *params.thinking_end]) == "<think></think>"
    assert tokenizer.decode(list(params.dry_breakers)) == " ferry"
    on_bytes = Params.from_openai({"bad_words": ["a"], "dry_multiplier": 1}, AtomTokenizer())
    assert (on_bytes.bad_words, bytes(on_bytes.dry_breakers)) == (((97,), (32, 97)), b'\n"*:')


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dry_penalty_last_n": -1}, "dry_penalty_last_n=-1, which newer llama.cpp reads as off"),
        ({"repeat_last_n": -1, "presence_penalty": 1}, "repeat_last_n=-1, which newer"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "both repeat_penalty and"),
        ({"dry_sequence_breakers": ["\nUser:"]}, "no token contains the breaker"),
        ({"dry_sequence_breakers": [""]}, "a breaker must be a text"),
        ({"samplers": PRESET["samplers"][::-1]}, "samplers has \\['temperature'"),
        ({"samplers": PRESET["samplers"][2:]}, "the dialect 'llama.cpp' runs \\['dry'"),
        ({"temperature": 0}, "xtc_probability needs a temperature"),
        ({"bad_words": [" "]}, "must not be blank"),
        ({"samplers": "tedskypmx"}, "samplers has \\['temperature'"),
        ({"temperature_last": False}, "temperature_last=False"),
        ({"dry_range": 64}, "dry_range=64"),
        ({"nsigma": 1}, "nsigma=1"),
        ({"reasoning_budget_tokens": 9, "reasoning_budget_message": "So"}, "budget_message='So'"),
        ({"thinking_token_budget": 1, "thinking_budget_tokens": 2}, "both thinking_token_budget"),
    ],
    ids=str,
)
def test_what_a_preset_may_not_hold(tokenizer, changes, message):
    with pytest.raises(ValueError, match=message):
        Params.from_openai(PRESET | changes, tokenizer, dialect="llama.cpp")


def test_a_dialect_in_the_tokenizers_place_is_refused():
    with pytest.raises(TypeError, match=r"tokenizer must be .* not str"):
        Params.from_openai({"top_p": 0.9}, "llama.cpp")


def test_what_the_tokenizer_must_give():
    with pytest.raises(
        ValueError, match="dry_sequence_breakers holds text, which needs a tokenizer"
    ):
        Params.from_openai({"dry_multiplier": 1, "dry_sequence_breakers": [":"]})
    with pytest.raises(ValueError, match="the tokenizer has no tokens such as <think>"):
        Params.from_openai({"thinking_token_budget": 1}, AtomTokenizer())
