"""GRPO on TRL's trainer, with our rollouts, their kept sets, and a sliver of the head.

It teaches SmolLM2 to answer in capitals. It needs `pip install 'trl==1.21.*'`, as it overrides a
private method: TRL's `rollout_func` cannot return kept sets.
"""

import contextlib
import functools
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import FusedCausalLMOutput

from atom_fast import SamplingParams, generate, invariant, kept_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = ("a river", "a planet", "a fruit", "a city", "a bird", "a metal", "a colour", "a tree")


class Trainer(GRPOTrainer):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        score_kept_sets(self.model, self.temperature)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> tuple[Any, Any, Any]:
        # With no seed, each call takes one from torch, which the trainer has seeded.
        filters = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p or 0}
        params = SamplingParams(temperature=self.temperature, **filters)
        made = generate(
            self.model,
            self.processing_class,
            prompt_ids,
            params,
            max_new_tokens=self.max_completion_length,
            logprobs_mode="processed",
            kept=True,
        )
        return [x.tokens for x in made], [x.logprobs for x in made], [x.kept for x in made]


def score_kept_sets(model: Any, temperature: float) -> None:
    """Answers in place of TRL's fused head. Inside `forward`, it is also inside a DDP wrapper."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
    usual, head, config = model.forward, model.get_output_embeddings(), model.config
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)

    @functools.wraps(usual)
    def forward(*args: Any, support_ids: torch.Tensor | None = None, **given: Any) -> Any:
        if support_ids is None:
            return usual(*args, **given)
        trunk = model.base_model(
            given["input_ids"], attention_mask=given["attention_mask"], use_cache=False
        )
        logprobs, entropy = kept_logprobs(
            trunk.last_hidden_state[:, :-1],
            head.weight,
            given["labels"][:, 1:],
            support_ids[:, 1:],
            bias=head.bias,
            temperature=temperature,
            scale=scale,
            softcap=getattr(config, "final_logit_softcapping", None),
        )
        return FusedCausalLMOutput(log_probs=logprobs, entropy=entropy)

    model.forward = forward


def capitals(completions: list[Any], **_: Any) -> list[float]:
    texts = [each[0]["content"] for each in completions]
    return [sum(map(str.isupper, text)) / max(len(text), 1) for text in texts]


def new_trainer(model: Any, tokenizer: Any, folder: str, **changes: Any) -> Trainer:
    settings = {
        **{"temperature": 1.0, "top_k": 512, "top_p": 0.95, "max_completion_length": 16},
        **{"num_generations": 8, "per_device_train_batch_size": 16, "disable_dropout": True},
        **{"learning_rate": 1e-4, "max_steps": 20, "logging_steps": 1, "save_strategy": "no"},
        **{"use_cpu": model.device.type == "cpu", "gradient_checkpointing": False, "bf16": False},
    }
    chats = [[{"role": "user", "content": f"Shout the name of {thing}."}] for thing in THINGS]
    return Trainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=capitals,
        train_dataset=Dataset.from_dict({"prompt": chats}),
        args=GRPOConfig(folder, **settings | changes),
    )


def train(trainer: Trainer) -> list[float]:
    """Returns each step's mean reward."""
    on_cpu = trainer.model.device.type == "cpu"
    with invariant(trainer.model) if on_cpu else contextlib.nullcontext():
        trainer.train()
    return [each["reward"] for each in trainer.state.log_history if "reward" in each]


if __name__ == "__main__":
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with tempfile.TemporaryDirectory() as scratch:
        rewards = train(new_trainer(policy, AutoTokenizer.from_pretrained(MODEL), scratch))
    print("mean rewards:", *(f"{each:.2f}" for each in rewards))
