"""The programs in examples/ run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest
import torch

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


def test_the_policy_learns(capsys):
    runpy.run_path(str(EXAMPLES / "rollout.py"), run_name="__main__")
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.8


def test_the_trainer_recomputes_what_the_sampler_reported():
    example = runpy.run_path(str(EXAMPLES / "rollout.py"))
    torch.manual_seed(0)
    policy = example["Policy"]()
    rollouts = example["roll_out"](policy, 0)
    assert (rollouts.targets == example["IGNORED"]).any()
    optimizer = torch.optim.SGD(policy.parameters(), lr=1)
    before, after = (example["train_step"](policy, optimizer, rollouts) for _ in range(2))
    assert (before - 1).abs().max() < 1e-5 < (after - 1).abs().max()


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
