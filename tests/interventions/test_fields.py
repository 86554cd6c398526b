"""Each field that a change of weights can imitate, against a copy with that change."""

import pytest
import torch
from torch import nn

from atom_fast.interventions._anatomy import LAYOUTS
from tests.interventions.support import (
    CONFIGS,
    DENSE,
    IDS,
    applied,
    assert_acts_as,
    assert_close,
    edited_logits,
    greedy,
    layers_of,
    logits,
    tiny,
)

MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe"]
MAIN = ["gpt2", "llama", "mixtral", "mamba"]


def blocks_of(kind):
    if kind.startswith("mamba"):
        return ["ssm"]
    return ["attention", "moe" if kind in MIXTURES else "ffn"]


def scale_block(model, index, block, factor):
    kind, layer = model.config.model_type, layers_of(model)[index]
    if kind in ("gemma2", "gemma3_text"):
        after = "attention" if block == "attention" else "feedforward"
        weight = getattr(layer, f"post_{after}_layernorm").weight
        weight.copy_((1 + weight) * factor - 1)
        return
    ends = ("c_proj", "o_proj", "down_proj", "out_proj")
    for name, parameter in layer.named_parameters():
        if any(end in name for end in ends) and ("mlp" in name) == (block in ("ffn", "moe")):
            parameter *= factor


def test_every_supported_architecture_is_tested():
    assert set(CONFIGS) == set(LAYOUTS)


@pytest.mark.parametrize(("kind", "block"), [(k, b) for k in CONFIGS for b in blocks_of(k)])
def test_blocks(kind, block):
    twin = tiny(kind)
    scale_block(twin, 1, block, -1.5)
    assert_acts_as(twin, scale_blocks=[[1, block, 3], [1, block, -0.5]])
    scale_block(twin, 2, block, 0)
    assert_acts_as(twin, scale_blocks=[[1, block, -1.5]], zero_blocks=[[2, block]])


@pytest.mark.parametrize("kind", [*MAIN, "gemma2"])
def test_scale_layers_scales_each_block(kind):
    twin = tiny(kind)
    for block in blocks_of(kind):
        scale_block(twin, 1, block, 0.25)
    assert_acts_as(twin, scale_layers=[[1, 0.25]])


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("index", [0, 2])
def test_a_skipped_layer_is_as_if_absent_with_a_cache_too(kind, index):
    twin = tiny(kind)
    del layers_of(twin)[index]
    assert_acts_as(twin, skip_layers=[index])
    model = tiny(kind)
    with applied(model, skip_layers=[index]):
        out = model.generate(
            IDS, max_new_tokens=3, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
    assert torch.equal(out.sequences, greedy(twin, IDS, 3))
    assert_close(out.logits[-1], logits(twin, out.sequences[:, :-1])[:, -1])


@pytest.mark.parametrize("kind", ["gpt2", *DENSE, *MIXTURES])
def test_heads(kind):
    twin = tiny(kind)
    layer = layers_of(twin)[1]
    rows = layer.attn.c_proj.weight if kind == "gpt2" else layer.self_attn.o_proj.weight.T
    heads = rows.chunk(4)
    heads[3].zero_()
    heads[0].mul_(-2)
    assert_acts_as(twin, zero_heads=[[1, 3]], scale_heads=[[1, 0, -2], [1, 3, 5]])


@pytest.mark.parametrize("kind", ["gpt2", *DENSE, "qwen3_moe"])
def test_neurons(kind):
    twin = tiny(kind)
    mlp = layers_of(twin)[0].mlp
    rows = mlp.c_proj.weight if kind == "gpt2" else mlp.down_proj.weight.T
    rows[20:] = 0
    rows[2:6] *= 2
    rows[5:9] *= -3
    assert_acts_as(twin, zero_neurons=[[0, 20, 23]], scale_neurons=[[0, 2, 5, 2], [0, 5, 8, -3]])


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts(kind, implementation):
    model, twin = tiny(kind), tiny(kind)
    model.set_experts_implementation(implementation)
    down = layers_of(twin)[1].mlp.experts.down_proj
    down[0] = 0
    down[3] *= 2.5
    assert not torch.allclose(logits(twin), logits(model), atol=1e-2)
    actual = edited_logits(model, zero_experts=[[1, 0]], scale_experts=[[1, 3, 2.5]])
    assert_close(actual, logits(twin))


@pytest.mark.parametrize(
    ("kind", "name", "torch_name"),
    [
        ("gpt2", "transformer.h.1.attn.c_attn.bias", None),
        ("gpt2", "transformer.wte.weight", None),
        ("gpt2", "lm_head.weight", "transformer.wte.weight"),
        ("mamba", "backbone.layers.1.mixer.D", None),
        ("olmo", "model.layers.0.mlp.up_proj.weight", None),
        ("llama", "token_embd.weight", "model.embed_tokens.weight"),
        ("llama", "output.weight", "lm_head.weight"),
        ("llama", "output_norm.weight", "model.norm.weight"),
        ("llama", "blk.1.attn_norm.weight", "model.layers.1.input_layernorm.weight"),
        ("llama", "blk.1.attn_q.weight", "model.layers.1.self_attn.q_proj.weight"),
        ("llama", "blk.1.attn_output.weight", "model.layers.1.self_attn.o_proj.weight"),
        ("llama", "blk.2.ffn_norm.weight", "model.layers.2.post_attention_layernorm.weight"),
        ("llama", "blk.2.ffn_gate.weight", "model.layers.2.mlp.gate_proj.weight"),
        ("llama", "blk.0.ffn_down.weight", "model.layers.0.mlp.down_proj.weight"),
        ("qwen2", "blk.1.attn_v.bias", "model.layers.1.self_attn.v_proj.bias"),
        ("qwen3", "blk.1.attn_k_norm.weight", "model.layers.1.self_attn.k_norm.weight"),
        ("phi3", "blk.1.ffn_up.weight", "model.layers.1.mlp.gate_up_proj.weight"),
        ("mixtral", "blk.1.ffn_gate_inp.weight", "model.layers.1.mlp.gate.weight"),
        ("mixtral", "blk.1.ffn_down_exps.weight", "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_tensors(kind, name, torch_name):
    twin = tiny(kind)
    twin.get_parameter(torch_name or name).zero_()
    assert_acts_as(twin, zero_tensors=[name])


@pytest.mark.parametrize(("half", "name"), [(0, "gate"), (1, "up")])
def test_half_of_the_fused_experts(half, name):
    twin = tiny("mixtral")
    layers_of(twin)[1].mlp.experts.gate_up_proj.chunk(2, dim=1)[half].zero_()
    assert_acts_as(twin, zero_tensors=[f"blk.1.ffn_{name}_exps.weight"])


@pytest.mark.parametrize("name", ["ffn_norm", "post_ffw_norm"])
def test_a_zeroed_gguf_norm_of_gemma_lets_nothing_through(name):
    twin = tiny("gemma2")
    layers_of(twin)[1].mlp.down_proj.weight.zero_()
    assert_acts_as(twin, zero_tensors=[f"blk.1.{name}.weight"])


@pytest.mark.parametrize("kind", [*MAIN, "gemma"])
def test_embed_edits_read_the_original_table_and_spare_the_head(kind):
    twin = tiny(kind)
    table = twin.get_input_embeddings()
    original = table.weight
    table.weight = nn.Parameter(original.clone(), requires_grad=False)
    table.weight[9] = original[3] * -6
    table.weight[3] = original[9]
    table.weight[5] = 0
    edits = [
        {"token": 9, "scale": 2},
        {"token": 9, "replace_with": 50},
        {"token": 3, "replace_with": 9},
        {"token": 9, "replace_with": 3, "scale": -3},
        {"token": 5, "scale": 0},
    ]
    assert_acts_as(twin, embed_edits=edits)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mamba", "olmo"])
@pytest.mark.parametrize("return_dict", [True, False])
def test_logit_edits(kind, return_dict):
    model = tiny(kind)
    expected = logits(model)
    expected[..., 9] += 1.5
    expected[..., 10:13] = -torch.inf
    with applied(model, mask_tokens=[[10, 12]], logit_bias=[[9, 2], [9, -0.5], [11, 99]]):
        assert_close(model(IDS, return_dict=return_dict)[0], expected)
        loss, scores = model(IDS, labels=IDS, return_dict=return_dict)[:2]
    assert_close(scores, expected)
    assert_close(loss, nn.functional.cross_entropy(expected[:, :-1].mT, IDS[:, 1:]))


def test_zero_clears_a_head_that_overflowed():
    model, twin = tiny("gpt2"), tiny("gpt2")
    layers_of(model)[1].attn.c_attn.bias[-4:] = torch.inf
    layers_of(twin)[1].attn.c_proj.weight[-4:] = 0
    assert_close(edited_logits(model, zero_heads=[[1, 3]]), logits(twin))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_bfloat16(kind):
    model, twin = tiny(kind).bfloat16(), tiny(kind).bfloat16()
    scale_block(twin, 1, "attention", 0.5)
    expected = logits(twin).float()
    expected[..., 4] += 1e-3
    actual = edited_logits(model, scale_blocks=[[1, "attention", 0.5]], logit_bias=[[4, 1e-3]])
    assert torch.equal(actual, expected)
