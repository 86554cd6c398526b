"""transformers' continuous batching, for real. Under `invariant` its logits are `generate`'s."""

import contextlib
import dataclasses
import importlib
import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import ContinuousBatchingManager, RequestState
from transformers.generation.continuous_batching.model_runner import ModelRunner

import atom_fast
from atom_fast import AtomTokenizer, Grammar, SamplingParams, generate, invariant
from atom_fast.engines.transformers import attach
from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

ATOMS = AtomTokenizer()
EOS = 258
PLAIN = SamplingParams(top_k=40, top_p=0.95, seed=1)
STAGES = [
    PLAIN,
    SamplingParams(dry_multiplier=3, dry_allowed_length=1, top_k=3, seed=2),
    SamplingParams(xtc_probability=0.5, xtc_threshold=0.02, seed=3),
    SamplingParams(top_n_sigma=1, repetition_penalty=1.5, frequency_penalty=1, seed=4),
    SamplingParams(forced={9: 65}, no_repeat_ngram=1, min_p=0.1, seed=5),
    SamplingParams(thinking_budget=11, thinking_end=[60, 62], seed=6),
    SamplingParams(logit_bias={EOS: 6}, min_tokens=12, seed=7),
    SamplingParams(temperature=0, presence_penalty=2, dialect="vllm"),
]
PROMPTS = [
    list(f"Ferry {number} left the harbour".encode()) * (1 + number % 3) for number in range(8)
]


@pytest.fixture(scope="module")
def model():
    model = tiny(eos_token_id=EOS, max_position_embeddings=256)
    with invariant(model):
        yield model


@contextlib.contextmanager
def engine(model, sampling=None, **options):
    config = transformers.GenerationConfig(eos_token_id=EOS, max_new_tokens=24, **sampling or {})
    options = {"num_blocks": 256, "page_size": 8, "max_batch_tokens": 512, **options}
    manager = model.init_continuous_batching(
        config, transformers.ContinuousBatchingConfig(**options)
    )
    try:
        yield manager
    finally:
        manager.destroy()


def results(manager, ids):
    """The loop starts only now, so that the batches are always the same."""
    if not manager.is_running():
        manager.start()
    found = {}
    while not found.keys() >= set(ids):
        result = manager.get_result(timeout=60)
        assert result is not None, manager.background_thread_status.fatal_error
        if result.is_finished():
            found[result.request_id] = result
    return [found[each] for each in ids]


def served(model, requests, sampling=None, **options):
    with engine(model, sampling, **options) as manager:
        attach(manager, ATOMS)
        return results(manager, [manager.add_request(ids, **each) for ids, each in requests])


def alone(model, prompt, **options):
    return generate(model, ATOMS, [prompt], **{"max_new_tokens": 24, "strict": False, **options})[0]


def assert_as_alone(model, requests, found):
    for (prompt, options), result in zip(requests, found, strict=True):
        expected = alone(model, prompt, **options)
        assert result.completion == expected
        assert (result.generated_tokens, result.error) == (expected.tokens, expected.error)


def every_stage(**options):
    return [(ids, {"params": x, **options}) for ids, x in zip(PROMPTS, STAGES, strict=True)]


@pytest.mark.parametrize("count_prompt", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch_tokens": 13},
        {"max_requests_per_batch": 3, "scheduler_type": "prefill_first"},
    ],
    ids=["together", "chunked prefill", "more requests than rows"],
)
def test_every_stage_gives_the_tokens_of_generate(model, options, count_prompt):
    requests = every_stage(count_prompt=count_prompt)
    assert_as_alone(model, requests, served(model, requests, **options))


def test_a_preempted_request_goes_on_as_it_was(model, monkeypatch):
    restart, restarted = RequestState.create_equivalent_initial_request, []

    def counting(state):
        restarted.append(len(state.generated_tokens))
        return restart(state)

    monkeypatch.setattr(RequestState, "create_equivalent_initial_request", counting)
    grammar = {"params": PLAIN, "grammar": 'root ::= [a-z]{50} "."'}
    requests = [
        (ids[:6], {**each, "max_new_tokens": 60, "count_prompt": True})
        for ids, each in [*every_stage(), (PROMPTS[0], grammar)]
    ]
    found = served(model, requests, num_blocks=20, max_requests_per_batch=5, safety_margin=0.0)
    assert any(restarted)
    assert_as_alone(model, requests, found)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mistral", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_invariant_covers_the_paged_cache(kind, dtype):
    model = tiny(kind, dtype, eos_token_id=EOS)
    requests = every_stage(logprobs=2)[:4]
    with invariant(model):
        assert_as_alone(model, requests, served(model, requests, max_batch_tokens=29))


def test_a_request_takes_what_generate_takes(model):
    schema = {"properties": {"a": {"enum": [1, 22]}}, "required": ["a"], "type": "object"}
    schema["additionalProperties"] = False
    letters = dataclasses.replace(PLAIN, allowed_tokens=[*b"abc"])
    requests = [
        ("The ferry", {"params": PLAIN, "grammar": schema, "logprobs": 3, "max_new_tokens": 200}),
        ("The ferry", {"params": PLAIN, "grammar": 'root ::= "yes" | "no"', "kept": True}),
        ("The ferry", {"params": letters, "stop": ["ab", "cc"], "logprobs_mode": "processed"}),
        ("The ferry", {"params": dataclasses.replace(letters, stop_tokens=[*b"c"])}),
        ("The ferry", {"params": PLAIN, "max_new_tokens": 1}),
    ]
    found = served(model, requests)
    assert_as_alone(model, requests, found)
    assert json.loads(found[0].completion.text)["a"] in (1, 22)
    assert [each.completion.finish_reason for each in found] == [*["stop"] * 4, "length"]


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_a_grammar_alone_samples_as_the_manager_does(model):
    grammar = Grammar("root ::= [a-z]{9}", atom_fast.Vocabulary.from_tokenizer(ATOMS))
    (found,) = served(model, [("a", {"grammar": grammar})], {"repetition_penalty": 3.0})
    greedy = SamplingParams(temperature=0, repetition_penalty=3)
    assert found.completion == alone(model, "a", params=greedy, grammar=grammar, count_prompt=True)


def test_the_engines_eos_rules(model):
    ending = SamplingParams(forced={1: EOS, 3: 7}, seed=0)
    asked = [{}, {"eos_token_id": -1, "max_new_tokens": 6}, {"eos_token_id": [7]}]
    found = served(model, [("a", {"params": ending, **each}) for each in asked])
    assert [len(each.generated_tokens) for each in found] == [2, 6, 4]


def test_add_requests_takes_chats_and_texts():
    tokenizer = new_llama()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    model = tiny(vocab_size=len(tokenizer), eos_token_id=EOS)
    prompts = [[{"role": "user", "content": "Ferry"}], "Deck", [{"role": "user", "content": "Bar"}]]
    with invariant(model):
        expected = [generate(model, tokenizer, x, PLAIN, max_new_tokens=24)[0] for x in prompts]
        with engine(model) as manager:
            attach(manager, tokenizer)
            for one in prompts[:2]:
                with pytest.raises(TypeError, match="a list of prompts"):
                    manager.add_requests(one, params=PLAIN)
            found = results(manager, manager.add_requests(prompts, params=PLAIN))
    assert [each.completion for each in found] == expected


def test_a_grammar_ends_where_the_model_has_no_eos():
    tokenizer = new_llama()
    model = tiny(vocab_size=len(tokenizer), eos_token_id=None)
    config = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        assert model.generation_config.eos_token_id == -1  # The engine's word for none.
        attach(manager, tokenizer)
        name = manager.add_request("a", grammar='root ::= "yes"', max_new_tokens=200)
        (found,) = results(manager, [name])
    assert (found.completion.text, found.completion.finish_reason) == ("yes", "stop")


def test_completions_of_one_prompt_are_those_of_n(model):
    expected = generate(model, ATOMS, [PROMPTS[0]], PLAIN, max_new_tokens=24, n=3)
    assert len({tuple(each.tokens) for each in expected}) == 3
    found = served(model, [(PROMPTS[0], {"params": PLAIN, "index": index}) for index in range(3)])
    assert [each.completion for each in found] == expected
    with engine(model, {"num_return_sequences": 3, "do_sample": True}) as manager:
        attach(manager, ATOMS)
        name = manager.add_request(PROMPTS[0], params=PLAIN)
        found = results(manager, [name, f"{name}__child#0", f"{name}__child#1"])
    assert [each.completion for each in found] == expected


def test_other_requests_get_what_they_would_without_us(model):
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}
    options = {"seed": 3, "per_request_processors": True, "return_logprobs": True}
    long = {"eos_token_id": -1}
    theirs = [(PROMPTS[1], long), (PROMPTS[2], {"top_k": 2, **long})]
    with engine(model, sampling, **options) as manager:
        requests = [(PROMPTS[0], long), *theirs]
        before = results(manager, [manager.add_request(ids, **each) for ids, each in requests])
    after = served(model, [(PROMPTS[0], {"params": PLAIN, **long}), *theirs], sampling, **options)
    for first, second in zip(before[1:], after[1:], strict=True):
        assert (first.generated_tokens, first.logprobs) == (
            second.generated_tokens,
            second.logprobs,
        )
        assert not hasattr(second, "completion")
    expected = alone(model, PROMPTS[0], params=PLAIN, logprobs_mode="processed")
    assert after[0].logprobs[: len(expected.tokens)] == expected.logprobs


def test_a_failed_row_ends_alone_with_its_cause():
    model = tiny(eos_token_id=EOS)

    def spoil(_, __, inputs, output):
        output.logits[inputs["input_ids"][:, inputs["logits_indices"]] == 0] = math.nan

    model.register_forward_hook(
        lambda *call: spoil(*call) if "logits_indices" in call[2] else None, with_kwargs=True
    )
    requests = [
        ("a", {"params": SamplingParams(allowed_tokens=[*b"xyz"], no_repeat_ngram=1)}),
        ("a", {"params": SamplingParams(forced={0: 65, 1: 0})}),
        ("a", {"params": SamplingParams(forced={1: 65}), "grammar": 'root ::= "bb"'}),
        ("a", {"params": SamplingParams(allowed_tokens=[*b"x"])}),
        ([97], {"eos_token_id": -1}),
    ]
    found = served(model, requests, {"do_sample": True, "suppress_tokens": [0]})
    assert [len(each.generated_tokens) for each in found] == [3, 2, 1, 24, 24]
    for result, cause in zip(found, ["no allowed token", "NaN", "forced token 65"], strict=False):
        assert cause in result.error
        assert result.completion.finish_reason == "error"
    assert [each.error for each in found[3:]] == [None, None]


def test_streams_and_aborts_on_a_running_manager(model):
    with engine(model, max_requests_per_batch=2) as manager:
        manager.start()
        attach(manager, ATOMS)
        attach(manager, ATOMS)
        for params in STAGES[1:4]:  # Each leaves a slot in use.
            options = {"max_new_tokens": 200, "eos_token_id": -1, "streaming": True}
            name = manager.add_request("a", params=params, **options)
            while (first := manager.get_result(timeout=60)).request_id != name:
                pass
            manager.cancel_request(name)
            with manager.pause():  # transformers edits the model's config during its passes.
                assert first.completion.tokens == alone(model, "a", params=params).tokens[:1]
        names = manager.add_requests(PROMPTS[:3], params=PLAIN)
        found = results(manager, names)
    assert_as_alone(model, [(ids, {"params": PLAIN}) for ids in PROMPTS[:3]], found)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"params": {"top_k": 1}}, "params must be SamplingParams"),
        ({"params": SamplingParams(logit_bias={266: 1})}, "logit_bias.*266"),
        ({"params": PLAIN, "temperature": 0.5}, "takes no temperature"),
        ({"params": PLAIN, "max_new_tokens": 0}, "max_new_tokens"),
        ({"params": PLAIN, "index": -1}, "index"),
        ({"params": PLAIN, "n": 2}, "takes no n: it takes .*index"),
        ({"grammar": 'root ::= "a"', "eos_token_id": ["</s>"]}, "eos_token_id must be an integer"),
        ({"grammar": "root ::= other"}, "other"),
    ],
)
def test_a_bad_setting_is_its_callers_error(model, options, cause):
    with engine(model) as manager:
        attach(manager, ATOMS)
        with pytest.raises((TypeError, ValueError), match=cause):
            manager.add_request([1], **options)
        assert manager.input_queue.empty()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"use_async_batching": True}, "async batching"), ({"default_compile_level": 1}, "compiled")],
)
def test_what_cannot_be_served_is_refused_by_name(model, options, cause):
    with engine(model, **options) as manager, pytest.raises(ValueError, match=cause):
        attach(manager, ATOMS)


def test_attach_takes_a_manager(model):
    with pytest.raises(TypeError, match="ContinuousBatchingManager, not LlamaForCausalLM"):
        attach(model, ATOMS)


@pytest.mark.parametrize(
    ("holder", "name"), [(ModelRunner, "_sample"), (ContinuousBatchingManager, "_generation_step")]
)
def test_a_moved_hook_is_named(monkeypatch, holder, name):
    monkeypatch.delattr(holder, name)
    spec = importlib.util.find_spec("atom_fast.engines.transformers")
    with pytest.raises(ImportError, match=rf"has no .*{name}.*tested with transformers 5\."):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_no_engine_is_touched_until_it_is_turned_on():
    script = """
import importlib.metadata, sys, atom_fast.engines.sglang
atom_fast.engines.sglang.register()
assert not {"torch", "transformers", "vllm", "sglang"} & sys.modules.keys()
assert callable(atom_fast.engines.transformers.attach)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
