"""JSON Lines, JSON arrays and Parquet."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.support import (
    COMPRESSORS,
    TEXTS,
    assert_holds,
    build,
    csv_text,
    json_lines,
    numbered,
    rebuild,
    refusal,
    sizes,
    write,
    write_arrow,
)

LINES = json_lines(TEXTS)
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False) + "\n"
SAVED = {
    "clean": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\r\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
CHAT = [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Yes.\nHello."}]
CHAT_TEXT = "user: Hi?\nassistant: Yes.\nHello."


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", LINES), ("A.NDJSON", LINES), ("a.json", ARRAY), ("lines.JSON", LINES)],
    ids=["jsonl", "ndjson", "array", "lines as json"],
)
def test_files_as_people_save_them(name, content, saved):
    build(write(name, SAVED[saved](content)))
    assert_holds(TEXTS)


@pytest.mark.parametrize(("suffix", "compress"), COMPRESSORS.items())
def test_every_format_may_be_compressed(suffix, compress):
    pq.write_table(pa.table({"text": TEXTS}), "plain")
    write(f"in/a.jsonl.{suffix}", compress(LINES.encode("utf-16")))
    write(f"in/b.json.{suffix}", compress(ARRAY.encode()))
    write(f"in/c.parquet.{suffix}", compress(Path("plain").read_bytes()))
    write_arrow("plain", pa.table({"text": TEXTS}))
    write(f"in/d.arrow.{suffix}", compress(Path("plain").read_bytes()))
    write(f"in/e.csv.{suffix}", compress(csv_text([["text"], *zip(TEXTS)]).encode()))
    write("in/no suffix.jsonl", compress(LINES.encode()))
    build("in")
    assert_holds(TEXTS * 6)


def test_a_json_file_of_one_object():
    build(write("a.json", json.dumps({"id": [1, 2], "text": TEXTS[0]}, indent=2)))
    assert_holds(TEXTS[:1])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_named_encoding(name):
    build(write(name, json_lines(["été"]).encode("cp1252")), encoding="cp1252")
    assert_holds(["été"])


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ("a bare string", "a bare string"),
        ({"content": "x"}, "x"),
        ({"text": "same", "content": "same"}, "same"),
        ({"text": None, "content": "x"}, "x"),
        ({"Text": "a"}, "a"),
        ({"Text": "other", "text": "a"}, "a"),
        ({"text": None, "CONTENT": "a"}, "a"),
        ({"text": ["a", "", "b", None]}, "a\n\nb"),
        ({"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}, "a\nb"),
        ({"text": "a", "conversation": "c1", "system": "s"}, "a"),
        ({"meta": {"text": "inner"}, "text": "outer"}, "outer"),
        ({"text": "\ufeff\r\n a\0b|c \r\n"}, "\ufeff\r\n a\0b|c \r\n"),
        ({"text": "🎹", "score": float("nan"), "id": 10**30}, "🎹"),
        ({"messages": CHAT}, CHAT_TEXT),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}, "user: a"),
    ],
)
def test_the_text_of_a_record(record, text):
    write("in/a.jsonl", json.dumps(record))
    write("in/b.json", json.dumps([record]))
    build("in")
    assert_holds([text, text])


def test_only_a_line_feed_ends_a_line():
    text = "a\u2028b\u2029c\x85d"
    build(write("a.jsonl", json_lines([text])))
    assert_holds([text])


@pytest.mark.parametrize(
    ("field", "text"), [("body", "b"), ("content", "c"), ("messages", CHAT_TEXT)]
)
def test_field_chooses(field, text):
    record = {"text": "t", "content": "c", "body": "b", "messages": CHAT}
    write("in/a.jsonl", json.dumps(record))
    pq.write_table(pa.Table.from_pylist([record]), "in/b.parquet")
    build("in", field=field)
    assert_holds([text, text])


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
@pytest.mark.parametrize(("name", "column"), [("a.parquet", "text"), ("A.PQ", "content")])
def test_parquet_rows_keep_their_order(name, column, kind):
    texts = numbered(30)
    pq.write_table(pa.table({"id": range(30), column: pa.array(texts, kind)}), name, 7)
    with sizes(TASK_BYTES=300):
        build(name)
    assert_holds(texts)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("block", [50, 1 << 20])
def test_arrow_in_both_forms(new, block):
    texts = numbered(30)
    with sizes(BLOCK_BYTES=block):
        build(write_arrow("a.arrow", pa.table({"id": range(30), "Text": texts}), new, rows=20))
    assert_holds(texts)


@pytest.mark.parametrize("name", ["a.arrow", "a.arrow.gz"])
def test_arrow_streams_that_were_joined(name):
    tables = [{"text": TEXTS}, {"id": [1], "messages": [CHAT]}, {"content": ["last"]}]
    content = b"".join(write_arrow("part", pa.table(each)).read_bytes() for each in tables)
    build(write(name, COMPRESSORS["gz"](content) if name.endswith("gz") else content))
    assert_holds([*TEXTS, CHAT_TEXT, "last"])


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_joined_files_with_footers_are_refused(name):
    parts = []
    for text in ("one", "two"):
        if name == "a.parquet":
            pq.write_table(pa.table({"text": [text]}), name)
        else:
            write_arrow(name, pa.table({"text": [text]}), pa.ipc.new_file)
        parts.append(Path(name).read_bytes())
    assert "files are joined" in refusal(write(name, b"".join(parts)))


def test_bytes_after_an_arrow_stream_are_not_ignored():
    content = write_arrow("a.arrow", pa.table({"text": TEXTS})).read_bytes()
    assert "damaged" in refusal(write("a.arrow", content + content[:20]))


@pytest.mark.parametrize(("suffix", "padding"), [("xz", b"\0" * 8), ("bz2", b"")])
def test_archives_that_were_joined(suffix, padding):
    streams = [COMPRESSORS[suffix](json_lines([text]).encode()) + padding for text in TEXTS]
    with sizes(BLOCK_BYTES=7):
        build(write(f"a.jsonl.{suffix}", b"".join(streams)))
    assert_holds(TEXTS)


def test_parquet_chat():
    pq.write_table(pa.table({"messages": [CHAT, CHAT[:1]]}), "a.parquet")
    build("a.parquet")
    assert_holds([CHAT_TEXT, "user: Hi?"])


strings = st.text('ab "\\[]{},:\n\ré🎹', max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=4,
)
records = st.lists(values | st.fixed_dictionaries({"meta": values, "text": strings}), max_size=6)


@settings(max_examples=100)
@given(
    records,
    st.sampled_from(["array", "indented", "lines"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([1, 2, 3, 7, 4096]),
    st.sampled_from([30, 100, 4096]),
)
def test_records_agree_with_json_loads(items, layout, escaped, encoding, block, task):
    items = ["Z", *items]
    if layout == "lines":
        content = "\n".join(json.dumps(item, ensure_ascii=escaped) for item in items)
    else:
        content = json.dumps(items, ensure_ascii=escaped, indent={"indented": 1}.get(layout))
    path = write("a.jsonl" if layout == "lines" else "a.json", content.encode(encoding))
    with sizes(BLOCK_BYTES=block, TASK_BYTES=task):
        manifest = rebuild(path, skip_bad=True)

    found = [item.get("text") if isinstance(item, dict) else item for item in items]
    texts = [text for text in found if isinstance(text, str)]
    assert_holds([text for text in texts if text])
    assert manifest.counts["empty"] == texts.count("")
    assert manifest.counts["skipped"] == len(items) - len(texts)
    assert set(manifest.skipped) <= {"no_text"}
