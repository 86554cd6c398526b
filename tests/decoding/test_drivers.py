import functools
import random
import types

import pytest
import torch
import transformers

from atom_fast import SamplingParams, generate
from atom_fast._adapters import caches
from atom_fast._adapters.drivers import driver_of
from atom_fast._adapters.tokenizers import adapted

SIZE = 40
LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
ATTENTION = {
    "gpt2": {"n_embd": 16, "n_head": 2, "n_positions": 20},
    "llama": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 4},
    "gemma2": {**LLAMA, "sliding_window": 4, "head_dim": 8},
    "bloom": {"hidden_size": 16, "n_head": 2},
    "opt": {**LLAMA, "ffn_dim": 8, "word_embed_proj_dim": 16, "init_std": 0.3},
    "gpt_neo": {
        **LLAMA,
        "max_position_embeddings": 20,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 4,
        "num_layers": 2,
    },
    "mpt": {"d_model": 16, "n_heads": 2, "max_seq_len": 20},
}
OTHERS = {
    "mamba": {"hidden_size": 16},
    "rwkv": {"hidden_size": 16},
    "lfm2": {**LLAMA, "layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {**LLAMA, "num_hidden_layers": 3, "w_init_variance_scale": 9.0},
    "bart": {"d_model": 16, "decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.3},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def made(kind, **changes):
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 2, "vocab_size": SIZE, "initializer_range": 0.3}
    shape |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    shape |= (ATTENTION | OTHERS).get(kind, LLAMA) | changes
    config = transformers.AutoConfig.for_model(kind, **shape)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


tiny = functools.cache(made)


def whole_pass(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].float()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def walk(model, seed, *, takes_back, cached=lambda step: True, plain=whole_pass, steps=12):
    """Random calls, with every result checked against a pass over the row alone."""
    rng, driver = random.Random(seed), driver_of(model)
    context = driver.context or 99

    def some(count):
        return rng.choices(range(SIZE), k=count)

    rows = [some(length if driver.pads else 3) for length in rng.sample([1, 3, 14], 3)]
    rows.insert(rng.randrange(4), list(rows[0]))
    batch = driver.new_batch(takes_back=takes_back)
    logits = batch.start(list(map(list, rows)), use_cache=cached(0))
    assert_close(logits, torch.stack([plain(model, ids)[-1] for ids in rows]))
    for step in range(1, steps):
        if takes_back and rng.random() < 0.8:
            counts = [rng.randint(0, min(3, len(ids) - 1)) for ids in rows]
            batch.take_back(counts)
            rows = [ids[: len(ids) - count] for ids, count in zip(rows, counts, strict=True)]
        leaver = rng.randrange(len(rows)) if step % 5 == 4 and len(rows) > 1 else None
        kept = [row for row, ids in enumerate(rows) if row != leaver and len(ids) < context]
        batch.keep(kept)
        if not (rows := [rows[row] for row in kept]):
            break
        most = min(4, context - max(map(len, rows))) if takes_back else 1
        tokens = [some(rng.randint(1, most)) for _ in rows]
        logits = batch.extend(tokens, use_cache=cached(step))
        assert logits.shape == (len(rows), max(map(len, tokens)), SIZE)
        for ids, new, found in zip(rows, tokens, logits, strict=True):
            ids += new
            assert_close(found[: len(new)], plain(model, ids)[-len(new) :])


def shapes_read(model):
    shapes = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ATTENTION)
def test_taking_back_equals_passes_with_no_cache(kind, seed, monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_COLUMNS", 2)  # So that the stores fill up.
    walk(tiny(kind), seed, takes_back=True)


@pytest.mark.parametrize("kind", ATTENTION | OTHERS)
def test_single_steps_equal_passes_with_no_cache(kind):
    walk(tiny(kind), 2, takes_back=False)


@pytest.mark.parametrize(("kind", "takes_back"), [("mistral", True), ("mamba", False)])
def test_the_cache_may_be_forbidden_at_any_step(kind, takes_back):
    walk(tiny(kind), 3, takes_back=takes_back, cached=lambda step: step % 4 > 1)


@pytest.mark.parametrize("takes_back", [False, True])
def test_rows_are_hidden_where_the_cache_cannot_lose_them(takes_back, monkeypatch):
    monkeypatch.setattr(caches, "can_select_rows", lambda *_, **__: False)
    walk(tiny("gpt_neo"), 2, takes_back=takes_back)


def test_a_model_may_drop_its_cache():
    model = made("phi3", original_max_position_embeddings=16, sliding_window=4)
    walk(model, 0, takes_back=True)


def test_float64_logits_become_float32():
    walk(made("llama").double(), 0, takes_back=True, steps=3)


def test_a_compiled_model():
    model = made("llama", num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    walk(compiled, 0, takes_back=True, plain=lambda _, ids: whole_pass(model, ids), steps=2)


def test_a_batch_may_leave_inference_mode():
    batch = driver_of(tiny("llama")).new_batch(takes_back=True)
    with torch.inference_mode():
        batch.start([[3], [4, 5], [6]], use_cache=True)
        batch.extend([[7, 8], [9], [9]], use_cache=True)
        batch.keep([0, 1])
    batch.take_back([2, 0])
    found = batch.extend([[10], [11]], use_cache=True)
    assert_close(found[0, 0], whole_pass(tiny("llama"), [3, 10])[-1])


@pytest.mark.parametrize("kind", ATTENTION)
def test_no_token_is_read_twice(kind):
    model = made(kind)
    shapes, batch = shapes_read(model), driver_of(model).new_batch(takes_back=True)
    batch.start([[3] * 17, [4], [3] * 17, [5, 6]], use_cache=True)
    batch.extend([[7, 8, 9], [7], [7], [7, 8]], use_cache=True)
    batch.take_back([1, 0, 1, 2])
    batch.keep([1, 3])
    batch.extend([[7] * 9, [7]], use_cache=True)  # Past 20 columns, unless padding was shed.
    assert shapes == [(3, 17), (4, 3), (2, 9)]


def test_a_recurrent_cache_is_shared_and_loses_rows():
    model = made("mamba")
    if not hasattr(transformers.cache_utils, "LinearAttentionLayer"):
        pytest.skip("this release gives Mamba a cache class of its own")
    shapes, batch = shapes_read(model), driver_of(model).new_batch(takes_back=False)
    batch.start([[3, 4]] * 3, use_cache=True)
    batch.keep([0, 2])
    batch.extend([[5], [6]], use_cache=True)
    assert shapes == [(1, 2), (2, 1)]


def test_a_step_does_not_copy_the_cache():
    model, addresses = made("llama"), []
    model.register_forward_hook(
        lambda _, __, output: addresses.append(
            next(each for each in output.values() if hasattr(each, "layers"))
            .layers[0]
            .keys.data_ptr()
        )
    )
    batch = driver_of(model).new_batch(takes_back=False)
    batch.start([[3, 4]], use_cache=True)
    for _ in range(3):
        batch.extend([[5]], use_cache=True)
    assert len(set(addresses[1:])) == 1


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mamba", {}, "recurrent"),
        ("rwkv", {}, "recurrent"),
        ("lfm2", {}, "recurrent|cut back"),
        ("llama", {"sliding_window": 4}, "sliding window"),
        ("bert", {}, "later ones"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "later ones"),
        ("bart", {}, "padding"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rope"),
    ],
)
def test_what_cannot_take_back_is_refused_by_name(kind, changes, reason):
    model = made(kind, **changes)
    driver, message = driver_of(model), f"{type(model).__name__} cannot .*({reason})"
    with pytest.raises(ValueError, match=message):
        driver.check_can_take_back()
    with pytest.raises(ValueError, match=message):
        driver.new_batch(takes_back=True)


def test_what_a_driver_knows():
    driver = driver_of(tiny("gpt2"))
    found = driver.context, driver.known_tokens, driver.width, driver.bos_id, driver.pads
    assert found == (20, SIZE, SIZE, 1, True)
    with pytest.raises(TypeError, match=r"causal model.*start.*push.*not Linear"):
        driver_of(torch.nn.Linear(1, 1))


class Fading:
    """A stateful model."""

    table = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def start(self, ids):
        self.state = torch.zeros(len(ids), SIZE)
        return self.push(ids)

    def push(self, ids):
        assert ids.dtype == torch.int64
        for column in ids.T:
            self.state = 0.9 * self.state + self.table[column]
        return self.state


def faded(_, ids):
    return Fading().start(torch.tensor([ids])).float()


@pytest.mark.parametrize("cached", [lambda _: True, lambda step: step % 3 > 0])
def test_a_stateful_model(cached):
    walk(Fading(), 0, takes_back=False, plain=faded, cached=cached)


def test_batches_may_take_turns_on_one_stateful_model():
    model = Fading()
    first, second = (driver_of(model).new_batch(takes_back=False) for _ in range(2))
    first.start([[1, 2]], use_cache=True)
    second.start([[3]], use_cache=True)
    assert_close(first.extend([[4]], use_cache=True)[0], faded(model, [1, 2, 4]))
    assert_close(second.extend([[5]], use_cache=True)[0], faded(model, [3, 5]))


def test_a_stateful_model_gets_ids_on_its_device():
    model = torch.nn.Embedding(SIZE, SIZE, device="meta")
    model.start = model.push = lambda ids: torch.zeros(len(ids), SIZE, device=ids.device)
    assert driver_of(model).new_batch(takes_back=False).start([[1]], use_cache=True).is_meta


@pytest.mark.parametrize(
    ("pushed", "error", "message"),
    [
        (None, TypeError, "not NoneType"),
        (torch.zeros(2, 5, dtype=torch.int64), TypeError, "not torch.int64"),
        (torch.zeros(2, 1, 5), ValueError, r"\[2, 5\], not \[2, 1, 5\]"),
        (torch.zeros(1, 5), ValueError, r"\[2, 5\], not \[1, 5\]"),
        (torch.zeros(2, 6), ValueError, r"\[2, 5\], not \[2, 6\]"),
    ],
)
def test_bad_logits_name_the_method(pushed, error, message):
    model = types.SimpleNamespace(start=lambda _: torch.zeros(2, 5), push=lambda _: pushed)
    batch = driver_of(model).new_batch(takes_back=False)
    batch.start([[1], [2]], use_cache=True)
    with pytest.raises(error, match=rf"SimpleNamespace\.push must .*{message}"):
        batch.extend([[1], [2]], use_cache=True)


def test_the_limits_of_a_stateful_model():
    driver = driver_of(Fading())
    with pytest.raises(ValueError, match="Fading cannot take tokens back"):
        driver.check_can_take_back()
    with pytest.raises(ValueError, match="Fading takes no padding"):
        driver.new_batch(takes_back=False).start([[1], [1, 2]], use_cache=True)
    assert adapted(types.SimpleNamespace(eos_token_id=7)).end_tokens(Fading()) == (7,)


class PromptTuned(torch.nn.Module):
    """Adds its virtual tokens in both methods, as PEFT does."""

    active_peft_config = types.SimpleNamespace(is_prompt_learning=True)

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self.inner, name)

    def get_base_model(self):
        return self.inner

    def prepare_inputs_for_generation(self, input_ids, **_):
        return {"input_ids": torch.nn.functional.pad(input_ids, (2, 0), value=7)}

    def forward(self, input_ids, **_):
        return self.inner(**self.prepare_inputs_for_generation(input_ids))


def test_virtual_tokens_are_added_once():
    def tokens(model, prompts, **options):
        greedy = SamplingParams(temperature=0)
        answers = generate(model, None, prompts, greedy, max_new_tokens=6, **options)
        return [answer.tokens for answer in answers]

    model = tiny("llama")
    tuned = tokens(PromptTuned(model), [[5, 6, 9], [4]])
    assert tuned == tokens(model, [[7, 7, 5, 6, 9], [7, 7, 4]]) != tokens(model, [[5, 6, 9], [4]])
    with pytest.raises(ValueError, match="virtual tokens"):
        tokens(PromptTuned(model), [[5]], draft="lookup")
