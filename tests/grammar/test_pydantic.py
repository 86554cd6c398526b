"""A Pydantic model accepts each output of its grammar, and the output has only its fields."""

import collections
import dataclasses
import datetime
import enum
import json
import pickle
import random
import re
import subprocess
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from atom_fast import Grammar, GrammarError
from tests.grammar.schemas import VOCABULARY, outputs_under
from tests.grammar.test_schema import takes

Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"}, type=str)
Level = enum.IntEnum("Level", ["LOW", "HIGH"])
Before = pydantic.BeforeValidator(lambda value: value)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    leader: "Cat | Pack" = Field(discriminator="kind", description="Who goes first")


class Tree(BaseModel):
    weight: float = float("inf")
    below: list["Tree"] = []


class Renamed(BaseModel):
    first: bool = Field(alias="First one")
    second: bool = Field(validation_alias=pydantic.AliasChoices("b", "c"))


class Tidy(BaseModel, str_strip_whitespace=True, str_min_length=2, allow_inf_nan=False):
    name: str
    size: float


class Open(BaseModel, extra="allow"):
    cat: Cat


@dataclasses.dataclass
class Point:
    x: int = 0


# As `EmailStr` describes itself. That one needs a further package.
Email = Annotated[str, Field(json_schema_extra={"format": "email"})]
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Price = pydantic.condecimal(gt=0, max_digits=5, decimal_places=2)
UUID = "0a1b2c3d-0000-4000-8000-00000000000f"

# A type, values that it must take, and values that it must not.
CASES = {
    "union": (list[Pet] | None, ['[{"kind":"pup"},{"kind":"cat"}]', "null"], ["[{}]"]),
    "recursive union": (
        Pack,
        ['{"kind":"pack","leader":{"kind":"pack","leader":{"kind":"cat"}}}'],
        ['{"kind":"pack","leader":{}}'],
    ),
    "recursive": (Tree, ['{"below":[{"weight":1}]}'], ['{"below":[{"more":1}]}']),
    "dataclass": (Point, ['{"x":1}'], ['{"y":1}']),
    "extra": (Open, ['{"cat":{},"more":1}'], ['{"cat":{"more":1}}']),
    "aliases": (Renamed, ['{"First one":true,"b":true}'], ['{"first":true,"b":true}']),
    "config": (
        Tidy,
        ['{"name":"a b","size":1}'],
        ['{"name":"a ","size":1}', '{"name":"ab","size":1e999}'],
    ),
    "path": (Path, ['"a/b.txt"'], ["1"]),
    "uuid": (pydantic.UUID4, [f'"{UUID}"'], [f'"{UUID.replace("-4", "-1")}"']),
    "enums": (tuple[Colour, Level], ['["red",2]'], ['["red"]', '["RED",2]']),
    "any keys": (dict[str, Any], ['{"x":{"y":[]}}'], ["[]"]),
    "literal keys": (dict[Literal["a", "b"], int], ['{"a":1,"b":2}', "{}"], ['{"c":1}']),
    "enum keys": (dict[Colour, dict[Level, Cat]], ['{"red":{"2":{}}}'], ['{"red":{"3":{}}}']),
    "number keys": (dict[int, dict[float, bool]], ['{"-1":{"0.5":true}}'], ['{"a":{}}']),
    "date keys": (dict[datetime.date, int], ['{"2024-02-29":1}'], ['{"2100-02-29":1}']),
    "short keys": (dict[pydantic.constr(max_length=2), int], ['{"ab":1}'], ['{"abc":1}']),
    "pattern keys": (dict[pydantic.constr(pattern="^a+$"), int], ['{"aa":1}'], ['{"b":1}']),
    "counter": (collections.Counter[int], ['{"1":1}'], ['{"a":1}']),
    "sets": (tuple[set[Colour], frozenset], ['[["red"],[1]]'], ["[[],[[]]]"]),
    "datetime": (datetime.datetime, ['"2024-02-29T10:00:00Z"'], ['"soon"']),
    "naive": (pydantic.NaiveDatetime, ['"2024-02-29T10:00:00"'], ['"2024-02-29T10:00:00Z"']),
    "duration": (datetime.timedelta, ['"P1DT2H"'], ['"P9999999999D"']),
    "decimal": (Decimal, ["-1.5"], ['"a"', "1e999"]),
    "price": (Price, ["999.99", "0.01", "5"], ["0", "1000", "0.001"]),
    "digits": (pydantic.condecimal(max_digits=3), ["999", "9.99"], ["99.99"]),
    "fraction": (pydantic.condecimal(max_digits=2, decimal_places=2), ["-0.25"], ["0"]),
    "late bound": (Annotated[int | float, Field(gt=3)], ["3.5"], ["3"]),
    "late pattern": (Annotated[str, Before, Field(pattern="^a$")], ['"a"'], ['"b"']),
    "bytes": (pydantic.conbytes(max_length=1), ['"a"'], ['"é"']),
    "address": (pydantic.IPvAnyAddress, ['"::1"', '"10.0.0.1"'], ['"a"']),
    "email": (Email, ['"a.b@c-d.info"'], ['"a@b"', '"a@b.test"', '"a..b@c.de"']),
    "url": (
        pydantic.HttpUrl,
        ['"https://a.org:8080/b?c=d#e"'],
        ['"ftp://a.org"', '"http://a:99999"', '"http://a.999"'],
    ),
    "any url": (pydantic.AnyUrl, ['"s3://a/b"', '"file:///a"'], ['"file://a:1"']),
}


def holding(kind):
    return pydantic.create_model("Order", item=(kind, ...))


@pytest.mark.parametrize(("kind", "valid", "invalid"), CASES.values(), ids=CASES)
def test_a_model_accepts_the_outputs_of_its_grammar(kind, valid, invalid):
    model = holding(kind)
    grammar = Grammar.from_json_schema(model, VOCABULARY)
    assert [each for each in valid + invalid if takes(grammar, f'{{"item":{each}}}')] == valid
    outputs = list(outputs_under(model, random.Random(0), 30))
    assert outputs
    for text in outputs + [f'{{"item":{each}}}' for each in valid]:
        model.model_validate_json(text)
        assert list(json.loads(text)) == ["item"]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (pydantic.PastDate, "a bound on a date"),
        (list[pydantic.FilePath], "whether a path exists"),
        (pydantic.conset(int, min_length=2), "a set's min_length"),
        (dict[pydantic.PositiveInt, int], "the dict's keys"),
        (pydantic.Json, "the type 'json'"),
        (Callable, "no JSON form"),
        (Annotated[str, Field(gt="m")], "gt='m'"),
        (Annotated[int, Field(validation_alias=pydantic.AliasPath("a", 0))], "AliasPath"),
        (re.Pattern, "format: regex"),
        (Annotated[str, Field(pattern=re.compile("(?=a)"))], "look-around"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_fields_name(kind, cause):
    class Order(BaseModel):
        before: "Order | None"
        item: kind
        count: int

    with pytest.raises(GrammarError, match=f"(?s)^in the field 'item' of Order: .*{cause}"):
        Grammar.from_json_schema(holding(list[Order]), VOCABULARY)


def test_a_models_own_schema_keeps_its_meaning_and_a_pickle_needs_no_model():
    model, text = holding(int), '{"item":1,"more":2}'
    assert takes(Grammar.from_json_schema(model.model_json_schema(), VOCABULARY), text)
    loaded = pickle.loads(pickle.dumps(Grammar.from_json_schema(model, VOCABULARY)))
    assert (takes(loaded, text), takes(loaded, '{"item":1}')) == (False, True)


@pytest.mark.parametrize("union", ["oneOf", "anyOf"])
def test_the_strict_schema_of_openais_client(union):
    fields = {"pack": Pack, "id": pydantic.UUID4, "file": Path, "sums": dict[Colour, int]}
    model = pydantic.create_model("Order", **{name: (x, ...) for name, x in fields.items()})
    schema = model.model_json_schema()
    with pytest.raises(GrammarError, match="in the field 'leader' of Pack"):
        Grammar.from_json_schema(schema, VOCABULARY)  # Its tags may be left out.
    for each in (schema, schema["$defs"]["Cat"], schema["$defs"]["Pack"]):
        each.update(required=list(each["properties"]), additionalProperties=False)
    schema = json.loads(json.dumps(schema).replace("oneOf", union))  # The client writes anyOf.
    wrapped = {"type": "json_schema", "json_schema": {"strict": True, "schema": schema}}
    pack = {"kind": "pack", "leader": {"kind": "pack", "leader": {"kind": "cat"}}}
    order = {"pack": pack, "id": UUID, "file": "a", "sums": {"red": 1}}
    grammar = Grammar.from_json_schema(wrapped, VOCABULARY)
    assert takes(grammar, json.dumps(order))
    assert not takes(grammar, json.dumps({**order, "sums": {"green": 1}}))


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="model class, not an instance of Cat"):
        Grammar.from_json_schema(Cat(), VOCABULARY)


def test_a_schema_needs_no_pydantic():
    program = (
        "import sys; sys.modules['pydantic'] = None; from atom_fast import Grammar, Vocabulary; "
        "Grammar.from_json_schema({'type': 'null'}, Vocabulary.atom_stream())"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
