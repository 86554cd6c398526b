"""SGLang itself, on a CPU. `make engine-check` runs these."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs `make engine-check`", allow_module_level=True)

from tests.engines import cases

cases.require_offline()

import sglang  # noqa: E402
from sglang.srt.runtime_context import get_exec  # noqa: E402

ON = {"ATOM_FAST_SGLANG": "1"}
CPU = {"device": "cpu", "attention_backend": "torch_native", "dtype": "float32"}


@pytest.fixture(scope="module")
def bigram(tmp_path_factory):
    return cases.save_bigram(tmp_path_factory.mktemp("bigram"))


@pytest.fixture(scope="module")
def engine(bigram):
    """Prompts come in chunks, four requests run at a time, and some are retracted."""
    tight = {"max_running_requests": 4, "chunked_prefill_size": 16, "max_total_tokens": 1024}
    with mock.patch.dict(os.environ, ON, SGLANG_TEST_RETRACT="1"):
        engine = sglang.Engine(model_path=bigram, context_length=128, **CPU, **tight)
    yield engine
    engine.shutdown()


def asking(ours, seed=None, **ordinary):
    if "logit_bias" in ordinary:
        ordinary["logit_bias"] = {str(key): bias for key, bias in ordinary["logit_bias"].items()}
    extra = {"custom_params": {"atom_fast": json.dumps(ours)}}
    return {"max_new_tokens": cases.LENGTH, "sampling_seed": seed, **extra, **ordinary}


def run(engine, params, prompts=None, **options):
    prompts = prompts or cases.PROMPTS[:1] * len(params)
    return engine.generate(input_ids=prompts, sampling_params=params, **options)


def tokens(found):
    return [each["output_ids"] for each in found]


def test_every_stage_gives_the_tokens_of_generate_through_retraction(engine, bigram):
    params = [asking(ours, i, **ordinary) for i, (ordinary, ours) in enumerate(cases.CASES)]
    found = run(engine, params, cases.PROMPTS)
    assert tokens(found) == cases.expected_tokens(bigram)
    assert any(each["meta_info"]["num_retractions"] for each in found)


def test_the_completions_of_n_are_those_of_generate(engine, bigram):
    ordinary = {"max_new_tokens": 8, "n": 3, **cases.CASES[0][0]}
    plain = {"custom_params": {"atom_fast": {}}}
    found = tokens(run(engine, [asking({}, 5, **ordinary), {**ordinary, **plain}]))
    expected = cases.generated(
        bigram, cases.PROMPTS[0], cases.EXPECTED[0], 5, n=3, max_new_tokens=8
    )
    assert found[:3] == [each.tokens for each in expected]
    assert len(set(map(tuple, found))) == 6


def test_sglangs_masks_and_logprobs_hold(engine, bigram):
    ours, ordinary = (
        {"allowed_tokens": [2, 80, 81, 82]},
        {"logit_bias": {2: 20}, "temperature": 0.7},
    )
    (found,) = run(engine, [asking(ours, 1, min_new_tokens=5, **ordinary)], return_logprob=True)
    params = cases.SamplingParams(min_tokens=5, **ours, **ordinary)
    (expected,) = cases.generated(bigram, cases.PROMPTS[0], params, 1, logprobs_mode="scaled")
    assert (found["output_ids"], len(expected.tokens)) == (expected.tokens, 6)
    reported = [each[0] for each in found["meta_info"]["output_token_logprobs"]]
    assert reported[-1] == pytest.approx(expected.logprobs[-1], abs=1e-4)
    (found,) = run(engine, [asking({"xtc_probability": 0.5}, regex="ferry|piano")])
    assert found["text"].strip() in ("ferry", "piano")


def test_other_requests_are_untouched_in_our_old_slots(engine):
    # SGLang's own seeded draw needs a kernel that this environment lacks.
    theirs = {"temperature": 0, "max_new_tokens": 8, "frequency_penalty": 2}
    ours = asking({"allowed_tokens": [9]}, max_new_tokens=3)
    (alone,) = tokens(run(engine, [theirs]))
    found = tokens(run(engine, [ours, ours, ours, theirs, theirs, ours, theirs]))
    assert found == [[9] * 3] * 3 + [alone] * 2 + [[9] * 3, alone]


def test_an_abort_leaves_nothing_behind(engine, bigram):
    async def abort_one():
        params = asking({"allowed_tokens": [9]}, max_new_tokens=100)
        chunks = await engine.async_generate(
            input_ids=[1], sampling_params=params, stream=True, rid="doomed"
        )
        await anext(chunks)
        engine.tokenizer_manager.abort_request("doomed")
        return [chunk async for chunk in chunks][-1]["meta_info"]["finish_reason"]["type"]

    assert engine.loop.run_until_complete(asyncio.wait_for(abort_one(), 300)) == "abort"
    found = run(engine, [asking({}, 0, max_new_tokens=6, **cases.CASES[0][0])] * 5)
    assert tokens(found) == [cases.expected_tokens(bigram)[0][:6]] * 5


@pytest.mark.parametrize("options", [{}, {"regex": r"[\x07-\x09]{9}"}], ids=["free", "grammar"])
def test_a_failed_row_ends_alone_with_its_cause(engine, bigram, options):
    async def both():
        healthy = asking({}, 0, max_new_tokens=8, **cases.CASES[0][0])
        calls = [
            engine.async_generate(input_ids=cases.PROMPTS[0], sampling_params=each)
            for each in (asking(cases.DEAD_END, ignore_eos=True, **options), healthy)
        ]
        return await asyncio.gather(*calls, return_exceptions=True)

    failed, other = engine.loop.run_until_complete(both())
    assert "no allowed token" in str(failed)
    assert other["output_ids"] == cases.expected_tokens(bigram)[0][:8]


@pytest.mark.parametrize(("ours", "cause"), cases.BAD)
def test_a_bad_setting_is_refused_with_its_cause(engine, ours, cause):
    with pytest.raises(ValueError, match=cause):
        run(engine, [asking(ours)])
    assert len(tokens(run(engine, [asking({}, max_new_tokens=2)]))[0]) == 2


def test_what_cannot_be_served_is_refused_by_name(engine):
    with pytest.raises(ValueError, match="atom_fast cannot sample with beam search"):
        run(engine, [asking({}, beam_width=2)])
    with pytest.raises(ValueError, match="xtc_probability needs a temperature above 0"):
        run(engine, [asking({"xtc_probability": 0.5}, temperature=0)])
    # No engine starts with these on a CPU, so only its front end gets them.
    with (
        get_exec().kernel.override(sampling_backend="other"),
        get_exec().deterministic.override(rl_on_policy_target="fsdp"),
        mock.patch.dict(os.environ, SGLANG_USE_MLX="1"),
        pytest.raises(ValueError, match="backend 'other' or MLX or rl_on_policy_target"),
    ):
        run(engine, [asking({})])


def plugin_error(script, **variables):
    script = f"{script}\nfrom sglang.srt.plugins import load_plugins\nload_plugins()\n"
    script += "import sys\nassert 'atom_fast.engines._sglang_backend' not in sys.modules"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    return done.stderr if done.returncode else None


def test_it_is_off_until_turned_on_and_then_names_a_moved_hook():
    script = "from sglang.srt.managers.req import Req\ndel Req.update_finish_state"
    assert plugin_error(script) is None
    expected = "sglang 1.0.1 has no sglang.srt.managers.req.Req.update_finish_state: atom_fast's"
    assert expected in plugin_error(script, **ON)


def test_the_server():
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", cases.SMOL]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in CPU.items()]
    command += ["--max-total-tokens", "2048", "--context-length", "512"]
    with mock.patch.dict(os.environ, ON), cases.server(*command) as client:
        cases.check_server(client, "custom_params")
