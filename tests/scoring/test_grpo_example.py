"""The GRPO example, with the models and settings that a reader may put in it."""

import pytest
import torch

from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

pytestmark = pytest.mark.slow


def first_step(folder, kind="llama", shape=None, adapter=False, **settings):
    """Returns TRL's batch, and the largest gap between its log-probabilities and the rollout's."""
    import peft

    from examples import grpo

    tokenizer = new_llama()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, "{{ messages[0].content }}"
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny(kind, vocab_size=len(tokenizer), bos_token_id=None, **ids, **shape or {})
    if adapter:
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    settings |= {"max_steps": 1, "max_completion_length": 4, "num_iterations": 2}
    trainer = grpo.new_trainer(model, tokenizer, str(folder), temperature=0.7, **settings)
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
def test_other_models_are_replayed(tmp_path, options):
    _, gap = first_step(tmp_path, **options)
    assert gap < 1e-4


def test_min_p_reaches_the_rollout(tmp_path):
    batch, _ = first_step(tmp_path, min_p=1.0)
    assert torch.all((batch["sampling_mask"] != -1).sum(-1) <= 1)
