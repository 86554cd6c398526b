"""Which fields hold a record's text, in every format that has fields."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from atom_fast.corpus import Manifest
from tests.corpus.support import assert_holds, build, csv_text, refusal, run, write, write_arrow

ALPACA = [
    {"instruction": "Add", "input": "2+2", "output": "4"},
    {"instruction": "Greet", "input": "", "output": "Hi"},
    {"instruction": "Part", "input": None, "output": "Bye"},
]


@pytest.fixture(params=["jsonl", "json", "csv", "parquet", "arrow"])
def save(request):
    def save(records):
        name = f"a.{request.param}"
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(records), name)
        elif request.param == "arrow":
            write_arrow(name, pa.Table.from_pylist(records))
        elif request.param == "csv":
            write(name, csv_text([records[0], *(record.values() for record in records)]))
        elif request.param == "json":
            write(name, json.dumps(records, indent=1))
        else:
            write(name, "\n".join(map(json.dumps, records)))
        return name

    return save


@pytest.mark.filterwarnings("error")
def test_several_fields_are_joined(save):
    flags = ["--field", "instruction", "--field", "input", "--field", "output"]
    assert run("corpus", save(ALPACA), *flags, "-o", "out", "--val-share", 0).exit_code == 0
    assert_holds(["Add\n2+2\n4", "Greet\nHi", "Part\nBye"])
    assert build(save(ALPACA), "again", **Manifest.read("out").settings).shards == (
        Manifest.read("out").shards
    )


def test_fields_come_in_the_order_given_and_in_any_case(save):
    build(save(ALPACA[:1]), field=("OUTPUT", "instruction"))
    assert_holds(["4\nAdd"])


def test_a_misspelt_field_is_refused(save):
    assert "'ouput'" in refusal(save(ALPACA), field=["instruction", "ouput"], skip_bad=True)


def test_the_fields_are_listed_if_none_is_usual(save):
    assert "['instruction', 'input', 'output']" in refusal(save(ALPACA))


def test_null_is_empty(save):
    manifest = build(save([{"id": 1, "Text": None}, {"id": 2, "Text": "a"}]))
    assert (manifest.counts["empty"], manifest.skipped) == (1, {})
    assert_holds(["a"])


def test_a_field_that_some_records_lack():
    write("a.jsonl", '{"q": "a", "a": "b"}\n{"q": "c"}\n{"q": ["d", "e"], "a": "f"}')
    with pytest.warns(UserWarning, match="'a' is missing from 1 of 3 records"):
        build("a.jsonl", field=["q", "a"])
    assert_holds(["a\nb", "c", "d\ne\nf"])


def test_names_that_differ_only_in_case():
    assert "'Text' and 'TEXT'" in refusal(write("a.jsonl", '{"Text": "a", "TEXT": "b"}'))


@pytest.mark.parametrize("field", ["body", ["body"], ("body", "body")])
def test_one_field_is_saved_as_a_string(field):
    assert build(write("a.jsonl", '{"body": "a"}'), field=field).settings["field"] == "body"


@pytest.mark.parametrize("field", [["a", ""], ["a", None], [1], {"a"}, b"a"], ids=repr)
def test_what_is_no_field(field):
    assert refusal(write("a.jsonl", '{"a": "a"}'), field=field).startswith("field must be")
