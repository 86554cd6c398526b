"""Tiny models whose sizes leave a tail after every width of vector."""

import torch
import transformers

SHAPE = {
    "vocab_size": 266,
    "hidden_size": 40,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 257,
    "eos_token_id": None,
    "pad_token_id": 256,
    "initializer_range": 0.2,
}
WINDOW = {"sliding_window": 5}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 12, **WINDOW}
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": WINDOW,
    "qwen2": {},
    "qwen3": {"head_dim": 12},
    "gemma": {"head_dim": 12},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {"partial_rotary_factor": 0.4, "qk_layernorm": True},
    "phi3": {"partial_rotary_factor": 0.6},
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.4},
    "olmo2": {},
    "opt": {"ffn_dim": 200, "word_embed_proj_dim": 40},
}


def tiny(kind="llama", dtype=torch.float32, attention=None, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | FAMILIES.get(kind, {}) | changes)
    attention = attention or ("eager" if kind == "gemma2" else None)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, dtype=dtype
    )
    with torch.no_grad():
        for each in model.parameters():
            if each.ndim == 1:  # Norms and biases start out as ones and zeros.
                each += torch.randn(each.shape) * 0.2
    return model.eval()


def some_ids(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
