"""Tiny random models, and ways to look inside them that share no code with the interventions."""

import copy
import functools
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from atom_fast import Intervention

VOCAB = 64
IDS = torch.tensor([[5, 9, 3, 17, 9, 40], [7, 3, 3, 22, 61, 5]])

_COMMON = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
# Four query heads of width 6 share two key heads, and 4 x 6 is not the hidden size.
_LLAMA = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 32,
}
_QWEN_MOE = {**_LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_MAMBA = {"hidden_size": 16, "num_hidden_layers": 3, "state_size": 4}
DENSE = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text"]
CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 3, "n_head": 4, "n_inner": 24, "n_positions": 32},
    **dict.fromkeys(DENSE, _LLAMA),
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "qwen2_moe": {**_QWEN_MOE, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {**_QWEN_MOE, "mlp_only_layers": [0]},
    "mamba": _MAMBA,
    "mamba2": {**_MAMBA, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
}


class Letters:
    """A tokenizer: a is 1, b is 2."""

    def encode(self, text, verbose=True):
        return [ord(letter) - 96 for letter in text]


def ids_of(text):
    return torch.tensor([Letters().encode(text)])


@functools.cache
def _built(kind):
    config = AutoConfig.for_model(kind, **_COMMON, **CONFIGS.get(kind, _LLAMA))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        # Fresh biases are zero and fresh blocks nearly silent, which would hide mistakes.
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def tiny(kind):
    return copy.deepcopy(_built(kind))


def layers_of(model):
    return model.transformer.h if model.config.model_type == "gpt2" else model.base_model.layers


def applied(model, **fields):
    return Intervention.from_json(json.dumps(fields)).apply(model, Letters())


def logits(model, ids=IDS, **options):
    return model(ids, use_cache=False, **options).logits


def edited_logits(model, ids=IDS, **fields):
    with applied(model, **fields):
        return logits(model, ids)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def assert_acts_as(twin, **fields):
    """The fields turn a fresh model into `twin`, which differs from it, and then turn it back."""
    model = tiny(twin.config.model_type)
    clean, expected = logits(model), logits(twin)
    assert (clean - expected).abs().max() > 5e-3
    assert_close(edited_logits(model, **fields), expected)
    assert torch.equal(logits(model), clean)


def greedy(model, ids, steps):
    """With no cache."""
    for _ in range(steps):
        ids = torch.cat([ids, logits(model, ids)[:, -1:].argmax(-1)], dim=1)
    return ids
