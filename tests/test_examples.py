"""The programs in examples/ run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _own_generator():
    with torch.random.fork_rng(devices=[]):
        yield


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
