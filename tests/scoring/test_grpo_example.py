"""The GRPO example, with the models and settings that a reader may put in it."""

import importlib

import pytest
import torch

from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def grpo():
    with torch.random.fork_rng(devices=[]):
        yield importlib.import_module("examples.grpo")


def tiny_trainer(grpo, folder, kind="llama", shape=None, adapter=False, **settings):
    import peft

    tokenizer = new_llama()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, "{{ messages[0].content }}"
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny(kind, vocab_size=len(tokenizer), bos_token_id=None, **ids, **shape or {})
    if adapter:
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return grpo.new_trainer(model, tokenizer, str(folder), disable_tqdm=True, **settings)


def test_the_reward_rises_under_grpo(grpo, tmp_path):
    rewards = grpo.train(tiny_trainer(grpo, tmp_path, learning_rate=0.03, max_steps=25))
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.6


@pytest.mark.parametrize("mixed", [False, True], ids=["plain", "autocast and checkpoints"])
def test_the_trainer_replays_the_rollout_until_it_updates(grpo, tmp_path, mixed):
    settings = {"bf16": mixed, "gradient_checkpointing": mixed, "temperature": 0.7}
    settings |= {"learning_rate": 0.01, "num_iterations": 2, "max_steps": 2}
    trainer, gaps = tiny_trainer(grpo, tmp_path, shape={"dtype": torch.bfloat16}, **settings), []
    compute_loss = trainer._compute_loss

    def watched(model, inputs):
        def compare(_, __, output):
            sampled, mask = inputs["sampling_per_token_logps"], inputs["completion_mask"].bool()
            ratios = (output.log_probs[:, -sampled.shape[1] :] - sampled).exp()
            gaps.append((ratios - 1)[mask].abs().max().item())

        with model.register_forward_hook(compare):
            return compute_loss(model, inputs)

    trainer._compute_loss = watched
    grpo.train(trainer)
    assert gaps[0] < 1e-4 < 0.01 < gaps[1]


def first_step(grpo, folder, **options):
    """Returns TRL's batch, and the largest gap between its log-probabilities and the rollout's."""
    options |= {"max_steps": 1, "max_completion_length": 4, "num_iterations": 2}
    trainer = tiny_trainer(grpo, folder, temperature=0.7, **options)
    compute_loss, batches = trainer._compute_loss, []
    trainer._compute_loss = lambda model, batch: batches.append(batch) or compute_loss(model, batch)
    grpo.train(trainer)
    (batch,) = batches
    gaps = batch["old_per_token_logps"] - batch["sampling_per_token_logps"]
    return batch, gaps[batch["completion_mask"].bool()].abs().max()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"kind": "phi"}, id="bias"),
        pytest.param({"kind": "gemma2"}, id="softcap"),
        pytest.param({"kind": "granite", "shape": {"logits_scaling": 4.0}}, id="scale"),
        pytest.param({"kind": "gpt2"}, id="dropout"),
        pytest.param({"adapter": True}, id="LoRA"),
    ],
)
def test_other_models_are_replayed(grpo, tmp_path, options):
    _, gap = first_step(grpo, tmp_path, **options)
    assert gap < 1e-4


def test_min_p_reaches_the_rollout(grpo, tmp_path):
    batch, _ = first_step(grpo, tmp_path, min_p=1.0)
    assert torch.all((batch["sampling_mask"] != -1).sum(-1) <= 1)
