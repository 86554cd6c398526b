"""The programs in examples/ run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDED = {"prompt": "Hello", "n": 3, "seed": 7, "presence_penalty": 1, "max_tokens": 6}


@pytest.fixture(autouse=True)
def _own_generator():
    with torch.random.fork_rng(devices=[]):
        yield


@pytest.fixture
def serve():
    return runpy.run_path(str(EXAMPLES / "server.py"))["serve"]


def test_the_server_runs(capsys):
    runpy.run_path(str(EXAMPLES / "server.py"), run_name="__main__")
    seeded, greedy, refused = capsys.readouterr().out.splitlines()
    assert seeded.count("finish_reason") == 3
    assert "top_logprobs" in greedy
    assert "typical_p" in refused


def test_a_seeded_request_has_the_same_distinct_choices_in_any_company(serve):
    (alone,) = serve([SEEDED], rows=1)
    assert len({tuple(choice["tokens"]) for choice in alone["choices"]}) == 3
    others = [{"prompt": "", "max_tokens": length, "seed": -1, "n": None} for length in (2, 9, 4)]
    assert serve([*others, SEEDED], rows=4)[-1] == alone


def test_each_request_gets_the_logprobs_that_it_asked_for(serve):
    greedy = {"prompt": "Hi", "temperature": 0, "max_tokens": 2}
    asked = [{"logprobs": True, "top_logprobs": 3}, {"logprobs": True}, {}]
    three, bare, none = (each["choices"][0] for each in serve([greedy | each for each in asked]))
    for token, entry in zip(three["tokens"], three["logprobs"], strict=True):
        assert len(entry["top_logprobs"]) == 3
        assert entry["top_logprobs"][token] == max(entry["top_logprobs"].values())
        assert entry["top_logprobs"][token] == pytest.approx(entry["logprob"])
        assert entry["logprob"] < 0
    assert [entry["top_logprobs"] for entry in bare["logprobs"]] == [{}, {}]
    assert none["logprobs"] == []


@pytest.mark.parametrize("top", [0, 2])
def test_the_server_reads_either_apis_names(serve, top):
    common = {"prompt": "a", "seed": 1}
    chat = {**common, "logprobs": True, "top_logprobs": top, "max_completion_tokens": 2}
    [first], [second] = serve([chat]), serve([{**common, "logprobs": top, "max_tokens": 2}])
    assert first == second
    assert [len(entry["top_logprobs"]) for entry in first["choices"][0]["logprobs"]] == [top] * 2


def test_the_server_names_what_it_cannot_serve(serve):
    grammar, not_a_dict = serve([{"prompt": "a", "guided_regex": "b+"}, ["a"]])
    assert "guided_regex" in grammar["error"]
    assert "must be a dict" in not_a_dict["error"]


def test_rows_end_and_fail_alone(serve):
    changes = [
        {"allowed_token_ids": [256], "min_tokens": 1},
        {"logit_bias": {"256": 100}, "min_tokens": 2},
        {"allowed_token_ids": [65]},
    ]
    responses = serve([{**SEEDED, "n": 1, **each} for each in changes], rows=2)
    choices = [response["choices"][0] for response in responses]
    found = [(len(choice["tokens"]), choice["finish_reason"]) for choice in choices]
    assert found == [(0, "error"), (3, "stop"), (6, "length")]


@pytest.mark.parametrize(
    "bad", [{"logit_bias": {"257": 1}}, {"n": 0}, {"stop": "."}, {"prompt": 5}], ids=str
)
def test_a_bad_request_gets_an_error_and_the_next_an_answer(serve, bad):
    refused, answered = serve([SEEDED | bad, SEEDED])
    assert next(iter(bad)) in refused["error"]
    assert len(answered["choices"]) == 3


@pytest.fixture(scope="module")
def grpo():
    return runpy.run_path(str(EXAMPLES / "grpo.py"))


def tiny_trainer(grpo, folder, dtype=torch.float32, **settings):
    tokenizer = new_llama()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, "{{ messages[0].content }}"
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny("llama", dtype, vocab_size=len(tokenizer), bos_token_id=None, **ids)
    return grpo["new_trainer"](model, tokenizer, str(folder), disable_tqdm=True, **settings)


@pytest.mark.slow
def test_the_reward_rises_under_grpo(grpo, tmp_path):
    rewards = grpo["train"](tiny_trainer(grpo, tmp_path, learning_rate=0.03, max_steps=25))
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True], ids=["plain", "autocast and checkpoints"])
def test_the_trainer_replays_the_rollout_until_it_updates(grpo, tmp_path, mixed):
    settings = {"bf16": mixed, "gradient_checkpointing": mixed, "temperature": 0.7}
    settings |= {"learning_rate": 0.01, "num_iterations": 2, "max_steps": 2}
    trainer, gaps = tiny_trainer(grpo, tmp_path, torch.bfloat16, **settings), []
    compute_loss = trainer._compute_loss

    def watched(model, inputs):
        def compare(_, __, output):
            sampled, mask = inputs["sampling_per_token_logps"], inputs["completion_mask"].bool()
            ratios = (output.log_probs[:, -sampled.shape[1] :] - sampled).exp()
            gaps.append((ratios - 1)[mask].abs().max().item())

        with model.register_forward_hook(compare):
            return compute_loss(model, inputs)

    trainer._compute_loss = watched
    grpo["train"](trainer)
    assert gaps[0] < 1e-4 < 0.01 < gaps[1]


def test_the_packet_model_learns_resumes_and_writes_its_text(tmp_path, monkeypatch, capsys):
    line = "The ferry left at dusk, with a café on board. "
    (tmp_path / "ferry.txt").write_text(line * 50, encoding="utf-8")
    monkeypatch.setattr("sys.argv", ["next_packet.py", str(tmp_path / "ferry.txt")])
    runpy.run_path(str(EXAMPLES / "next_packet.py"), run_name="__main__")
    losses, resumed, text = capsys.readouterr().out.splitlines()
    first, last = map(float, re.findall(r"\d+\.\d+", losses))
    assert last < first / 4
    assert resumed == "same losses after resuming: True"
    assert "ferry left" in text
