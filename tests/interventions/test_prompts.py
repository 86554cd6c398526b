"""`steer` and `patch`, which take activations from clean runs of other prompts."""

import pytest
import torch

from atom_fast.interventions import forbids_cache
from tests.interventions.support import (
    IDS,
    applied,
    assert_acts_as,
    assert_close,
    edited_logits,
    greedy,
    ids_of,
    layers_of,
    logits,
    tiny,
)

KINDS = ["gpt2", "llama", "mixtral", "mamba"]
STEER = {"layer": 1, "a": "love", "b": "hatred", "strength": 1.5}


def after_layer(model, index, ids):
    """From transformers' own record, which for Mamba lacks the embeddings."""
    states = model(ids, use_cache=False, output_hidden_states=True).hidden_states
    return states[index + (model.config.model_type != "mamba")]


def direction(model):
    a, b = (after_layer(model, 1, ids_of(text))[0].mean(0) for text in ("love", "hatred"))
    return 1.5 * (a - b)


def test_steer_is_a_bias_on_the_layer():
    twin = tiny("gpt2")
    layers_of(twin)[1].mlp.c_proj.bias += direction(twin)
    assert_acts_as(twin, steer=[STEER])


@pytest.mark.parametrize("kind", KINDS)
def test_steer_shows_in_the_hidden_states(kind):
    model = tiny(kind)
    expected = after_layer(model, 1, IDS) + 2 * direction(model)
    with applied(model, steer=[STEER, STEER]):
        assert_close(after_layer(model, 1, IDS), expected)


def test_clean_runs_see_no_edit_no_outer_edit_and_no_dropout():
    twin, model = tiny("gpt2"), tiny("gpt2").train()
    layers_of(twin)[1].mlp.c_proj.bias += direction(twin)
    del layers_of(twin)[0]
    with applied(model, skip_layers=[0]), applied(model, steer=[STEER], scale_layers=[[0, 3]]):
        assert all(module.training for module in model.modules())
        assert_close(logits(model.eval()), logits(twin))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("source", "everywhere", "count"), [("cat", False, 1), ("cat", True, 3), ("elephants", True, 6)]
)
def test_patch_overwrites_the_end_after_steering(kind, source, everywhere, count):
    model = tiny(kind)
    expected = after_layer(model, 1, IDS) + direction(model)
    expected[:, -count:] = after_layer(model, 1, ids_of(source))[:, -count:]
    patch = {"layer": 1, "source": source, "all_positions": everywhere}
    with applied(model, patch=[patch]), applied(model, steer=[STEER]):
        assert_close(after_layer(model, 1, IDS), expected)


@pytest.mark.parametrize("kind", [*KINDS, "gemma2", "mamba2"])
def test_patching_the_last_layer_gives_the_sources_prediction(kind):
    model = tiny(kind)
    expected = logits(model)
    expected[:, -1] = logits(model, ids_of("cat"))[:, -1]
    assert_close(edited_logits(model, patch=[{"layer": 2, "source": "cat"}]), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_patch_of_a_head(kind):
    model = tiny(kind)
    layer = layers_of(model)[1]
    projection = layer.attn.c_proj if kind == "gpt2" else layer.self_attn.o_proj
    seen = []
    projection.register_forward_hook(
        lambda _, args, out: seen.append(args[0].unflatten(2, (4, -1)))
    )
    logits(model, ids_of("cat"))
    logits(model)
    source, expected = seen[0], seen[1].clone()
    expected[:, :, 2] = 0
    expected[:, -3:, 2] = source[:, :, 2]
    patch = {"layer": 1, "head": 2, "source": "cat", "all_positions": True}
    edited_logits(model, patch=[patch], zero_heads=[[1, 2]])
    assert torch.equal(seen[-1], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("row", [[0, 0, 0, 4, 8, 2], [4, 8, 2, 0, 0, 0]])
def test_patch_respects_each_rows_length(kind, row):
    model = tiny(kind)
    ids = torch.tensor([row, IDS[0].tolist()])
    mask = (ids != 0).long()
    with applied(model, patch=[{"layer": 0, "source": "horse", "all_positions": True}]):
        batch = logits(model, ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).relu())
        assert_close(batch[0, ids[0] != 0], logits(model, torch.tensor([[4, 8, 2]]))[0])
        assert_close(batch[1], logits(model, IDS[:1])[0])


@pytest.mark.parametrize("kind", KINDS)
def test_patch_follows_the_last_position_in_model_generate(kind):
    model = tiny(kind)
    before = model.generation_config.to_dict()
    with applied(model, patch=[{"layer": 0, "source": "cat"}]):
        assert forbids_cache(model)
        out = model.generate(
            IDS, max_new_tokens=4, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        assert torch.equal(out.sequences, greedy(model, IDS, 4))
        assert_close(out.logits[-1], logits(model, out.sequences[:, :-1])[:, -1])
        with pytest.raises(ValueError, match="cannot continue from a cache"):
            model.generate(IDS, max_new_tokens=2, use_cache=True)
    assert not forbids_cache(model)
    assert model.generation_config.to_dict() == before
    assert not torch.allclose(out.logits[0], logits(model)[:, -1], atol=1e-2)


def test_patch_refuses_a_mask_that_hides_the_lengths():
    model = tiny("llama")
    patched = applied(model, patch=[{"layer": 0, "source": "cat"}])
    with patched, pytest.raises(ValueError, match="attention_mask of shape"):
        logits(model, attention_mask=torch.zeros(2, 1, 6, 6))
