"""`OutputHead.from_model` and `generate(fuse_head=True)`, against the model's own head."""

import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

from atom_fast import Intervention, OutputHead, _native, generate, generate_stream
from atom_fast import SamplingParams as Params
from atom_fast.decoding import _drafts
from atom_fast.decoding._generate import new_loop
from tests.decoding.test_drivers import made
from tests.decoding.test_generate import ATOMS, GREEDY, TINY

TOP_K = Params(top_k=5, repetition_penalty=1.2, seed=3)
PROMPTS = ["abcabcab", "ferry", "x"]
KINDS = {
    "gpt2": {"n_positions": 24},
    "llama": {},
    "gemma2": {"final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0},
    "phi": {},
    "gptj": {"rotary_dim": 4},
    "opt": {"word_embed_proj_dim": 8},
    "bert": {"is_decoder": True},
    "mamba": {},
    "rwkv": {},
    "recurrent_gemma": {},
}


def new(kind="llama", **changes):
    model = made(kind, **TINY | KINDS[kind] | changes)
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data.normal_()
    return model


tiny = functools.cache(new)


def run(model, params=TOP_K, prompts=PROMPTS, **options):
    return generate(model, ATOMS, prompts, params, **{"max_new_tokens": 6, **options})


def stream(model, **options):
    return generate_stream(model, ATOMS, "ferry", TOP_K, max_new_tokens=6, **options)


def own_logits(model, magnify=1):
    """The head's input and the model's logits."""
    seen = []

    def note(_, args):
        seen.append(args[0] * magnify)
        return seen[0]

    with torch.no_grad(), model.get_output_embeddings().register_forward_pre_hook(note):
        logits = model(torch.tensor([[5, 90, 200, 7]]), use_cache=False).logits
    return seen[0][0], logits[0].float()


@pytest.fixture
def builds(monkeypatch):
    """The models whose heads were built."""
    models, build = [], OutputHead.from_model
    monkeypatch.setattr(OutputHead, "from_model", lambda x: models.append(x) or build(x))
    return models


@pytest.fixture
def products(monkeypatch):
    """The linear layers that ran."""
    layers, forward = [], nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda x, y: layers.append(x) or forward(x, y))
    return lambda model: sum(x.weight is model.get_output_embeddings().weight for x in layers)


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_gives_its_own_logits_and_tokens(kind):
    model = tiny(kind)
    head = OutputHead.from_model(model)
    for magnify in (1, 64):
        hidden, logits = own_logits(model, magnify)
        torch.testing.assert_close(head.logits(hidden), logits, atol=1e-5 * magnify, rtol=1e-5)
    assert run(model, fuse_head=True) == run(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "granite"])
def test_narrow_types_draw_from_the_unrounded_logits(kind, dtype):
    model = new(kind).to(dtype)
    head = OutputHead.from_model(model)
    hidden, logits = own_logits(model)
    slack = 2 * torch.finfo(dtype).eps * float(logits.abs().max())
    torch.testing.assert_close(head.logits(hidden), logits, atol=slack, rtol=0)
    (first,) = run(model, GREEDY, [[5, 90, 200, 7]], max_new_tokens=1, fuse_head=True)
    assert first.tokens == [head.logits(hidden)[-1].argmax()]


@pytest.mark.parametrize(
    "options",
    [
        {"params": GREEDY, "n": 2, "batch_size": 4},
        {"params": Params(top_p=0.8, seed=1), "max_new_tokens": [2, 7, 4]},
        {"params": Params(min_p=0.1, logit_bias={70: 9}, seed=1), "count_prompt": True},
        {"grammar": 'root ::= [a-f]+ "."'},
        {"grammar": 'root ::= "a"', "params": Params(min_tokens=3, seed=0), "strict": False},
    ],
)
@pytest.mark.parametrize("draft", [None, "lookup", "model"])
def test_any_call_gives_the_same_completions(options, draft, monkeypatch):
    monkeypatch.setattr(_drafts, "best_length", lambda rows, *_: min(max(map(len, rows)), 3))
    draft = tiny("gpt2") if draft == "model" else draft
    fused, plain = run(tiny(), draft=draft, fuse_head=True, **options), run(tiny(), **options)
    assert [(x.tokens, x.text, x.finish_reason, str(x.error)) for x in fused] == [
        (x.tokens, x.text, x.finish_reason, str(x.error)) for x in plain
    ]


def test_logprobs_come_from_all_the_logits():
    options = {"logprobs": 9, "draft": "lookup"}
    fused, plain = (run(tiny("gemma2"), fuse_head=x, **options) for x in (True, False))
    for ours, theirs in zip(fused, plain, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert ours.top_logprobs[-1] == pytest.approx(theirs.top_logprobs[-1], abs=1e-4)


@pytest.mark.parametrize("draft_is", ["alike", "wider", "hooked"])
def test_a_draft_model_is_fused_where_it_can_be(draft_is, products, monkeypatch):
    monkeypatch.setattr(_drafts, "best_length", lambda rows, *_: min(max(map(len, rows)), 3))
    model, draft = tiny(), copy.deepcopy(tiny())
    if draft_is == "wider":
        draft.resize_token_embeddings(272, mean_resizing=False)
    if draft_is == "hooked":
        draft.lm_head.register_forward_hook(lambda *_: None)
    loop = new_loop(model, ATOMS, PROMPTS, TOP_K, max_new_tokens=6, draft=draft, fuse_head=True)
    before = products(model), products(draft)
    list(loop.run())
    assert products(model) == before[0]
    assert (products(draft) == before[1]) == (draft_is == "alike")
    assert loop.accepted == loop.drafted > 0
    assert loop.completions() == run(model)


def test_the_model_is_whole_for_others_even_during_a_pass():
    model, widths = new(), []
    deltas = stream(model, fuse_head=True)

    def plain_pass():
        widths.append(model(torch.tensor([[5]])).logits.shape[-1])

    def interrupt(*_):
        if threading.current_thread() is caller:
            (other := threading.Thread(target=plain_pass)).start()
            other.join()
            if len(widths) == 3:
                raise KeyError

    caller = threading.current_thread()
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyError):
        list(deltas)
    plain_pass()
    assert widths == [266] * 4


def test_streams_take_turns():
    expected = list(stream(tiny()))
    pairs = zip(stream(tiny(), fuse_head=True), stream(tiny(), fuse_head=True), strict=True)
    assert list(pairs) == [(delta, delta) for delta in expected]


CHANGES = {
    "nothing": (lambda model: None, 1),
    "data": (lambda model: model.lm_head.weight.data.neg_(), 1),
    "layer": (lambda model: setattr(model, "lm_head", nn.Linear(16, 266)), 2),
    "bias": (lambda model: setattr(model.lm_head, "bias", nn.Parameter(9 * torch.randn(266))), 2),
    "size": (lambda model: model.resize_token_embeddings(262), 2),
    "scale": (lambda model: setattr(model.config, "logits_scaling", 0.1), 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_head_is_kept_until_the_model_changes(change, builds):
    model, (make, count) = new("granite"), CHANGES[change]
    before = run(model, fuse_head=True)
    make(model)
    after = run(model, fuse_head=True)
    assert after == run(model)
    assert change == "size" or (after == before) == (change == "nothing")
    assert len(builds) == count


def test_a_model_from_a_file_gets_a_table_that_is_never_stale(monkeypatch, tmp_path):
    built, bounded, screen = new(vocab_size=6000, hidden_size=64), [], _native.screen_head
    built.save_pretrained(tmp_path)
    model = type(built).from_pretrained(tmp_path)

    def noting(*arguments):
        bounded.append((screened := screen(*arguments)).bounded)
        return screened

    def first_token(**options):
        return generate(model, None, [[5, 9]], GREEDY, max_new_tokens=1, **options)[0].tokens

    monkeypatch.setattr(_native, "screen_head", noting)
    assert first_token(fuse_head=True) != [4321]
    hidden = model.model(torch.tensor([[5, 9]])).last_hidden_state[0, -1].detach()
    model.lm_head.weight.data[4321, 8:] = 9 * hidden[8:]
    assert first_token(fuse_head=True) == first_token(fuse_head=True) == first_token() == [4321]
    assert bounded == [6000, 0, 6000]


def test_a_scale_in_a_tensor_is_followed():
    class Scaled(type(tiny())):
        @functools.wraps(type(tiny()).forward)
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits * self.factor
            return output

    model = new()
    model.__class__, model.factor = Scaled, nn.Parameter(torch.ones(()))
    before = run(model, fuse_head=True)
    model.factor.data.fill_(0.01)
    assert run(model, fuse_head=True) == run(model) != before


def test_another_type_gets_another_head(builds):
    model = new()
    run(model, fuse_head=True)
    model.to(torch.bfloat16)
    assert run(model, fuse_head=True) == run(copy.deepcopy(model), fuse_head=True)
    assert builds.count(model) == 2


def test_the_kept_head_goes_with_its_model():
    model = new()
    run(model, fuse_head=True)
    weight = weakref.ref(model.lm_head.weight)
    del model
    if weight() is not None:
        gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    "edits",
    [
        {"skip_layers": [0], "logit_bias": [[70, 5.0]], "mask_tokens": [[100, 200]]},
        {"embed_edits": [{"token": 121, "scale": -3.0}], "zero_tensors": ["blk.0.ffn_up.weight"]},
        {"patch": [{"source": "harbour", "layer": 1}]},
    ],
)
def test_interventions_act_as_without_fusing(edits):
    model, options = tiny("gemma2"), {"intervention": Intervention(**edits)}
    assert run(model, fuse_head=True, **options) == run(model, **options) != run(model)


def test_an_applied_intervention_is_followed_or_refused():
    model = tiny()
    with Intervention(skip_layers=[0], zero_tensors=["lm_head.weight"]).apply(model):
        assert run(model, fuse_head=True) == run(model)
    assert run(model, fuse_head=True) == run(model)
    with pytest.raises(ValueError, match=r"LlamaForCausalLM .* an intervention .* replaced it"):
        run(model, fuse_head=True, intervention=Intervention(zero_tensors=["lm_head.weight"]))
    deltas = stream(model, fuse_head=True)
    next(deltas)
    with Intervention(logit_bias=[[70, 5.0]]).apply(model):
        for call in (lambda: next(deltas), lambda: run(model, fuse_head=True)):
            with pytest.raises(ValueError, match="pass intervention= to generate"):
                call()


class LowRank(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden) + hidden[..., :1]


def with_head(layer):
    return lambda model: setattr(model, "lm_head", layer)


def after_head(edit):
    def change(model):
        class Edited(type(model)):
            def forward(self, input_ids, **options):
                output = super().forward(input_ids, **options)
                output.logits = edit(output.logits, self)
                return output

        Edited.__name__ = type(model).__name__
        model.__class__ = Edited

    return change


def quantise(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)


def transpose(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.T.contiguous().T)


MORE = "more than a scale and a soft cap"
REFUSED = [
    (with_head(LowRank(16, 266)), "LowRank, and not a plain linear layer"),
    (with_head(nn.Linear(16, 266, device="meta")), "not in memory"),
    (lambda model: nn.utils.parametrizations.weight_norm(model.lm_head), "computed anew"),
    (quantise, "torch.int8"),
    (transpose, "not contiguous"),
    (lambda model: model.double(), "torch.float64"),
    (lambda model: model.lm_head.register_forward_hook(lambda *x: x[2] + 1), "hook on Linear"),
    (lambda model: model.lm_head.register_forward_pre_hook(lambda *_: None), "hook on Linear"),
    (lambda model: model.register_forward_hook(lambda *_: None), "hook on LlamaForCausalLM"),
    (lambda model: setattr(model, "forward", model.forward), "compiled or replaced"),
    (after_head(lambda x, _: x[..., :260]), "266 rows, but the model gives 260"),
    (after_head(lambda x, _: x.index_fill(-1, torch.tensor(99), -1e4)), MORE),
    (after_head(lambda x, _: x.clamp(-500, 500)), MORE),
    (after_head(lambda x, _: x.log_softmax(-1)), MORE),
    (after_head(lambda x, _: -x), MORE),
    (after_head(lambda x, _: x + torch.zeros(266)), "does not run without it"),
    (after_head(lambda x, model: x + 0 * model.lm_head(torch.zeros(16))), "calls it 2 times"),
]


@pytest.mark.parametrize(("change", "cause"), REFUSED)
def test_other_heads_are_refused_by_name(change, cause):
    model = copy.deepcopy(tiny())
    change(model)
    for call in (OutputHead.from_model, functools.partial(stream, fuse_head=True)):
        with pytest.raises(ValueError, match=f"LlamaForCausalLM cannot be fused: .*{cause}"):
            call(model)


def test_a_head_is_checked_against_the_models_own_logits(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda x, y: 1.01 * y @ x.weight.T)
    with pytest.raises(ValueError, match="own logits differ"):
        OutputHead.from_model(tiny())


def test_a_wide_cap_is_found_though_ordinary_logits_never_feel_it():
    model = new("gemma2", final_logit_softcapping=5000.0)
    hidden, logits = own_logits(model, 1000)
    torch.testing.assert_close(
        OutputHead.from_model(model).logits(hidden), logits, atol=0.01, rtol=1e-5
    )


def test_other_models_and_flags_are_refused():
    class Stateful:
        start = push = print

    with pytest.raises(ValueError, match="Stateful cannot be fused: it is not a Hugging Face"):
        run(Stateful(), fuse_head=True)
    with pytest.raises((TypeError, ValueError), match="fuse_head"):
        run(tiny(), fuse_head="yes")
