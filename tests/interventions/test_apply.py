"""Entering, leaving, nesting and refusing."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from atom_fast import AtomTokenizer, Intervention, SamplingParams
from atom_fast._adapters.models import last_logits
from tests.interventions.support import (
    IDS,
    Letters,
    applied,
    assert_close,
    edited_logits,
    logits,
    tiny,
)

MANY = {
    "skip_layers": [0],
    "scale_layers": [[1, 0.5]],
    "zero_heads": [[1, 1]],
    "zero_tensors": ["transformer.h.2.mlp.c_fc.bias"],
    "embed_edits": [{"token": 9, "replace_with": 3, "scale": 2}],
    "steer": [{"layer": 1, "a": "up", "b": "down", "strength": 1}],
    "patch": [{"layer": 1, "source": "cat"}],
    "mask_tokens": [[1, 2]],
    "logit_bias": [[7, 1]],
}


def state_of(model):
    hooks = [(list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()]
    named = model.named_parameters(remove_duplicate=False)
    weights = [(name, id(weight), weight.tolist()) for name, weight in named]
    return hooks, sorted(vars(model)), weights, model.generation_config.to_dict()


def test_an_error_in_the_block_undoes_everything():
    model = tiny("gpt2")
    before = state_of(model)
    with pytest.raises(IndexError), applied(model, **MANY | {"zero_tensors": ["lm_head.weight"]}):
        logits(model, IDS + 1000)
    assert state_of(model) == before


def test_a_failed_inner_block_leaves_the_outer_one_in_force():
    model = tiny("gpt2")
    with applied(model, **MANY):
        expected = logits(model)
        bad = applied(model, skip_layers=[1], patch=[{"layer": 3, "source": "a"}])
        with pytest.raises(ValueError, match="layer 3"), bad:
            pass
        assert torch.equal(logits(model), expected)


def test_nested_blocks_are_their_merge_and_may_end_in_any_order():
    model = tiny("gpt2")
    before = state_of(model)
    more = MANY | {
        "skip_layers": [],
        "embed_edits": [{"token": 9, "replace_with": 5}, {"token": 3, "replace_with": 9}],
        "patch": [{"layer": 1, "source": "dog"}],
    }
    with Intervention(**MANY).merge(Intervention(**more)).apply(model, Letters()):
        merged = logits(model)
    alone = edited_logits(model, **more)
    outer = applied(model, **MANY)
    outer.__enter__()
    with applied(model, **more):
        assert_close(logits(model), merged)
        outer.__exit__(None, None, None)
        assert torch.equal(logits(model), alone)
    assert state_of(model) == before


def test_prepared_edits_hold_only_while_active_and_leave_the_logits_to_the_sampler():
    model = tiny("gpt2")
    before = state_of(model)
    expected = edited_logits(model, **MANY | {"mask_tokens": [], "logit_bias": []})
    with torch.inference_mode():
        prepared = Intervention(**MANY)._prepare(model, Letters())
    for _ in range(2):
        assert state_of(model) == before
        with prepared.active():
            assert torch.equal(logits(model), expected)


def test_a_direct_call_of_forward_is_edited():
    model = tiny("gpt2")
    with applied(model, **MANY):
        found = model.forward(IDS).logits
        assert torch.equal(found, logits(model))
        assert last_logits(model, [1, 2]).isfinite().all()
    assert found[..., 1:3].isneginf().all()
    trunk = model.transformer
    with applied(trunk, embed_edits=[{"token": 1}]), pytest.raises(ValueError, match="input_ids"):
        trunk.forward(inputs_embeds=trunk.wte(IDS))


def test_what_would_outlast_the_block_is_refused(tmp_path):
    model = tiny("gpt2")
    before, weights = state_of(model), model.state_dict()
    for action in (
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(model),
        lambda: model.save_pretrained(tmp_path),
        lambda: model.state_dict(),
        lambda: model.load_state_dict(weights),
        lambda: model.to(torch.float64),
    ):
        with applied(model, **MANY), pytest.raises(ValueError, match="outside the block"):
            action()
    assert state_of(model) == before
    assert not list(tmp_path.iterdir())


def test_a_patch_keeps_its_padding_while_another_thread_runs():
    model, mask = tiny("gpt2"), torch.ones_like(IDS)
    mask[:, -2:] = 0

    def interrupt(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(logits, model).result()

    with applied(model, patch=MANY["patch"]):
        expected = logits(model, attention_mask=mask)
        handle = model.transformer.h[0].register_forward_hook(interrupt)
        assert torch.equal(logits(model, attention_mask=mask), expected)


def test_gradients_pass_through():
    model = tiny("gpt2").requires_grad_()
    with applied(model, **MANY):
        model(IDS, labels=IDS).loss.backward()
    heads = model.transformer.h[1].attn.c_proj.weight.grad.chunk(4)
    assert [bool(head.any()) for head in heads] == [True, False, True, True]


def test_logit_edits_join_a_rows_parameters():
    edits = Intervention(mask_tokens=[[4, 6]], logit_bias=[[1, 2], [1, 0.5], [2, 1], [3, 1]])
    kept = {"top_k": 3, "allowed_tokens": [1, 5], "dialect": "vllm"}
    params = SamplingParams(**kept, mask_ranges=[(0, 0)], logit_bias={1: 1, 2: -torch.inf})
    assert edits._sampling_params(params, 7) == SamplingParams(
        **kept, mask_ranges=[(0, 0), (4, 6)], logit_bias={1: 3.5, 2: -torch.inf, 3: 1}
    )
    with pytest.raises(ValueError, match=r"mask_tokens\[0\]: token 6 is out of range"):
        edits._sampling_params(params, 6)


@pytest.mark.parametrize(
    ("kind", "field", "item", "message"),
    [
        ("gpt2", "skip_layers", 3, "layer 3 is out of range (0 to 2)"),
        ("gpt2", "scale_layers", [3, 1], "layer 3 is out of range"),
        ("gpt2", "zero_blocks", [0, "moe"], "no 'moe' block, only 'attention' and 'ffn'"),
        ("gpt2", "scale_blocks", [0, "ssm", 1], "no 'ssm' block"),
        ("mixtral", "zero_blocks", [0, "ffn"], "no 'ffn' block"),
        ("mixtral", "zero_neurons", [0, 0, 1], "no 'ffn' block"),
        ("mixtral", "zero_experts", [0, 4], "expert 4 is out of range (0 to 3)"),
        ("qwen3_moe", "scale_experts", [0, 0, 2], "layer 0 has no 'moe' block"),
        ("mamba", "zero_heads", [0, 0], "no 'attention' block, only 'ssm'"),
        ("mamba", "patch", {"layer": 0, "head": 0, "source": "a"}, "no 'attention' block"),
        ("llama", "scale_heads", [0, 4, 2], "head 4 is out of range (0 to 3)"),
        ("llama", "zero_neurons", [0, 0, 24], "neuron 24 is out of range (0 to 23)"),
        ("llama", "zero_tensors", "blk.3.attn_q.weight", "no parameter 'blk.3.attn_q.weight'"),
        ("llama", "zero_tensors", "model.norm\n", r"norm\n'; did you mean 'model.norm.weight'?"),
        ("gpt2", "zero_tensors", "output.weight", "no parameter 'output.weight'"),
        ("gpt2", "embed_edits", {"token": 64}, "token 64 is out of range"),
        ("gpt2", "embed_edits", {"token": 1, "replace_with": 64}, "replace_with 64 is out"),
        ("gpt2", "mask_tokens", [0, 64], "token 64 is out of range"),
        ("gpt2", "logit_bias", [64, 1], "token 64 is out of range"),
        ("gpt2", "steer", {"layer": 0, "a": "a", "b": "", "strength": 1}, "b: the prompt ''"),
        ("gpt2", "patch", {"layer": 0, "source": "a" * 33}, "33 tokens, and the model takes 32"),
        ("gpt2", "patch", {"layer": 0, "source": "é"}, "source: token 137 is out of range"),
        ("olmo", "skip_layers", 0, "the architecture 'olmo' is not supported"),
    ],
)
def test_what_the_model_lacks_is_named(kind, field, item, message):
    pattern = rf"^{field}\[0\]: .*{re.escape(message)}"
    with pytest.raises(ValueError, match=pattern), applied(tiny(kind), **{field: [item]}):
        pass


def test_embed_edits_refuse_inputs_embeds_and_the_rest_take_them():
    model = tiny("gpt2")
    embeds = model.transformer.wte(IDS)
    with applied(model, **MANY), pytest.raises(ValueError, match="embed_edits needs input_ids"):
        model(inputs_embeds=embeds)
    with applied(model, **MANY | {"embed_edits": []}):
        assert torch.equal(model(inputs_embeds=embeds).logits, logits(model))


def test_prompts_need_a_tokenizer():
    with pytest.raises(ValueError, match="needs the tokenizer"):
        Intervention(**MANY).apply(tiny("gpt2")).__enter__()


def test_an_atom_prompt_is_left_open():
    model, tokenizer = tiny("gpt2"), AtomTokenizer()
    model.resize_token_embeddings(266, mean_resizing=False)
    expected = logits(model, torch.tensor([tokenizer.encode_open("cat")[0]]))[0, -1]
    with Intervention(patch=[{"layer": 2, "source": "cat"}]).apply(model, tokenizer):
        assert_close(logits(model)[0, -1], expected)


def test_models_that_would_bypass_the_hooks_are_refused():
    model = tiny("gpt2")
    with pytest.raises(TypeError, match="not OptimizedModule"):
        edited_logits(torch.compile(model, backend="eager"), mask_tokens=[[0, 0]])
    with pytest.raises(ValueError, match="GPT2Model has no logits"):
        edited_logits(model.transformer, mask_tokens=[[0, 0]])
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.raises(ValueError, match="compiled model"):
        edited_logits(model, skip_layers=[0])
