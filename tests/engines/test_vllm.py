"""vLLM itself, on a CPU. `make engine-check` runs these."""

import contextlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs `make engine-check`", allow_module_level=True)

from tests.engines import cases

cases.require_offline()

import openai  # noqa: E402
import vllm  # noqa: E402
from vllm.exceptions import VLLMValidationError  # noqa: E402

PROCESSOR = "atom_fast.engines.vllm:Processor"


@pytest.fixture(scope="module")
def bigram(tmp_path_factory):
    return cases.save_bigram(tmp_path_factory.mktemp("bigram"))


@contextlib.contextmanager
def engine(name, **options):
    small = {"max_model_len": 128, "block_size": 32, "kv_cache_memory_bytes": 1 << 24}
    llm = vllm.LLM(name, dtype="float32", enforce_eager=True, **small, **options)
    yield llm
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="module")
def llm(bigram):
    """Prompts come in chunks, four requests run at a time, and the cache is too small for them."""
    tight = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 8}
    with engine(bigram, logits_processors=[PROCESSOR], disable_log_stats=False, **tight) as llm:
        yield llm


def asking(ours, **ordinary):
    ordinary = {"max_tokens": cases.LENGTH, **ordinary}
    return vllm.SamplingParams(extra_args={"atom_fast": ours}, **ordinary)


def run(llm, params, prompts=None):
    prompts = [{"prompt_token_ids": ids} for ids in prompts or cases.PROMPTS[:1] * len(params)]
    return [out for each in llm.generate(prompts, params, use_tqdm=False) for out in each.outputs]


def preemptions(llm):
    return next(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions")


def test_every_stage_gives_the_tokens_of_generate_through_preemption(llm, bigram):
    params = [asking(ours, seed=i, **ordinary) for i, (ordinary, ours) in enumerate(cases.CASES)]
    before = preemptions(llm)
    found = run(llm, params, cases.PROMPTS)
    assert [list(each.token_ids) for each in found] == cases.expected_tokens(bigram)
    assert preemptions(llm) > before
    assert (params[0].top_k, params[0].extra_args) == (40, {"atom_fast": {}})  # As given.


def test_the_completions_of_n_are_those_of_generate(llm, bigram):
    ordinary = {"max_tokens": 8, **cases.CASES[0][0]}
    found = run(llm, [asking("{}", seed=5, n=3, **ordinary), asking({}, n=2, **ordinary)])
    expected = cases.generated(
        bigram, cases.PROMPTS[0], cases.EXPECTED[0], 5, n=3, max_new_tokens=8
    )
    assert [list(each.token_ids) for each in found[:3]] == [each.tokens for each in expected]
    assert len({tuple(each.token_ids) for each in found}) == 5


def test_vllms_masks_and_logprobs_hold(llm, bigram):
    held = {"allowed_token_ids": [2, 80, 81, 82], "min_tokens": 5, "logit_bias": {2: 20}}
    (found,) = run(llm, [asking({}, seed=1, logprobs=2, **held)])
    params = cases.SamplingParams.from_openai(held)
    (expected,) = cases.generated(bigram, cases.PROMPTS[0], params, 1, logprobs=0)
    assert (list(found.token_ids), len(expected.tokens)) == (expected.tokens, 6)
    reported = [
        each[token].logprob for each, token in zip(found.logprobs, expected.tokens, strict=True)
    ]
    assert reported == pytest.approx(expected.logprobs, abs=1e-4)
    choice = vllm.sampling_params.StructuredOutputsParams(choice=["ferry", "piano"])
    (found,) = run(llm, [asking({"xtc_probability": 0.5}, structured_outputs=choice)])
    assert found.text.strip() in ("ferry", "piano")


def test_other_requests_are_untouched_in_our_old_slots(llm):
    theirs = vllm.SamplingParams(seed=3, max_tokens=8, frequency_penalty=1, top_k=20)
    ours = asking({"allowed_tokens": [9]}, max_tokens=3)
    (alone,) = run(llm, [theirs])
    found = run(llm, [ours, ours, ours, theirs, theirs, ours, theirs])
    expected = [[9] * 3] * 3 + [alone.token_ids] * 2 + [[9] * 3, alone.token_ids]
    assert [list(each.token_ids) for each in found] == expected


def test_an_abort_leaves_nothing_behind(llm, bigram):
    inner, prompt = llm.llm_engine, {"prompt_token_ids": cases.PROMPTS[1]}
    for name in "ab":
        inner.add_request(name, prompt, asking({"allowed_tokens": [9]}))
    while not any(each.outputs[0].token_ids for each in inner.step()):
        pass
    inner.abort_request(["a", "b"])
    found = run(llm, [asking({}, seed=0, max_tokens=6, **cases.CASES[0][0])] * 2)
    assert [list(each.token_ids) for each in found] == [cases.expected_tokens(bigram)[0][:6]] * 2


@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_failed_row_ends_alone_with_its_cause(llm, bigram, logprobs):
    healthy = asking({}, seed=0, max_tokens=8, logprobs=logprobs, **cases.CASES[0][0])
    failing = asking(cases.DEAD_END, ignore_eos=True, logprobs=logprobs)
    failed, other = run(llm, [failing, healthy])
    assert (sorted(failed.token_ids), failed.finish_reason) == ([10, 11, 12], "error")
    assert "no allowed token" in failed.stop_reason
    assert logprobs is None or (len(failed.logprobs), len(other.logprobs)) == (3, 8)
    assert list(other.token_ids) == cases.expected_tokens(bigram)[0][:8]
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize(("ours", "cause"), cases.BAD)
def test_a_bad_setting_is_refused_with_its_cause(llm, ours, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        run(llm, [asking(json.dumps(ours))])
    assert len(run(llm, [asking({}, max_tokens=2)])[0].token_ids) == 2


def test_what_cannot_be_served_is_refused_by_name(bigram):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    options = {"speculative_config": drafts, "logprobs_mode": "processed_logprobs"}
    with engine(bigram, logits_processors=[PROCESSOR], max_num_seqs=2, **options) as llm:
        with pytest.raises(VLLMValidationError, match=r"speculative decoding or .*processed_logp"):
            run(llm, [asking({}, logprobs=1)])
        assert len(run(llm, [vllm.SamplingParams(max_tokens=3)])[0].token_ids) == 3


def test_a_moved_hook_is_named():
    script = """
from vllm.v1.engine.input_processor import InputProcessor
del InputProcessor.process_inputs
import atom_fast.engines.vllm
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "process_inputs: atom_fast's adapter was tested with vllm 0.36.0" in error
    assert "vllm 0.36.0 has no" in error


def test_vllm_serve():
    command = [Path(sys.executable).with_name("vllm"), "serve", cases.SMOL, "--dtype", "float32"]
    command += ["--enforce-eager", "--kv-cache-memory-bytes", str(1 << 28), "--max-num-seqs", "4"]
    command += ["--max-model-len", "512", "--logits-processors", PROCESSOR]
    with cases.server(*command) as client:
        cases.check_server(client, "vllm_xargs")
        check_beams(client.completions.create, prompt="The night ferry")
        check_beams(client.chat.completions.create, messages=[{"role": "user", "content": "Hi"}])


def check_beams(create, **prompt):
    """Beam search is refused with our sampler, and still runs without it."""
    request, beams = {"model": cases.SMOL, "max_tokens": 2, "n": 2}, {"use_beam_search": True}
    with pytest.raises(openai.BadRequestError, match="cannot sample with beam search"):
        create(**request, **prompt, extra_body={**beams, "vllm_xargs": {"atom_fast": "{}"}})
    assert len(create(**request, **prompt, extra_body=beams).choices) == 2
