"""Inputs where a part could vanish uncounted, or a count could mislead."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from atom_fast import CorpusError
from tests.corpus.support import assert_holds, build, json_lines, numbered, refusal, run, write


def test_a_broken_chat_is_not_hidden_by_a_title():
    record = {"text": "title", "messages": [{"role": "user", "content": None}]}
    assert "'messages'" in refusal(write("a.jsonl", json.dumps(record)))


def test_an_input_is_not_replaced_by_the_manifest():
    path = write("w/manifest.json", '["mine"]')
    with pytest.raises(CorpusError, match="is an input"):
        build("w", "w", overwrite=True)
    assert path.read_text() == '["mine"]'


def test_an_object_that_starts_on_its_first_line():
    build(write("a.json", '{"text": "one",\n "id": 1}'))
    assert_holds(["one"])


def test_objects_go_on_after_a_stray_brace():
    spread = [json.dumps({"text": text}, indent=1) for text in ("one", "two", "three")]
    manifest = build(write("a.json", "\n".join([spread[0], "}", *spread[1:]])), skip_bad=True)
    assert manifest.skipped == {"bad_json": 1}
    assert_holds(["one", "two", "three"])


def test_items_joined_by_stray_quotes_are_reported_with_their_lines():
    manifest = build(write("a.json", '["a",\n"b"x",\n"c",\n"d"x",\n"e"]'), skip_bad=True)
    assert "lines 2 to 4" in manifest.skipped_examples[0]
    assert_holds(["a", "e"])


def test_a_damaged_row_group_costs_only_its_rows():
    texts = numbered(30)
    pq.write_table(pa.table({"text": texts}), "a.parquet", row_group_size=10, use_dictionary=False)
    start = pq.read_metadata("a.parquet").row_group(1).column(0).data_page_offset
    content = bytearray(Path("a.parquet").read_bytes())
    content[start : start + 16] = b"\xff" * 16
    manifest = build(write("a.parquet", content), skip_bad=True)
    assert manifest.skipped == {"damaged": 10}
    assert "row 11" in manifest.skipped_examples[0]
    assert_holds(texts[:10] + texts[20:])


def test_a_column_that_python_cannot_hold():
    pq.write_table(pa.table({"text": pa.array([2**62], pa.timestamp("ms"))}), "a.parquet")
    assert "row 1: no text" in refusal("a.parquet")


@pytest.mark.parametrize("content", ["a\nb\n", "a\nb", "a\r\nb\r\n"])
def test_lines_as_documents_leave_none_empty(content):
    result = run(
        "corpus", write("a.txt", content), "-o", "out", "--separator", r"\r\n", "--val-share", 0
    )
    assert "left out" not in result.output
    assert_holds(["a", "b"])


def test_a_recursive_glob_repeats_no_file():
    write("d/e/a.jsonl", json_lines(["one"]))
    assert build("d/**").counts["repeated_files"] == 0
