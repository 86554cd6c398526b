"""A token's logits have the same bits in any pass, and the model stays the user's."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers

from atom_fast import AtomTokenizer, Intervention, OutputHead, _native, invariant, new_tokens, score
from atom_fast._adapters.models import forward_arguments
from atom_fast.invariance import is_invariant
from atom_fast.invariance._layers import _Layer
from tests.grammar.tokenizing import new_llama
from tests.invariance.models import FAMILIES, SHAPE, some_ids, tiny

IDS = some_ids(3, 41)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@torch.no_grad()
def logits(model, ids=IDS, **options):
    return model(ids, **options).logits


@torch.no_grad()
def assert_invariant(model):
    whole = logits(model)
    assert whole.dtype == torch.float32
    assert whole.std() > 0.1
    assert torch.equal(logits(model, IDS[1:2, :17]), whole[1:2, :17])

    mask = torch.ones(3, 48, dtype=torch.int64)
    mask[0, :7] = mask[1, -7:] = mask[2, 9:16] = 0
    padded = torch.zeros_like(mask).masked_scatter(mask.bool(), IDS)
    assert torch.equal(logits(model, padded, attention_mask=mask)[mask.bool()], whole.flatten(0, 1))

    cache, start = transformers.DynamicCache(config=model.config), 0
    name = "cache" if "cache" in forward_arguments(model) else "past_key_values"
    for count in (30, 1, 1, 6, 3):
        found = logits(model, IDS[:, start : start + count], use_cache=True, **{name: cache})
        assert torch.equal(found, whole[:, start : start + count])
        start += count
    return whole


def with_lora(model, **options):
    options = {"target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM", **options)).eval()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_invariant_and_as_close_to_float64(kind, dtype):
    # A window counts the holes in a row, and so differs with them.
    model = tiny(
        kind, dtype, **{"sliding_window": 64} if "sliding_window" in FAMILIES[kind] else {}
    )
    exact, before = logits(copy.deepcopy(model).double()), logits(model)
    with invariant(model):
        ours = assert_invariant(model)
    # In 16 bits most of the error is shared: it is that of rounding between operations.
    assert (ours - exact).norm() <= 1.05 * (before - exact).norm()
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
def test_sliding_windows(kind, attention):
    model = tiny(kind, attention=attention)
    before = logits(model)
    with invariant(model):
        whole = logits(model)
        found = model.generate(
            torch.cat([IDS[:, :4], IDS[:, :9]], 1),
            attention_mask=(torch.arange(13) >= 4).long().expand(3, -1),
            max_new_tokens=9,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert torch.equal(
            logits(model, found.sequences[:, 4:-1])[:, 8:], torch.stack(found.logits, 1)
        )
    torch.testing.assert_close(whole, before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_threads_and_instruction_sets_change_nothing(isa, kind):
    model, threads = tiny(kind, hidden_size=256), torch.get_num_threads()
    with invariant(model):
        try:
            torch.set_num_threads(3)
            found = logits(model)
            torch.set_num_threads(1)
            _native.set_isa(_native.available_isas()[-1])
            assert torch.equal(logits(model), found)
        finally:
            torch.set_num_threads(threads)


def test_sdpa_stays_without_a_cap():
    try:
        model = tiny("gemma2", attention="sdpa")
    except ValueError:
        pytest.skip("this release of transformers has no sdpa for a capped model")
    before = logits(model)
    with invariant(model):
        torch.testing.assert_close(logits(model), before, atol=1e-4, rtol=0)


def test_the_rotary_embedding_of_a_vision_tower_is_left_alone():
    class VisionRotaryEmbedding(torch.nn.Module):
        def forward(self, length):
            return length

    model = tiny()
    model.tower = VisionRotaryEmbedding()
    with invariant(model):
        assert model.tower(3) == 3


def test_gemma_3_with_its_vision_tower():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
    text = SHAPE | FAMILIES["gemma3_text"] | {"sliding_window": 64}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    before, state = logits(model), state_of(model)
    with invariant(model):
        torch.testing.assert_close(assert_invariant(model), before, atol=1e-3, rtol=0)
    assert state_of(model) == state


def test_models_that_share_modules_are_not_patched_twice():
    model = tiny()
    twin = copy.copy(model)
    with invariant(model), pytest.raises(ValueError, match="shares modules"):
        invariant(twin)


def test_a_static_cache_and_beams():
    model, options = tiny(), {"max_new_tokens": 5, "return_dict_in_generate": True}
    beams = model.generate(IDS, num_beams=3, **options).sequences
    with invariant(model):
        assert torch.equal(model.generate(IDS, num_beams=3, **options).sequences, beams)
        found = model.generate(IDS, cache_implementation="static", output_logits=True, **options)
        assert torch.equal(logits(model, found.sequences)[:, 40:-1], torch.stack(found.logits, 1))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi", "gpt2"])
def test_the_logits_are_the_output_heads(kind):
    model = tiny(kind, torch.bfloat16)
    with invariant(model), torch.no_grad():
        head, hidden = OutputHead.from_model(model), model.base_model(IDS).last_hidden_state
        table = head._table.current()
        found = logits(model)
        assert type(found) is torch.Tensor
        assert torch.equal(found.flatten(0, 1), head.logits(hidden.flatten(0, 1)))
        assert head._table.current() is table is not None


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_whole_layers_run_unless_something_watches_their_parts(kind, monkeypatch):
    model, runs, seen = tiny(kind, torch.bfloat16), [], []
    run = _Layer._run
    with invariant(model):
        monkeypatch.setattr(_Layer, "_run", lambda *args: runs.append(1) or run(*args))
        whole = logits(model)
        assert len(runs) == 2
        with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1)):
            assert torch.equal(logits(model), whole)
        assert (len(runs), len(seen)) == (3, 1)
        model.model.layers[1].mlp.forward = torch.zeros_like
        assert not torch.equal(logits(model), whole)


@pytest.mark.parametrize("is_on_class", [False, True])
def test_a_forward_that_changes_nothing_on_entry_still_runs(is_on_class, monkeypatch):
    model, gain = tiny(), 1.0
    mlp = model.model.layers[0].mlp
    owner = type(mlp) if is_on_class else mlp
    forward = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *args: forward(*args) * gain)
    with invariant(model):
        gain = 0.0
        found = logits(model)
    torch.testing.assert_close(found, logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_gradients_are_torchs_and_the_logits_are_the_rollouts(kind):
    model = tiny(kind)
    expected = torch.autograd.grad(model(IDS, labels=IDS).loss, list(model.parameters()))
    with invariant(model):
        output = model(IDS, labels=IDS)
        assert torch.equal(output.logits, logits(model))
        found = torch.autograd.grad(output.loss, list(model.parameters()))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_training_under_autocast_with_checkpoints(dtype, reentrant):
    model = tiny("qwen3", dtype).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with invariant(model):
        rollout = logits(model)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(IDS, labels=IDS, use_cache=False)
        output.loss.backward()
        assert torch.equal(output.logits, rollout)
        assert all(each.grad.any() for each in model.parameters())
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert model(IDS, labels=IDS, use_cache=False).loss < output.loss


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("comes_first", [True, False])
def test_lora(kind, comes_first):
    model = tiny(kind, torch.bfloat16)
    with invariant(model):
        base = logits(model)
    adapted = with_lora(model) if comes_first else None
    with invariant(adapted or model):
        adapted = adapted or with_lora(model)
        ours = assert_invariant(adapted)
        assert (ours - base).std() > 0.1
        output = adapted(IDS, labels=IDS)
        output.loss.backward()
        assert torch.equal(output.logits, ours)
        assert all(each.grad.any() for each in adapted.parameters() if each.requires_grad)
        with adapted.disable_adapter():
            assert torch.equal(logits(adapted), base)
        assert_invariant(adapted.merge_and_unload())
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_a_head_that_peft_has_wrapped(kind, option):
    model = tiny(kind, torch.bfloat16, **{"sliding_window": 64} if kind == "gemma2" else {})
    model = with_lora(model, **{option: ["lm_head"]})
    with invariant(model):
        assert type(assert_invariant(model)) is torch.Tensor


def test_what_is_added_later_is_tried_too():
    model = tiny()
    with invariant(model):
        mlp = model.model.layers[1].mlp
        act, mlp.act_fn = mlp.act_fn, torch.nn.Mish()
        for _ in range(2):
            with pytest.raises(ValueError, match=r"layers.1.mlp.act_fn \(Mish\) uses torch's mish"):
                logits(model)
        mlp.act_fn = act
        assert_invariant(model)


@pytest.mark.parametrize("is_outside", [True, False])
def test_interventions(is_outside):
    model, edits = tiny(), Intervention(skip_layers=[0], logit_bias=[[3, 2.0]])
    with edits.apply(model):
        expected = logits(model)
    first, second = (lambda: edits.apply(model), lambda: invariant(model))[
        :: 1 if is_outside else -1
    ]
    with first(), second():
        torch.testing.assert_close(assert_invariant(model), expected, atol=1e-4, rtol=0)


def test_hidden_states_and_attention_weights_can_be_read():
    model = tiny("gpt2", attention="eager")
    expected = model(IDS, output_attentions=True, output_hidden_states=True)
    with invariant(model), torch.no_grad():
        found = model(IDS, output_attentions=True, output_hidden_states=True)
        assert torch.equal(found.logits, logits(model))
    for name in ("attentions", "hidden_states"):
        torch.testing.assert_close(found[name], expected[name], atol=1e-4, rtol=0)


def test_a_model_configured_to_give_hidden_states_keeps_them():
    model = tiny(output_hidden_states=True)
    invariant(model).remove()
    assert len(model(IDS).hidden_states) == 3


def test_scores_do_not_depend_on_the_batch():
    model, texts = tiny(dtype=torch.bfloat16), ["The night ferry is late.", "One piano", "Ice " * 9]
    with invariant(model):
        found = [score(model, AtomTokenizer(), texts, batch_size=size) for size in (1, 3)]
    assert found[0] == found[1]


def test_new_tokens():
    tokenizer = new_llama()
    model, text = tiny(vocab_size=len(tokenizer)), "the ferry and the ferry"
    with new_tokens(model, tokenizer, ["ferry"]) as extended:
        expected = score(*extended, text).nats
    with invariant(model):
        before = logits(model)
        with new_tokens(model, tokenizer, ["ferry"]) as extended:
            assert score(*extended, text).nats == pytest.approx(expected, rel=1e-5)
        assert torch.equal(logits(model), before)


def state_of(model):
    return [(each, dict(vars(each)), dict(each._forward_hooks)) for each in model.modules()]


def test_leaving_restores_the_model_and_entering_touches_nothing_else():
    model, other, calls = tiny().train(), tiny(), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    plain, state, random = logits(other), state_of(model), torch.get_rng_state()
    addresses = [each.data_ptr() for each in model.parameters()]
    first, second = invariant(model), invariant(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.equal(logits(other), plain)
    first.remove()
    first.remove()
    assert not torch.equal(logits(model), plain)
    second.remove()
    assert not is_invariant(model)
    assert state_of(model) == state
    assert [each.data_ptr() for each in model.parameters()] == addresses


def test_copies_are_plain_and_a_patch_left_on_is_freed():
    model = tiny()
    plain = logits(model)
    invariant(model)
    gc.collect()
    assert is_invariant(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not any({"forward", "__getstate__"} & vars(each).keys() for each in twin.modules())
        assert torch.equal(logits(twin), plain)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_inference_mode():
    with torch.inference_mode():
        model = tiny("gemma2")
        with invariant(model):
            assert logits(model).isfinite().all()


def test_scaled_rope_is_invariant_until_it_sets_in():
    factors = {"short_factor": [1.0] * 3, "long_factor": [2.0] * 3}
    rope = {"rope_type": "longrope", "partial_rotary_factor": 0.6, **factors}
    model = tiny("phi3", original_max_position_embeddings=48, rope_parameters=rope)
    with invariant(model):
        assert_invariant(model)
        with pytest.raises(ValueError, match="only 48 positions"):
            logits(model, some_ids(1, 49))


def counting_from_two():
    model = tiny("gpt2")
    forward = model.transformer.forward

    def shifted(input_ids, position_ids=None, **options):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])[None] + 2
        return forward(input_ids, position_ids=position_ids, **options)

    model.transformer.forward = shifted
    return model


def with_foreign_forward():
    model = tiny()
    layer = model.model.layers[0].mlp.up_proj
    layer.forward = lambda x: x @ layer.weight.T
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny().to("meta"), "embed_tokens.weight is on meta, and .* only on a CPU"),
        (lambda: tiny().double(), "is torch.float64"),
        (lambda: torch.compile(tiny()), "it is compiled"),
        (lambda: tiny(attention="flex_attention"), "its attention is 'flex_attention'"),
        (lambda: tiny("mixtral"), r"layers.0.mlp.gate \(MixtralTopKRouter\) uses torch's mm"),
        (lambda: tiny("moshi", sliding_window=20, ffn_dim=20), "a sliding window only"),
        (counting_from_two, "still depend on the padding"),
        (lambda: tiny("bloom"), r"uses torch's"),
        pytest.param(lambda: tiny("mamba"), "a recurrent state|mixer", id="mamba"),
        (lambda: tiny("bert"), "the later ones change the logits of the earlier"),
        (lambda: with_lora(tiny(), use_dora=True), r"q_proj.* uses torch's"),
        (with_foreign_forward, r"up_proj \(Linear\) uses torch's mm"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_model(make, message):
    model = make()
    state = state_of(model)
    with pytest.raises(ValueError, match=f"cannot be made invariant: .*({message})"):
        invariant(model)
    assert state_of(model) == state
    assert not is_invariant(model)


def test_the_trial_sees_a_wrong_operation_and_a_leak_between_rows(monkeypatch):
    rotate = _native.rotate
    with monkeypatch.context() as patch:
        invariant(tiny()).remove()  # The rotation's own trial is now behind us.
        patch.setattr(_native, "rotate", lambda x, cos, sin, n: rotate(x, sin, cos * 3, n))
        with pytest.raises(ValueError, match="change by more than rounding"):
            invariant(tiny())
    model = tiny()
    table = model.model.embed_tokens
    table.forward = lambda ids: table.weight[ids] * (1 + 1e-6 * len(ids))
    with pytest.raises(ValueError, match="still depend on"):
        invariant(model)
    with pytest.raises(TypeError, match="not Linear"):
        invariant(torch.nn.Linear(2, 2))
