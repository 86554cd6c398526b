"""Text files, as people save them and wherever the blocks and tasks happen to end."""

import codecs
import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.support import (
    SEPARATOR,
    TEXTS,
    assert_holds,
    build,
    numbered,
    rebuild,
    sizes,
    write,
    zstd_compress,
)

CLEAN = f"\n{SEPARATOR}\n".join(TEXTS) + "\n"
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
tiny_sizes = st.fixed_dictionaries(
    {
        "BLOCK_BYTES": st.sampled_from([1, 2, 3, 5, 16, 4096]),
        "TASK_BYTES": st.sampled_from([7, 16, 50, 4096]),
        "IN_PLACE_BYTES": st.sampled_from([0, 4096]),
    }
)
separators = st.sampled_from([None, "<|e|>", "|", "aa", "aba", "é", "\n", "\n\n", "\n-\n"])
PIECES = ["a", "b", "aba", " ", "é", "🎹", "-", "\n", "\n\n", "\r\n", "\r", "<|e|>", "<|", "|"]


def test_a_file_is_one_document_without_a_separator():
    write("a.txt", CLEAN)
    build("a.txt")
    assert_holds([CLEAN[:-1]])


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", MARKED)
def test_a_byte_order_mark_gives_the_encoding(encoding, line_end):
    write("a.txt", ("\ufeff" + CLEAN.replace("\n", line_end)).encode(encoding))
    build("a.txt", separator=SEPARATOR, encoding="latin-1")
    assert_holds(TEXTS)


@pytest.mark.parametrize(
    "content",
    [SEPARATOR.join(TEXTS), f"\n\n{CLEAN}\n\n", f"{SEPARATOR}\n{CLEAN}{SEPARATOR}\n"],
    ids=["no line ends", "blank lines", "outer separators"],
)
def test_layouts_of_the_same_documents(content):
    write("a.txt", content)
    build("a.txt", separator=SEPARATOR)
    assert_holds(TEXTS)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "“été” €5"), ("shift_jis", "表のピアノ"), ("utf-16-le", "é🎹")],
)
def test_a_named_encoding(encoding, text):
    write("a.txt", f"{text}|{text}".encode(encoding))
    with sizes(BLOCK_BYTES=1, TASK_BYTES=4, IN_PLACE_BYTES=0):
        build("a.txt", encoding=encoding, separator="|")
    assert_holds([text, text])


@pytest.mark.parametrize("suffix", ["gz", "gzip", "GZ", "zst", "zstd", "ZST"])
def test_an_archive_of_several_members(suffix):
    compress = gzip.compress if "g" in suffix.lower() else zstd_compress
    raw = codecs.BOM_UTF8 + CLEAN.encode()
    build(write(f"a.txt.{suffix}", compress(raw[:20]) + compress(raw[20:])), separator=SEPARATOR)
    assert_holds(TEXTS)


def test_keep_bytes_touches_nothing():
    raw = codecs.BOM_UTF8 + b"\r\nnot \xff UTF-8\x00\r\n\n"
    build(write("a.txt", raw), keep_bytes=True)
    assert_holds([raw])


@pytest.mark.parametrize("pack_mode", ["linguistic", "eager"])
@pytest.mark.parametrize("max_span_bytes", [1, 3, 32, 1 << 20])
def test_spans_carry_across_blocks_and_tasks(max_span_bytes, pack_mode):
    text = " ".join(numbered(12)) + " " * 90 + "钢" * 50
    options = {"max_span_bytes": max_span_bytes, "pack_mode": pack_mode}
    with sizes(BLOCK_BYTES=7, TASK_BYTES=100, IN_PLACE_BYTES=0):
        build(write("a.txt", text), **options)
    assert_holds([text], **options)


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join),
    separators,
    st.sampled_from([None, None, None, *MARKED]),
    tiny_sizes,
)
def test_splitting_agrees_with_str_split(text, separator, marked, tiny):
    write("a.txt", ("\ufeff" + text).encode(marked) if marked else text)
    write("b.txt", "Z")
    with sizes(**tiny):
        rebuild(["a.txt", "b.txt"], separator=separator)
    text = text.replace("\r\n", "\n")
    pieces = [piece.strip("\n") for piece in (text.split(separator) if separator else [text])]
    assert_holds([*filter(None, pieces), "Z"])


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([*map(str.encode, PIECES), b"\0", b"\x80", b"\xf0"]), max_size=30),
    separators,
    tiny_sizes,
)
def test_kept_bytes_agree_with_bytes_split(pieces, separator, tiny):
    raw = b"".join(pieces)
    with sizes(**tiny):
        rebuild([write("a.txt", raw), write("b.txt", "Z")], separator=separator, keep_bytes=True)
    assert_holds([*filter(None, raw.split(separator.encode()) if separator else [raw]), "Z"])


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([b"ok", "é".encode(), b"|", b"|", b"\0", b"\xc3", b"\xff"])),
    tiny_sizes,
)
def test_bad_bytes_cost_only_their_own_document(pieces, tiny):
    raw = b"Z|" + b"".join(pieces)
    with sizes(**tiny):
        manifest = rebuild(write("a.txt", raw), separator="|", skip_bad=True)
    documents = [piece.decode(errors="replace") for piece in raw.split(b"|") if piece]
    good = [text for text in documents if "\0" not in text and "\ufffd" not in text]
    assert_holds(good)
    assert manifest.skipped.get("bad_encoding", 0) == len(documents) - len(good)
