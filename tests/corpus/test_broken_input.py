"""Broken input stops the build with its place and cause, or is skipped and counted."""

import gzip
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpus.support import (
    COMPRESSORS,
    assert_holds,
    build,
    json_lines,
    numbered,
    refusal,
    sizes,
    texts_in,
    write,
    write_arrow,
)

BAD_RECORDS = {
    "latin-1": (b'{"text": "caf\xe9"}', "bad_encoding", "--encoding"),
    "encoded surrogate": (b'{"text": "\xed\xa0\xbd"}', "bad_encoding", "--encoding"),
    "bare word": (b'{"text": oops}', "bad_json", "JSON"),
    "bad escape": (b'{"text": "\\q"}', "bad_json", "JSON"),
    "high half": (b'{"text": "a\\ud83d"}', "lone_surrogate", "surrogate"),
    "low half": (b'"\\ude00b"', "lone_surrogate", "surrogate"),
    "other field": (b'{"body": "a"}', "no_text", "--field"),
    "number": (b'{"text": 5}', "no_text", "text"),
    "no object": (b"5", "no_text", "text"),
    "bad chat": (b'{"messages": [5]}', "no_text", "message|text"),
    "two texts": (b'{"text": "a", "content": "b"}', "ambiguous_text", "--field"),
    "long": (b'{"text": "' + b"x" * 30_000 + b'"}', "over_limit", "limit|over|more than"),
    # The limit is Python's own. From 3.14 on it is whatever the stack holds.
    "deep": (b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}", "over_limit", "deep|nest"),
}


@pytest.fixture(params=[{}, {"BLOCK_BYTES": 5, "TASK_BYTES": 24}], ids=["whole", "divided"])
def _divided(request):
    with sizes(MAX_RECORD_BYTES=20_000, IN_PLACE_BYTES=0, **request.param):
        yield


def assert_place(message, name, line):
    assert re.search(rf"{re.escape(name)}\W+(line |row )?{line}\b", message), message


def assert_stops_or_skips(name, line, cause, words, kept, **options):
    message = refusal(name, **options)
    assert_place(message, name, line)
    assert re.search(words, message), message
    manifest = build(name, skip_bad=True, **options)
    assert (manifest.skipped, manifest.counts["skipped"]) == ({cause: 1}, 1)
    assert_place(manifest.skipped_examples[0], name, line)
    assert_holds(kept)


@pytest.mark.parametrize("tiny", [False, True], ids=["whole", "divided"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("case", BAD_RECORDS)
def test_a_bad_record(case, name, tiny):
    record, cause, words = BAD_RECORDS[case]
    if name == "a.jsonl":
        write(name, b'{"text": "one"}\n\n{"text": "two"}\r\n%b\n"three"\n' % record)
    else:
        write(name, b'[{"text": "one"},\n\n{"text": "two"},\r\n%b,\n"three"]\n' % record)
    small = {"BLOCK_BYTES": 5 + len(record) // 20, "TASK_BYTES": 16 + len(record) // 5}
    most = 2 * len(record) if case == "deep" else 20_000
    with sizes(MAX_RECORD_BYTES=most, **(small if tiny else {})):
        assert_stops_or_skips(name, 4, cause, words, ["one", "two", "three"])


@pytest.mark.parametrize("line", ['{"text": "a"', '{"text": "a"} {"text": "b"}', '"a",'])
def test_a_line_that_is_not_one_value(line):
    write("a.jsonl", f'"one"\n{line}\n"two"\n')
    assert_stops_or_skips("a.jsonl", 2, "bad_json", "JSON", ["one", "two"])


def test_a_line_of_zeros_as_a_crash_leaves():
    write("a.jsonl", '"one"\n\0\0\n"two"\n')
    assert_place(refusal("a.jsonl"), "a.jsonl", 2)
    assert build("a.jsonl", skip_bad=True).counts["skipped"] == 1
    assert_holds(["one", "two"])


@pytest.mark.parametrize("content", ['["a" "b"]', '["a",, "b"]', '["a"] b', '["a"}', '[,"a"]'])
def test_an_array_with_bad_punctuation(content):
    assert_place(refusal(write("a.json", f"\n{content}")), "a.json", 2)


@pytest.mark.usefixtures("_divided")
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"one\n|two\r\n|fine\ncaf\xe9\n|three", "--encoding"),
        (b"one\n|two\r\n|fine\na\0b\n|three", "NUL"),
        (b"one\n|two\r\n|three|fine\n\xf0\x9f", "--encoding"),
        ("one\n|two\r\n|fine\n\ud83d!\n|three".encode("utf-16", "surrogatepass"), "(?i)utf-16"),
    ],
    ids=["latin-1", "nul", "cut character", "utf-16"],
)
def test_bad_bytes_in_a_text_file(content, words):
    write("a.txt", content)
    assert_stops_or_skips("a.txt", 4, "bad_encoding", words, ["one", "two", "three"], separator="|")


def test_utf16_without_a_mark_is_not_taken_for_utf8():
    assert "--encoding" in refusal(write("a.txt", "plain words".encode("utf-16-le")))


@pytest.mark.usefixtures("_divided")
@pytest.mark.parametrize("rest", ["", ",", ', {"text": "thr', ', {"text"'])
def test_an_array_that_ends_early(rest):
    write("a.json", '["one",\n{"text": "two"}' + rest)
    assert_stops_or_skips("a.json", 2, "truncated", "ends|truncated", ["one", "two"])


@pytest.mark.parametrize("kind", ["jsonl", "txt"])
@pytest.mark.parametrize(("suffix", "compress"), COMPRESSORS.items())
def test_a_truncated_archive_keeps_only_whole_documents(suffix, compress, kind):
    texts = numbered(40)
    raw = (json_lines(texts) if kind == "jsonl" else "|".join(texts)).encode()
    half = len(raw) // 2
    path = write(f"a.{kind}.{suffix}", compress(raw[:half]) + compress(raw[half:])[:-60])
    options = {"separator": "|"} if kind == "txt" else {}
    assert re.search(rf"{path}.*(ends|truncated)", refusal(path, **options))
    with sizes(BLOCK_BYTES=64):
        assert build(path, skip_bad=True, **options).skipped == {"truncated": 1}
    kept = len(texts_in())
    assert 10 < kept < 40
    assert_holds(texts[:kept])


def with_a_wrong_checksum():
    archive = bytearray(gzip.compress(json_lines(numbered(40)).encode()))
    archive[-6] ^= 1
    return archive


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", with_a_wrong_checksum()),
        ("a.txt.gz", b"this was never compressed"),
        ("a.txt.zst", b"this was never compressed"),
        ("a.parquet", b"PAR1 and no more of it"),
        ("a.parquet", b""),
        ("a.txt.xz", b"this was never compressed"),
        ("a.txt.xz", COMPRESSORS["xz"](b"one") + b"?" + COMPRESSORS["xz"](b"two")[1:]),
        ("a.txt.bz2", COMPRESSORS["bz2"](b"one") + b"?" + COMPRESSORS["bz2"](b"two")[1:]),
        ("a.arrow", b"ARROW1 and no more of it"),
        ("a.arrow", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_skipped_whole(name, content):
    sources = [write(name, content), write("b.txt", "kept")]
    assert name in refusal(sources)
    with sizes(BLOCK_BYTES=64):
        assert build(sources, skip_bad=True).skipped == {"damaged": 1}
    assert_holds(["kept"])


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.zst", "a.csv.xz", "a.txt.bz2"])
def test_an_archive_of_no_bytes_is_a_failed_download(name):
    assert name in refusal([write(name, b""), write("b.txt", "kept")])


@pytest.mark.usefixtures("_divided")
@pytest.mark.parametrize(
    ("value", "cause"),
    [(b"x" * 30_000, "over_limit"), (b"\xe9", "bad_encoding")],
)
def test_a_bad_parquet_row(value, cause):
    column = pa.array([b"a", b"b", b"c", value, b"d"], pa.binary()).view(pa.string())
    pq.write_table(pa.table({"text": column}), "a.parquet", row_group_size=2)
    assert_stops_or_skips("a.parquet", 4, cause, "row", list("abcd"))


def test_a_parquet_page_with_a_wrong_checksum():
    table = pa.table({"text": ["ferry", "piano"]})
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, "a.parquet", 1, **options)
    write("a.parquet", Path("a.parquet").read_bytes().replace(b"piano", b"pixno"))
    assert_stops_or_skips("a.parquet", 2, "damaged", "damaged", ["ferry"])


def test_arrow_offsets_that_point_outside_the_text():
    content = write_arrow("a.arrow", pa.table({"text": ["ferry", "piano"]})).read_bytes()
    write("a.arrow", content.replace(b"\5\0\0\0\n\0\0\0", b"\5\0\0\x7f\n\0\0\0"))
    assert "damaged" in refusal("a.arrow")


def test_an_arrow_stream_that_ends_inside_a_batch():
    content = write_arrow("a.arrow", pa.table({"text": numbered(6)})).read_bytes()
    assert "truncated" in refusal(write("a.arrow", content[:-20]))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_a_git_lfs_pointer(name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 123456\n"
    sources = [write(name, pointer), write("b.txt", pointer + "is what one looks like")]
    assert re.search(f"{name}.*git lfs pull", refusal(sources))
    assert build(sources, skip_bad=True).skipped == {"lfs_pointer": 1}
    assert_holds([pointer + "is what one looks like"])


def test_a_damaged_row_group_spares_the_others():
    pq.write_table(pa.table({"text": list("abcdef")}), "a.parquet", 2, use_dictionary=False)
    start = pq.read_metadata("a.parquet").row_group(1).column(0).data_page_offset
    content = bytearray(Path("a.parquet").read_bytes())
    content[start : start + 12] = b"\xff" * 12
    assert "a.parquet" in refusal(write("a.parquet", content))
    with sizes(TASK_BYTES=1):
        assert set(build("a.parquet", skip_bad=True).skipped) == {"damaged"}
    assert_holds(list("abef"))


@pytest.mark.parametrize("columns", [{"body": ["a"]}, {"text": ["a"], "content": ["b"]}], ids=str)
def test_parquet_without_one_text_column(columns):
    pq.write_table(pa.table(columns), "a.parquet")
    assert re.search("a.parquet.*--field", refusal("a.parquet"))


def test_a_named_field_has_no_fallback():
    assert "body" in refusal(write("a.jsonl", json_lines(["a"])), field="body")


def test_deep_json_within_the_limit():
    build(write("a.jsonl", '{"text": "a", "meta": ' + "[" * 800 + "]" * 800 + "}"))
    assert_holds(["a"])


def test_kept_bytes_with_no_whole_character():
    sources = [write("a.txt", b"\x80" * (9 << 20)), write("b.txt", "kept")]
    assert "a.txt" in refusal(sources, keep_bytes=True)
    assert build(sources, keep_bytes=True, skip_bad=True).skipped == {"over_limit": 1}
    assert_holds(["kept"])


@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_faults_are_the_ones_reported(workers):
    write("a.jsonl", json_lines(["kept"] * 50) + "{\n" * 120 + json.dumps({"id": 1}))
    with sizes(TASK_BYTES=100):
        assert_place(refusal("a.jsonl", workers=workers), "a.jsonl", 51)
        manifest = build("a.jsonl", skip_bad=True, workers=workers)
    assert manifest.skipped == {"bad_json": 120, "no_text": 1}
    assert len(manifest.skipped_examples) == 100
    for line, message in enumerate(manifest.skipped_examples, 51):
        assert_place(message, "a.jsonl", line)
