"""An output that ends satisfies its JSON Schema."""

import json
import pickle
import random

import pytest

from atom_fast import Grammar, GrammarError
from tests.grammar.schemas import VOCABULARY, faults_of, outputs_under, random_document

ID = 1311768467463790321
NULL = {"type": "null"}
WRAPPER = {"name": "answer", "strict": True, "schema": NULL}
TAGGED = {"type": "object", "properties": {"a": {"const": "x"}}, "required": ["a"]}
RECORD = {
    "type": "object",
    "properties": {
        "a": {"type": "integer"},
        "ids": {"type": "array", "items": {"$ref": "#/$defs/id"}, "maxItems": 2},
        "next": {"anyOf": [{"$ref": "#/$defs/record"}, NULL]},
    },
    "required": ["ids"],
}
RECORDS = {"$ref": "#/$defs/record", "$defs": {"record": RECORD, "id": {"enum": [ID, 13, "x"]}}}


def takes(grammar, text):
    return bool(grammar.matcher().bitmasks([*text.encode(), 256])[-1].any())


def test_random_outputs_satisfy_random_schemas():
    checked = 0
    for seed in range(60):
        rng = random.Random(seed)
        schema = random_document(rng)
        for text in outputs_under(schema, rng, 3):
            assert not faults_of(text, schema), (seed, text)
            checked += 1
    assert checked > 80


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.0001"], ["0", "0.0"]),
        ({"minimum": 2, "exclusiveMinimum": True, "maximum": 2.25}, ["2.1"], ["2"]),
        ({"minimum": -0.7, "exclusiveMaximum": 0}, ["-0.1"], ["-0"]),
        ({"allOf": [{"exclusiveMaximum": -1}, {"minimum": -1.11}]}, ["-1.1", "-1.05"], ["-1"]),
        ({"exclusiveMaximum": 1}, ["0.9", "0.99", "0", '"a"'], ["1", "0." + "9" * 20]),
        ({"exclusiveMaximum": 1, "multipleOf": 0.1}, ["0.9"], ["0.99"]),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}, ["1", "2"], ["0", "3"]),
        ({"type": "integer", "maximum": ID}, [f"{ID - 10**5}"], [f"{ID + 1}"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63}, [f"{-ID}"], [f"{2**64}"]),
        ({"$ref": "#/a/b", "a": {"b": {"exclusiveMinimum": 0, "maximum": 0.5}}}, ["0.1"], ["0"]),
        ({"enum": [ID]}, [f"{ID}"], ["1311768467463790300", "1311768467463790336"]),
        (
            {"const": [-0.09502599753425969]},
            ["[ -0.09502599753425969]"],
            ["[-0.09502599753425968]"],
        ),
        (
            RECORDS,
            [f'{{"a": 1, "ids": [{ID}, 13]}}', f'{{"ids":[],"next":{{"ids":[{ID}],"next":null}}}}'],
            ["{}", '{"a":1}', f'{{"ids":[{ID + 1}]}}', '{"ids":[13,13,13]}', '{,"ids":[]}'],
        ),
        ({"properties": {"a": NULL}}, ['{"a":null,"b":1}'], ['{"a":null,"\\u0061":1}']),
        ({"patternProperties": {r"^\w+$": NULL}}, ['{"a":null}'], ['{"é":1}']),
        ({"patternProperties": {"^a": NULL}}, ['{"ab":null}'], ['{"\\u0061":1}']),
        (
            {"pattern": r"^\W\D[^\s].$"},
            ['"-aaa"'],
            ['"éaaa"', '"-٣aa"', '"-a\\u001ca"', '"-aa\\r"'],
        ),
        (
            {"format": "date"},
            ['"2024-02-29"', '"2000-02-29"', '"2023-12-31"', '"2023-02-28"'],
            ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"'],
        ),
        ({"format": "date-time"}, ['"2024-02-29T10:00:59Z"'], ['"2024-01-01T10:00:60Z"']),
        (
            {"properties": {"a": NULL, "c": NULL}, "propertyNames": {"enum": ["a", "b"]}},
            ['{"a":null,"b":1}', "1"],
            ['{"a":1}', '{"c":null}', '{"d":1}'],
        ),
        ({"propertyNames": {"type": "string"}}, ['{"a":1}'], ["{1:1}"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ['"-1.5"'], ['"-"', '""']),
        (WRAPPER, ["null"], ["1"]),
        ({"type": "json_schema", "json_schema": WRAPPER}, ["null"], ["1"]),
        ({"type": "json_schema", **WRAPPER}, ["null"], ["1"]),
        ({"type": "integer", **WRAPPER}, ["1"], ["null"]),
        ({"x-guidance": {"whitespace_flexible": False}}, ['{"a":[1,2]}'], ['{"a": 1}', "[ ]"]),
        (
            {"const": [ID, 1], "x-guidance": {"whitespace_flexible": False}},
            [f"[{ID},1]"],
            [f"[{ID}, 1]"],
        ),
    ],
)
def test_what_llguidance_alone_gets_wrong(schema, valid, invalid):
    given = json.dumps(schema)
    grammar = Grammar.from_json_schema(schema, VOCABULARY)
    assert [text for text in valid + invalid if takes(grammar, text)] == valid
    assert json.dumps(schema) == given


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"name": "f", "parameters": NULL}, r"any JSON.*\['name', 'parameters'\]"),
        ({"enum": [ID], "minimum": 0}, f"{ID} has too many digits"),
        ({"properties": {"a": {"const": ID}, "b": {"$ref": "#"}}}, f"{ID} has too many digits"),
        ({"minimum": 2**64}, "64 bits"),
        ({"minProperties": 2}, "a key may be repeated"),
        ({"multipleOf": 7e-9}, "too many digits"),
        ({"multipleOf": 4_000_000_007}, "too many digits"),
        ({"allOf": [{"multipleOf": 70_000}, {"multipleOf": 70_000}]}, "too many digits"),
        ({"pattern": "[[:alpha:]]"}, "different ways"),
        ({"properties": {"a": NULL, "b": {"uniqueItems": True}}}, "the field 'b': .*uniqueItems"),
        ({"properties": {"a": NULL}, "propertyNames": {"pattern": "b"}}, "propertyNames"),
        ({"discriminator": {"propertyName": "a"}, "oneOf": [TAGGED, TAGGED]}, "oneOf"),
        ({"x-guidance": 1}, "must be an object"),
        ({"format": []}, "malformed"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(GrammarError, match=cause):
        Grammar.from_json_schema(schema, VOCABULARY)


def test_a_pickle_keeps_the_corrections():
    assert takes(
        pickle.loads(pickle.dumps(Grammar.from_json_schema({"const": ID}, VOCABULARY))), f"{ID}"
    )


def test_an_earlier_pickle_is_corrected_and_always_loads():
    def loaded(schema):
        grammar = object.__new__(Grammar)
        grammar.__setstate__({"kind": "json_schema", "arguments": [json.dumps(schema), VOCABULARY]})
        return grammar

    assert not takes(loaded({"exclusiveMinimum": 0, "maximum": 0.5}), "0")
    with pytest.warns(UserWarning, match="minProperties"):
        assert takes(loaded({"minProperties": 2}), '{"a":1,"b":2}')
