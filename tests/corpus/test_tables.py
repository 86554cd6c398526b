"""CSV and TSV."""

import csv
import re

import pytest

from tests.corpus.support import (
    COMPRESSORS,
    TEXTS,
    assert_holds,
    build,
    csv_text,
    numbered,
    rebuild,
    refusal,
    sizes,
    write,
)

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [["id", "text", "note"], *([n, text, "a;b"] for n, text in enumerate(TEXTS))]
CLEAN = csv_text(ROWS)
SAVED = {
    "clean": CLEAN,
    "semicolons": csv_text(ROWS, delimiter=";"),
    "tabs": csv_text(ROWS, delimiter="\t"),
    "all quoted": csv_text(ROWS, quoting=csv.QUOTE_ALL, delimiter=";"),
    "marked": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "sep line": "sep=:\r\n" + csv_text(ROWS, delimiter=":"),
    "empty rows": csv_text([[], ["", "", ""], *ROWS[:2], ["", "", ""], [], *ROWS[2:], [" "]]),
    "header case": CLEAN.replace("text", " TEXT ", 1),
    "an index": CLEAN.removeprefix("id"),
    "empty columns": csv_text([*row, "", ""] for row in ROWS),
    "a delimiter after each row": csv_text([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "joined files": csv_text(ROWS[:3]) + "\ufeff" + csv_text([ROWS[0], *ROWS[3:]]),
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_files_as_spreadsheets_save_them(saved):
    with sizes(BLOCK_BYTES=7):
        manifest = build(write("a.csv", SAVED[saved]))
    assert_holds(TEXTS)
    assert manifest.counts["empty"] == 0


@pytest.mark.parametrize("saved", ["tabs", "semicolons", "clean"])
def test_tsv_may_have_another_delimiter(saved):
    build(write("a.tsv", SAVED[saved]))
    assert_holds(TEXTS)


def test_tsv_as_a_spreadsheet_saves_it():
    build(write("a.txt", SAVED["tabs"].encode("utf-16")), format="tsv")
    assert_holds(TEXTS)


@pytest.mark.parametrize("odd", ['"Go," she said', '"never closed'])
def test_tsv_that_quotes_nothing(odd):
    write("a.tsv", f'id\ttext\n1\t"one"\n2\t{odd}\n3\tthree\n'.encode("utf-8-sig"))
    assert re.search(r"a\.tsv, line 3: .*--quotes text, or --quotes spreadsheet", refusal("a.tsv"))
    build("a.tsv", quotes="text")
    assert_holds(['"one"', odd, "three"])


@pytest.mark.parametrize("title", ["Tales, 2024\n", "Messages;;\n;;\n", "Messages, 2024\n"])
def test_a_title_above_the_header(title):
    with pytest.warns(UserWarning, match=r"a\.csv.*above the header"):
        build(write("a.csv", title + SAVED["semicolons"]))
    assert_holds(TEXTS)


def test_one_column_is_never_divided():
    build(write("a.csv", 'text\none, two; three\n"four\nfive"\ntext\n'))
    assert_holds(["one, two; three", "four\nfive", "text"])


def test_a_space_after_each_comma():
    build(write("a.csv", 'id, text\n1, "a, b"\n'))
    assert_holds(["a, b"])


def test_a_cell_over_the_limit_of_the_csv_module():
    limit, text = csv.field_size_limit(), "x\n" * 70_000
    assert build(write("a.csv", csv_text([["text"], [text]]))).counts["text_bytes"] == len(text)
    assert csv.field_size_limit() == limit < len(text)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id;type;body\n1;text;a\n2;text;b\n", r"\['id', 'type', 'body'\].*--field"),
        ("body\ntext\na\n", r"\['body'\]"),
        ("1,one\n2,two\n", "first row must name"),
        ("text,text\na,b\n", "two columns"),
        ("text,content\na,b\n", "line 2: 'text' and 'content'"),
        ("id,text\n1,a\n".encode("utf-16-le"), "utf-16-le"),
    ],
)
def test_no_one_text_column(content, words):
    assert re.search(words, refusal(write("a.csv", content)))


@pytest.mark.parametrize(
    ("row", "cause", "words"),
    [
        (b"2,a, b,", "bad_csv", "4 cells"),
        (b"2,a", "bad_csv", "2 cells"),
        (b'2,"a" b,', "bad_csv", "closing quote"),
        (b"2,caf\xe9,", "bad_encoding", "0xE9.*--encoding"),
        (b"2,a\0,", "bad_encoding", "NUL"),
    ],
)
def test_a_bad_row(row, cause, words):
    write("a.csv", b'id,text,note\n1,"one\n",\n%b\n3,two,\n' % row)
    assert re.search(f"line 4: .*{words}", refusal("a.csv"))
    assert build("a.csv", skip_bad=True).skipped == {cause: 1}
    assert_holds(["one\n", "two"])


@pytest.mark.parametrize(("rows", "cause"), [(1, "truncated"), (100, "over_limit")])
def test_a_quote_that_is_never_closed(rows, cause):
    write("a.csv", 'id,text\n1,one\n2,"two\n' + "3,three\n" * rows)
    with sizes(MAX_RECORD_BYTES=1000):
        assert re.search("line 3: .*never closed", refusal("a.csv"))
        assert build("a.csv", skip_bad=True).skipped == {cause: 1}
    assert_holds(["one"])


@pytest.mark.parametrize("count", [3, 60])
def test_a_truncated_archive_keeps_only_whole_rows(count):
    texts, compress = numbered(count), COMPRESSORS["gz"]
    content = csv_text([["text"], *zip(texts)]) + "half a ro"
    write("a.csv.gz", compress(content.encode()) + compress(b"w")[:10])
    assert build("a.csv.gz", skip_bad=True).skipped == {"truncated": 1}
    assert_holds(texts)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (
            "text,tags\nfirst,a|b\nsecond,seo|content|ads|x\nlast,x|y|z|w\n",
            ["first", "second", "last"],
        ),
        (
            'id,text\n1,a\n2,"Home | Content | Contact"\n3,b\n',
            ["a", "Home | Content | Contact", "b"],
        ),
        ('text\n"a\n| name | content |\n| b | c |"\n', ["a\n| name | content |\n| b | c |"]),
        (",text\n0,a\ncontent,b\n", ["a", "b"]),
        ("type,content\ntext,a\nimage,b\ntext,c\n", ["a", "b", "c"]),
        ("id,type,content\n1,text,a\n2,image,b\n", ["a", "b"]),
        ("conversation,text\nc1,\nc2,a\n", ["a"]),
    ],
)
def test_the_first_header_wins(content, texts):
    build(write("a.csv", content))
    assert_holds(texts)


@pytest.mark.parametrize("rows", ["1,a|content|b\n2,x|y|z\n", '1,"a\nb|content|c\nd|e|f"\n'])
def test_no_header_is_taken_from_a_cell(rows):
    assert "['id', 'body']" in refusal(write("a.csv", "id,body\n" + rows))


@pytest.mark.parametrize(
    ("content", "words", "texts"),
    [
        ("1,hello,text\n2,there,image\n", "row of data.*number 1", {1: ["image"]}),
        ("text,2019,2020\na,5,6\n", "row of data.*number 2019", {1: ["a"]}),
        ("Text\nid;text\n1;a\n", "title.*line 2", {1: ["id;text", "1;a"], 2: ["a"]}),
        ("Messages, May\nid,text\n1,a\n", "title.*line 2", {1: ["id", "1"], 2: ["a"]}),
    ],
)
def test_a_doubtful_header(content, words, texts):
    message = refusal(write("a.csv", content))
    assert re.search(f"line 1: .*either the header, or .*{words}", message)
    for line in texts:
        assert f"--header-line {line}" in message
        rebuild("a.csv", header_line=line)
        assert_holds(texts[line])


@pytest.mark.parametrize("line", [2, 3, 9])
def test_a_header_line_that_names_no_text(line):
    assert "no " in refusal(write("a.csv", "id,text\n1,a\n"), header_line=line)


def test_tsv_whose_quotes_enclose_whole_rows():
    write("a.tsv", 'id\ttext\n0\tfirst\n1\t"Hello\n2\tmid\n3\tbye"\n')
    assert re.search("line 3: .*--quotes text, or --quotes spreadsheet", refusal("a.tsv"))
    assert build(["a.tsv", write("b.txt", "b")], skip_bad=True).skipped == {"ambiguous_table": 1}
    assert_holds(["b"])
    rebuild("a.tsv", quotes="text")
    assert_holds(["first", '"Hello', "mid", 'bye"'])
    for option in ({"quotes": "spreadsheet"}, {"format": "csv"}):
        rebuild("a.tsv", **option)
        assert_holds(["first", "Hello\n2\tmid\n3\tbye"])
