"""Interventions as values, with no model."""

import dataclasses
import json
import pickle
import re
import subprocess
import sys

import pytest

from atom_fast import Intervention, SamplingParams

EVERY_FIELD = {
    "skip_layers": [3, 1],
    "zero_blocks": [[0, "attention"]],
    "scale_blocks": [[1, "ssm", 0.1]],
    "scale_layers": [[2, -1.5]],
    "zero_heads": [[0, 1]],
    "scale_heads": [[0, 2, 3.0]],
    "zero_neurons": [[1, 4, 4]],
    "scale_neurons": [[1, 0, 9, 2.0]],
    "zero_experts": [[0, 7]],
    "scale_experts": [[0, 6, 0.5]],
    "zero_tensors": ["b", "a"],
    "embed_edits": [{"token": 1, "scale": 0.0}, {"token": 2, "replace_with": 0}],
    "steer": [{"layer": 1, "a": "café 🙂", "b": "tea\n", "strength": 4.0}],
    "patch": [{"layer": 1, "head": 0, "source": "x", "all_positions": True}],
    "mask_tokens": [[5, 7]],
    "logit_bias": [[3, 1.0], [3, 1.0]],
}
FULL = Intervention.from_json(json.dumps(EVERY_FIELD))


def test_round_trip():
    assert json.loads(FULL.to_json()) == EVERY_FIELD
    assert Intervention(**EVERY_FIELD) == FULL == eval(repr(FULL))


def test_it_is_a_value():
    pickled = pickle.dumps(FULL)
    assert b"_interventions" not in pickled
    assert {FULL, pickle.loads(pickled), Intervention()} == {FULL, Intervention()}
    assert pickle.loads(pickle.dumps(Intervention())).to_json() == "{}"
    with pytest.raises(dataclasses.FrozenInstanceError):
        FULL.skip_layers = ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding):
    text = json.dumps(EVERY_FIELD, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    assert Intervention.from_json(text.encode(encoding)) == FULL
    assert Intervention.from_json("\ufeff" + text) == FULL


def test_null_is_absent():
    text = '{"steer": null, "patch": [{"layer": 0, "head": null, "source": "x"}]}'
    assert Intervention.from_json(text) == Intervention(patch=[{"layer": 0, "source": "x"}])


def test_merge():
    other = Intervention(skip_layers=[2, 1], zero_tensors=["a"], zero_heads=[[0, 0], [0, 1]])
    assert json.loads(FULL.merge(other).to_json()) == EVERY_FIELD | {
        "skip_layers": [1, 2, 3],
        "zero_tensors": ["a", "b"],
        "zero_heads": [[0, 1], [0, 0], [0, 1]],
    }


def test_is_empty_and_masks_token():
    assert Intervention.from_json('{"patch": []}').is_empty()
    assert not any(Intervention(**{key: items}).is_empty() for key, items in EVERY_FIELD.items())
    assert [token for token in range(10) if FULL.masks_token(token)] == [5, 6, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "must be an object, not []"),
        ('{"skip_layer": [1]}', "unknown field 'skip_layer'; did you mean 'skip_layers'?"),
        ('{"\\u001b": null}', r"unknown field '\x1b'"),
        ('{"steer": [], "steer": []}', "'steer' appears twice"),
        ('{"zero_tensors": "a"}', "zero_tensors must be an array, not 'a'"),
        ('{"skip_layers": [0, true]}', "skip_layers[1] must be an integer"),
        ('{"skip_layers": [-1]}', "not -1"),
        ('{"skip_layers": [1.5]}', "not 1.5"),
        ('{"zero_heads": [0, 1]}', "zero_heads[0] must be [layer, head], not 0"),
        ('{"zero_heads": [[0, 1, 2]]}', "must be [layer, head], not [0, 1, 2]"),
        ('{"zero_blocks": [[0, "mlp"]]}', "block must be one of attention, ffn, moe, ssm"),
        ('{"scale_layers": [[0, NaN]]}', "scale_layers[0]: factor must be a finite"),
        ('{"scale_layers": [[0, true]]}', "not True"),
        ('{"logit_bias": [[0, 1e39]]}', "bias must be a finite float32"),
        ('{"mask_tokens": [[2, 1]]}', "mask_tokens[0]: first (2) is above last (1)"),
        ('{"patch": [{"layer": 0}]}', "patch[0] lacks the field 'source'"),
        ('{"patch": [{"layer": 0, "source": "\\ud800"}]}', "half of a surrogate pair"),
        ('{"patch": [{"layer": 0, "source": "", "all_positions": 1}]}', "true or false"),
        ('{"embed_edits": [{"token": 0, "x": 1}]}', "embed_edits[0] has the unknown field 'x'"),
        pytest.param('{"scale_layers": [[0, 1' + "0" * 400 + "]]}", "finite", id="huge number"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_documents(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Intervention.from_json(text)


def test_the_length_limit():
    assert Intervention.from_json("{}".ljust(1 << 24)).is_empty()
    with pytest.raises(ValueError, match="limit of 16,777,216"):
        Intervention.from_json("{}".ljust((1 << 24) + 1))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"temperature": 0}),
        (dict.fromkeys(("temperature", "top_k", "top_p", "seed", "forced")), {"temperature": 0}),
        ({"temperature": -1, "seed": 0}, {"temperature": 0, "seed": 0}),
        ({"forced": [[2, 5], [0, 1], [2, 6]]}, {"temperature": 0, "forced": {0: 1, 2: 5}}),
        ({"temperature": 0.7, "top_k": 4, "top_p": 0.9, "seed": 2**64 - 1}, None),
    ],
)
def test_the_sampling_object(given, expected):
    assert Intervention.sampling_from_json(json.dumps(given)) == SamplingParams(**expected or given)


@pytest.mark.parametrize(
    "given", [{"min_p": 0.1}, {"top_p": 2}, {"top_k": True}, {"seed": -1}, {"forced": [[1]]}]
)
def test_bad_sampling_objects(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        Intervention.sampling_from_json(json.dumps(given))


def test_reading_needs_no_transformers():
    code = (
        "import sys, atom_fast; atom_fast.Intervention(); sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
