"""What is read from transformers' frames is there, and its absence is an error."""

import inspect

import pytest
import transformers
from transformers.generation import utils

from atom_fast import SamplerLogitsProcessor, custom_generate
from atom_fast._adapters.generate_call import call_identity
from tests.decoding.test_logits_processor import PARAMS, PROMPTS, dead_end, generate, tiny


def test_a_call_has_one_identity_which_its_assistant_shares():
    model, config = tiny(0), transformers.GenerationConfig(max_new_tokens=4)
    calls = []

    def note(ids, scores):
        calls[-1].append(call_identity())
        return scores

    for options in ({}, {}, {"assistant_model": tiny(1)}):
        calls.append([])
        model.generate(PROMPTS[:1], config, [note], **options)
    assert len(calls[2]) > len(calls[0]) == 4
    assert [len(set(map(id, each))) for each in calls] == [1, 1, 1]
    assert len({id(None), *(id(each[0]) for each in calls)}) == 4
    assert call_identity() is None


def renamed(monkeypatch, method, name):
    """Gives a variable another name, as a later release might."""
    function = inspect.unwrap(getattr(utils.GenerationMixin, method))
    code = function.__code__
    fields = {
        field: tuple(each + "_2" * (each == name) for each in getattr(code, field))
        for field in ("co_varnames", "co_cellvars")
    }
    monkeypatch.setattr(function, "__code__", code.replace(**fields))


@pytest.mark.parametrize(
    "name", ["streamer", "assistant_model", "synced_gpus", "logits_processor", "kwargs"]
)
def test_a_renamed_argument_stops_custom_generate(monkeypatch, name):
    renamed(monkeypatch, "generate", name)
    with pytest.raises(RuntimeError, match=f"cannot find '{name}' in generate of transformers"):
        tiny(0).generate(PROMPTS, max_new_tokens=1, custom_generate=custom_generate)


def test_a_lost_decorator_stops_custom_generate():
    bare = inspect.unwrap(utils.GenerationMixin.generate)
    with pytest.raises(RuntimeError, match="cannot find"):
        bare(tiny(0), PROMPTS, max_new_tokens=1, custom_generate=custom_generate)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("generate", "generation_config"),
        ("generate", "model_kwargs"),
        ("_sample", "unfinished_sequences"),
    ],
)
def test_a_renamed_variable_stops_the_processor(monkeypatch, method, name):
    renamed(monkeypatch, method, name)
    with pytest.raises(RuntimeError, match=f"cannot find '{name}' in {method} of transformers"):
        generate(tiny(0), dead_end(0, 6), SamplerLogitsProcessor(PARAMS, count_prompt=True))
