"""`zero_tensors`: parameters by their torch or GGUF names."""

import re
from typing import Any

import torch
from torch import nn

from atom_fast.interventions._active import Swap
from atom_fast.interventions._anatomy import LAYOUTS, LLAMA_FAMILY, POST_NORM
from atom_fast.interventions._json import hint, shown

_GGUF_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)")
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
# An expert computes act(gate) * up, and act(0) is 0: zeroing either half equals zeroing both.
_EXPERTS = {
    "ffn_gate_exps": "mlp.experts.gate_up_proj",
    "ffn_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_POST_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def zeroed(model: Any, names: tuple[str, ...]) -> list[Swap]:
    """Zeros in each parameter's place, under every name that it is tied to."""
    if not names:
        return []
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stand_ins = {}
    for at, name in enumerate(names):
        where = f"zero_tensors[{at}]"
        found = name if name in parameters else _from_gguf(model.config.model_type, name)
        if found not in parameters:
            raise ValueError(
                f"{where}: the model has no parameter {shown(name)}{hint(name, parameters)}"
            )
        parameter = parameters[found]
        if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.itemsize < 2:
            raise ValueError(f"{where}: {shown(name)} is quantised or offloaded")
        # Gemma's norms multiply by 1 + weight, and its GGUF files store that sum.
        shifted = found != name and "norm" in name and model.config.model_type.startswith("gemma")
        if id(parameter) not in stand_ins:
            filled = torch.full_like(parameter, -1 if shifted else 0)
            stand_ins[id(parameter)] = nn.Parameter(filled, requires_grad=False)
    swaps = []
    for name, parameter in parameters.items():
        if id(parameter) in stand_ins:
            owner, _, attribute = name.rpartition(".")
            swaps.append(Swap(model.get_submodule(owner), attribute, stand_ins[id(parameter)]))
    return swaps


def _from_gguf(kind: str, name: str) -> str | None:
    match = _GGUF_NAME.fullmatch(name)
    if kind not in LLAMA_FAMILY or not match:
        return None
    layer, part, suffix = match.groups()
    if layer is None:
        return f"{_OUTSIDE_LAYERS[part]}.{suffix}" if part in _OUTSIDE_LAYERS else None
    if part in _EXPERTS and suffix == "weight":
        return f"model.layers.{layer}.{_EXPERTS[part]}"
    parts = _IN_A_LAYER
    if LAYOUTS[kind] is POST_NORM:
        parts = parts | _POST_NORMS
    if kind == "phi3":
        parts = parts | {"ffn_up": "mlp.gate_up_proj"}
    return f"model.layers.{layer}.{parts[part]}.{suffix}" if part in parts else None
