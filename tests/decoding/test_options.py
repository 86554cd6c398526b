"""`generate`'s batches, copies, stop strings, log-probabilities, chats and stateful models."""

import inspect
import io
import sys

import pytest
import torch

from atom_fast import (
    Completion,
    Grammar,
    Intervention,
    SamplingError,
    Vocabulary,
    generate,
    generate_stream,
)
from atom_fast import SamplingParams as Params
from atom_fast.decoding import _loop
from atom_fast.decoding._generate import new_loop
from tests.decoding.test_generate import ATOMS, GREEDY, forcing, like, run, tiny
from tests.grammar.tokenizing import new_llama

PROMPTS = ["a", "the night ferry", "bb", "the day ferry", "c"]
ENDLESS = {"mask_ranges": [(258, 258)], "temperature": 3}


def shapes_of(prompts, params, **options):
    shapes = []
    embedding = tiny().get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape))):
        run(prompts, params, **options)
    return shapes


@pytest.mark.parametrize("count_prompt", [False, True])
@pytest.mark.parametrize("params", [Params(seed=1, **ENDLESS), [Params(**ENDLESS)] * 5], ids=type)
def test_the_batches_change_no_token(params, count_prompt):
    results = []
    for size in (None, 1, 5):
        torch.manual_seed(0)
        results.append(run(PROMPTS, params, n=2, batch_size=size, count_prompt=count_prompt))
    assert results[0] == results[1] == results[2]
    assert len({tuple(each.tokens) for each in results[0]}) == 10


def test_a_prompts_completions_are_adjacent():
    found = run(["x", "y"], [forcing(b"aa"), forcing(b"bbb")], n=2, max_new_tokens=[2, 3])
    assert [each.text for each in found] == ["aa", "aa", "bbb", "bbb"]
    params = Params(seed=4, **ENDLESS)
    assert run(["x", "y"], params, n=2) == run(["x", "x", "y", "y"], params)


def test_copies_share_a_prefill_and_finished_rows_leave():
    params = Params(seed=0, **ENDLESS)
    assert shapes_of([[1, 2, 3]], params, n=4, max_new_tokens=2) == [(1, 3), (4, 1)]
    steps = shapes_of([[1], [2], [3]], params, max_new_tokens=[4, 2, 0])
    assert steps == [(2, 1), (2, 1), (1, 1), (1, 1)]


def test_prompts_of_similar_length_share_a_batch():
    prompts = [[1], [2] * 9, [3] * 2, [4] * 8]
    assert shapes_of(prompts, GREEDY, batch_size=2, max_new_tokens=1) == [(2, 9), (2, 2)]


def test_by_default_a_batch_has_a_bounded_number_of_rows_and_tokens(monkeypatch):
    prompts = [[1 + row // 200, row % 200] for row in range(300)]
    assert shapes_of(prompts, GREEDY, max_new_tokens=1) == [(256, 2), (44, 2)]
    assert shapes_of(prompts, GREEDY, max_new_tokens=1, batch_size=300) == [(300, 2)]
    monkeypatch.setattr(_loop, "_BATCH_TOKENS", 20)
    prompts = [[1] * 30, [2] * 10, [3] * 9, [4] * 5, [5] * 2]
    assert shapes_of(prompts, GREEDY, max_new_tokens=1) == [(1, 30), (2, 10), (2, 5)]


def test_json_that_a_stop_string_cuts_is_a_failure():
    grammar = Grammar.from_json_schema({"const": "ab"}, Vocabulary.atom_stream())
    options = {"grammar": grammar, "max_new_tokens": 9, "strict": False}
    (cut,), (whole,) = (run(["x"], GREEDY, stop=stop, **options) for stop in ("b", "c"))
    assert (cut.text, cut.finish_reason) == ('"a', "error")
    assert "a stop string cut the JSON" in cut.error
    assert (whole.text, whole.finish_reason) == ('"ab"', "stop")


def test_failed_rows_do_not_each_keep_the_tokens_of_all():
    params = [forcing(b"a"), *[Params(mask_ranges=[(0, 265)])] * 3]
    loop = new_loop(tiny(), ATOMS, ["x"] * 4, params, max_new_tokens=1)
    with pytest.raises(SamplingError) as caught:
        list(loop.run())
    assert caught.value.tokens.tolist() == [97, 0, 0, 0]
    assert [row.error.tokens for row in loop.rows[1:]] == [None] * 3


@pytest.mark.parametrize("function", [generate, generate_stream])
def test_both_functions_show_and_check_the_options(function):
    assert inspect.signature(function).parameters["strict"].default is True
    with pytest.raises(TypeError, match=rf"^{function.__name__}\(\) .* keyword argument 'stops'"):
        function(tiny(), ATOMS, "x", max_new_tokens=1, stops="a")


def test_a_terminal_sees_the_progress_of_several_batches(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    run(PROMPTS, max_new_tokens=1)
    assert terminal.getvalue() == ""
    run(PROMPTS, max_new_tokens=1, batch_size=2)
    assert "100%" in terminal.getvalue()


def test_a_stop_string_ends_the_row_and_never_shows():
    params = [forcing(b"a EN END b"), forcing(b"1234567 EN")]
    options = {"max_new_tokens": 10, "stop": " END"}
    assert run(["END", "y"], params, **options) == [
        Completion("a EN", [*b"a EN END"], "stop"),
        Completion("1234567 EN", [*b"1234567 EN"], "length"),
    ]
    deltas = generate_stream(tiny(), ATOMS, "x", params[0], **options)
    assert [delta.text for delta in deltas] == ["a", "", "", "", " EN", "", "", ""]


def test_logprobs_are_the_models_own():
    params = Params(seed=0, temperature=4, logit_bias={7: 5})
    (found,) = run([[1, 2]], params, logprobs=3)
    logits = tiny()(torch.tensor([[1, 2, *found.tokens[:-1]]])).logits[0, 1:].detach()
    expected = logits.log_softmax(1)
    chosen = expected[range(len(found.tokens)), found.tokens]
    assert found.logprobs == pytest.approx(chosen.tolist(), abs=1e-4)
    for top, values, ids in zip(found.top_logprobs, *expected.topk(3), strict=True):
        assert list(top) == ids.tolist()
        assert list(top.values()) == pytest.approx(values.tolist(), abs=1e-4)
    (plain,) = run([[1, 2]], params)
    assert (plain.tokens, plain.logprobs, plain.top_logprobs) == (found.tokens, None, None)
    assert run([[1, 2]], params, logprobs=0)[0].top_logprobs == [{}] * len(found.tokens)


def test_without_strict_a_failed_row_ends_with_its_cause():
    params = [Params(allowed_tokens=[97], no_repeat_ngram=1), forcing(b"fine")]
    options = {"max_new_tokens": 4, "strict": False, "stop": "ab"}
    failed, fine = run(["x", "y"], params, batch_size=1, **options)
    assert (failed.text, failed.tokens, failed.finish_reason) == ("a", [97], "error")
    assert "no allowed token" in failed.error
    assert fine == Completion("fine", [*b"fine"], "length")
    *_, last = generate_stream(tiny(), ATOMS, "x", params[0], **options)
    assert (last.token, last.text, last.finish_reason, last.error) == (
        -1,
        "a",
        "error",
        failed.error,
    )


def test_without_params_the_generation_config_is_followed():
    model, ids = like("llama"), [5, 6, 7]
    model.generation_config.update(repetition_penalty=50.0, forced_eos_token_id=258)
    theirs = model.generate(torch.tensor([ids]), max_new_tokens=12)[0, 3:].tolist()
    assert generate(model, ATOMS, [ids], max_new_tokens=12)[0].tokens == theirs
    model.generation_config.update(sequence_bias=[[[97], 1e4]], stop_strings=["aa"])
    assert generate(model, ATOMS, [ids], max_new_tokens=9) == [Completion("", [97, 97], "stop")]


def test_without_params_the_prompt_counts_unless_the_caller_says_not():
    model = like("llama")
    model.generation_config.update(sequence_bias=[[[97], 1e4]], no_repeat_ngram_size=1)
    found = [
        generate(model, ATOMS, "a", max_new_tokens=1, **options)[0].tokens == [97]
        for options in ({}, {"count_prompt": True}, {"count_prompt": False})
    ]
    assert found == [False, False, True]


@pytest.mark.parametrize("field", ["num_beams", "max_time", "num_return_sequences"])
def test_without_params_a_field_that_is_not_followed_is_an_error(field):
    model = like("llama")
    model.generation_config.update(do_sample=True, **{field: 4})
    with pytest.raises(ValueError, match=field):
        generate(model, ATOMS, "x", max_new_tokens=1)


def test_the_models_stop_strings_end_a_row_whatever_the_params():
    model = like("llama")
    model.generation_config.update(stop_strings="bc")
    assert generate(model, ATOMS, "x", forcing(b"abcd"), max_new_tokens=4)[0].text == "a"
    (bound,) = generate(
        model, ATOMS, "x", forcing(b"abcd"), max_new_tokens=4, grammar='root ::= "abcd"'
    )
    assert bound.text == "abcd"


def test_a_chat_takes_the_template_and_ends_on_the_tokenizers_eos():
    tokenizer = new_llama()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }} {% endfor %}{{ 'yes' * add_generation_prompt }}"
    )
    model, eos = like("llama", tokenizer, eos_token_id=0), tokenizer.eos_token_id
    chat = [{"role": "user", "content": "the cat"}]
    ids = tokenizer.encode("the cat yes", add_special_tokens=False)
    params = Params(temperature=0, forced={2: eos}, mask_ranges=[(0, 0)])
    talk, plain = generate(model, tokenizer, [chat, ids], params, max_new_tokens=5)
    assert (talk.tokens, talk.finish_reason) == (plain.tokens[:3], "stop")
    assert plain.finish_reason == "length"
    assert generate(model, tokenizer, chat, params, max_new_tokens=5) == [talk]
    ending = Params(temperature=0, logit_bias={eos: 99})
    (bound,) = generate(model, tokenizer, chat, ending, max_new_tokens=9, grammar='root ::= "no"')
    assert (bound.text, bound.tokens[-1]) == ("no", eos)
    with pytest.raises(ValueError, match="message 0 has no content"):
        generate(model, tokenizer, [{"role": "user", "text": "x"}], params, max_new_tokens=1)


class Stateful:
    def start(self, ids):
        self.ids = ids[:, :0]
        return self.push(ids)

    def push(self, ids):
        self.ids = torch.cat([self.ids, ids], 1)
        return tiny()(self.ids).logits[:, -1]


def test_a_stateful_model_gives_what_the_model_behind_it_gives():
    params, options = Params(seed=2, **ENDLESS), {"max_new_tokens": [3, 5, 2, 4, 6], "n": 2}
    assert generate(Stateful(), ATOMS, PROMPTS, params, **options) == run(
        PROMPTS, params, **options
    )
    assert len(generate(Stateful(), ATOMS, "x", max_new_tokens=1)[0].tokens) == 1
    with pytest.raises(ValueError, match="Stateful cannot take tokens back"):
        generate(Stateful(), ATOMS, "x", max_new_tokens=1, draft="lookup")
    with pytest.raises(TypeError, match=r"intervention needs .* not Stateful"):
        generate(Stateful(), ATOMS, "x", max_new_tokens=1, intervention=Intervention())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "n must"),
        ({"n": 2**21}, "n must"),
        ({"batch_size": 0}, "batch_size"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 1025}, "logprobs"),
        ({"max_new_tokens": [1, 2]}, "max_new_tokens"),
        ({"prompts": None}, "prompts must be"),
        ({"prompts": {"role": "user", "content": "x"}}, "A chat is a list"),
        ({"stop": ""}, "stop"),
        ({"strict": "no"}, "strict"),
        ({"prompts": [{"role": "user", "content": "x"}]}, "no chat template"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**{"prompts": "x", **arguments})


def test_without_params_an_eos_outside_the_vocabulary_is_passed_over():
    model = like("llama")
    model.generation_config.eos_token_id = 50256  # GPT-2's default, in a model made from scratch.
    greedy = generate(model, ATOMS, "x", GREEDY, max_new_tokens=3)
    assert generate(model, ATOMS, "x", max_new_tokens=3) == greedy
