import copy
import gc
import weakref

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from atom_fast import (
    AtomTokenizer,
    Intervention,
    PromptCache,
    SamplingParams,
    generate,
    generate_stream,
    invariant,
)
from tests.invariance.models import some_ids, tiny
from tests.invariance.test_models import with_lora

ATOMS = AtomTokenizer()
GREEDY = SamplingParams(temperature=0)
FIRST, OTHER = some_ids(2, 20).tolist()
PER_TOKEN = 2 * 2 * 2 * 10 * 4  # Layers, keys and values, heads, their size, a float's bytes.


def run(model, prompts, cache, **options):
    """The completions, and how many columns the first pass read."""
    widths, table = [], model.get_input_embeddings()
    embed = type(table).forward
    with pytest.MonkeyPatch.context() as patch:

        def forward(module, ids):
            if module is table:
                widths.append(ids.shape[1])
            return embed(module, ids)

        patch.setattr(type(table), "forward", forward)
        options = {"max_new_tokens": 4, **options}
        found = generate(model, ATOMS, prompts, GREEDY, cache=cache, **options)
    return [each.tokens for each in found], widths[0]


def read(model, prompts, cache, **options):
    tokens, width = run(model, prompts, cache, **options)
    assert tokens == run(model, prompts, None, **options)[0]
    return width


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text", "gpt2", "opt"])
@pytest.mark.parametrize("options", [{}, {"draft": "lookup"}, {"n": 2}], ids=str)
def test_only_what_is_new_is_read(kind, options):
    model, cache = tiny(kind), PromptCache()
    (answer, *_), width = run(model, [FIRST], cache, **options)
    assert width == 20
    assert read(model, [[*FIRST, *answer, 7, 8]], cache, **options) == 3
    assert read(model, [FIRST], cache, **options) == 1
    assert read(model, [FIRST[:11] + OTHER[:6]], cache, **options) == 6
    assert read(model, [FIRST[:3], [*FIRST[:11], *OTHER[:10]], [9, 9]], cache, **options) == 4
    assert read(model, [OTHER, FIRST], cache, **options) == 20
    assert read(model, [[*OTHER, 1], FIRST[:9]], cache, max_new_tokens=[2, 5], **options) == 1


def test_the_bound_on_memory():
    model, cache = tiny(), PromptCache(max_bytes=50 * PER_TOKEN)
    third = FIRST[::-1]
    for prompt in (FIRST, OTHER, FIRST, third):
        run(model, [prompt], cache)
    assert cache.nbytes == 2 * 23 * PER_TOKEN
    held = [each for row in cache._rows for pair in row.columns for each in pair]
    assert sum(each.untyped_storage().nbytes() for each in held) == cache.nbytes
    assert [read(model, [each], cache) for each in (FIRST, third, OTHER)] == [1, 1, 20]
    run(model, [OTHER * 4], cache)
    assert cache.nbytes == 50 * PER_TOKEN
    assert read(model, [OTHER * 4], cache) == 30
    cache.clear()
    assert (cache.nbytes, read(model, [OTHER], cache)) == (0, 20)
    assert read(model, [OTHER], PromptCache(max_bytes=1)) == 20


def weight(model):
    return model.model.layers[0].mlp.up_proj.weight.data


@pytest.mark.parametrize(
    "change",
    [
        lambda model: weight(model).numpy().__setitem__((5, 7), 1),
        lambda model: weight(model)[-1, -1].add_(1e-6),
        lambda model: weight(model).neg_(),
        lambda model: weight(model)[:, 1].neg_(),
        lambda model: weight(model).copy_(weight(model).roll(1, 0)),
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: model.to(torch.bfloat16),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
        lambda model: setattr(model.config, "sliding_window", 3),
        lambda model: model.model.layers[0].register_forward_hook(lambda *args: -args[2]),
        with_lora,
        invariant,
    ],
)
def test_a_changed_model_is_not_served(change):
    model, cache = tiny("mistral"), PromptCache()
    run(model, [FIRST], cache)
    change(model)
    assert read(model, [FIRST], cache) == 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_changes_of_sign_do_not_cancel(dtype):
    model, cache = tiny(dtype=dtype, intermediate_size=512), PromptCache()
    model.notes = weight(model).float().numpy()  # Any other attribute is passed over.
    assert [run(model, [FIRST], cache)[1] for _ in range(2)] == [20, 1]
    model.model.layers[0].mlp.down_proj.weight.data[:, 3].neg_()
    assert run(model, [FIRST], cache)[1] == 20


def test_a_replaced_forward_runs_without_the_cache():
    model, cache, gains = tiny(), PromptCache(), []
    mlp = model.model.layers[0].mlp
    add_hook_to_module(mlp, AlignDevicesHook("cpu"))
    assert [read(model, [FIRST], cache) for _ in range(2)] == [20, 1]
    mlp.forward = lambda hidden: type(mlp).forward(mlp, hidden) * gains[-1]
    for gain in (1, 2):
        gains.append(gain)
        assert read(model, [FIRST], cache) == 20


def test_each_model_adapter_and_intervention_gets_its_own():
    model, cache = with_lora(tiny()), PromptCache()
    other, skip = tiny(), Intervention(skip_layers=[0])
    for expected in (20, 1):
        assert read(model, [FIRST], cache) == expected
        with model.disable_adapter():
            assert read(model, [FIRST], cache) == expected
        assert read(other, [FIRST], cache) == expected
        assert read(other, [FIRST], cache, intervention=copy.copy(skip)) == expected
        with torch.autocast("cpu"):
            assert run(other, [FIRST], cache)[1] == expected
        with skip.apply(other):
            assert read(other, [FIRST], cache) == 20
    assert read(tiny(), [FIRST], cache) == 20
    alive = weakref.ref(other)
    del other
    gc.collect()
    assert alive() is None


def test_a_stream_keeps_only_its_prompt_as_the_model_may_change_while_it_waits():
    model, cache = tiny(), PromptCache()
    stream = generate_stream(model, ATOMS, [FIRST], GREEDY, max_new_tokens=9, cache=cache)
    with torch.inference_mode():
        tokens = [next(stream).token]
    with model.model.layers[0].register_forward_hook(lambda *args: -args[2]):
        tokens.append(next(stream).token)
    tokens += [delta.token for delta in stream]
    with torch.inference_mode():
        assert read(model, [FIRST + tokens], cache) == 9


def test_mamba_is_refused():
    with pytest.raises(ValueError, match=r"cannot use a PromptCache: .* recurrent"):
        run(tiny("mamba"), [FIRST], PromptCache())


def test_refusals():
    with pytest.raises(TypeError, match="cache must be a PromptCache, not bool"):
        run(tiny(), [FIRST], True)
    with pytest.raises(ValueError, match="max_bytes"):
        PromptCache(0)
    with pytest.raises(TypeError, match="cannot pickle or copy"):
        copy.deepcopy(PromptCache())
