"""Which files are read, and in which order."""

import os
from pathlib import Path

import pytest

from atom_fast.corpus import CorpusError
from tests.corpus.support import assert_holds, build, json_lines, refusal, run, snapshot, write


def named(*names):
    """Files that each hold their own name."""
    return [write(name, name) for name in names]


@pytest.mark.parametrize("kind", [str, Path, lambda name: [name], lambda name: (Path(name),)])
def test_one_path_or_several(kind):
    named("a.txt")
    build(kind("a.txt"), Path("deep/er/out"))
    assert_holds(["a.txt"], "deep/er/out")


def test_sources_keep_their_order_and_files_go_by_name():
    named("z.txt", "in/c.txt", "in/a.txt", "in/b/deep.txt", "more/2.md", "more/1.md")
    manifest = build(["z.txt", "more/*.md", "in"])
    assert_holds(["z.txt", "more/1.md", "more/2.md", "in/a.txt", "in/b/deep.txt", "in/c.txt"])
    assert manifest.inputs["files"] == 6


def test_a_double_star_reaches_every_depth():
    named("in/a.txt", "in/b/c/d.txt", "in/b/other.md")
    build("in/**/*.txt")
    assert_holds(["in/a.txt", "in/b/c/d.txt"])


def test_a_file_reached_twice_is_read_once():
    named("in/a.txt", "in/b.txt")
    Path("link.txt").symlink_to("in/a.txt")
    manifest = build(["in/b.txt", "in", "link.txt"])
    assert_holds(["in/b.txt", "in/a.txt"])
    assert manifest.counts["repeated_files"] == 2


def test_a_folder_that_links_to_itself_is_read_once():
    named("in/a.txt")
    Path("in/loop").symlink_to(".")
    build("in", skip_bad=True)
    assert_holds(["in/a.txt"])


@pytest.mark.parametrize(
    "name",
    [
        *("a.txt", "a.text", "a.md", "a.markdown", "a.rst", "A.TXT", "a.Md", "v1.2.json.txt"),
        *("mes livres/été à Nîmes.txt", "notes [draft].txt", "what?.txt"),
    ],
)
def test_names_of_text_files(name):
    named(name)
    build(name)
    assert_holds([name])


def test_a_name_that_is_not_utf8():
    write(os.fsdecode(b"in/caf\xe9.txt"), "kept")
    write(os.fsdecode(b"in/caf\xe9.bin"), "skipped")
    assert build("in", skip_bad=True).skipped == {"unknown_type": 1}
    assert_holds(["kept"])


def test_format_overrides_every_suffix():
    write("in/a.txt", json_lines(["one"]))
    write("in/b", json_lines(["two"]))
    build("in", format="jsonl")
    assert_holds(["one", "two"])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("photo.jpg", Path.touch),
        ("part-0", Path.touch),
        ("archive.gz", Path.touch),
        ("pipe.txt", os.mkfifo),
        ("dangling.txt", lambda path: path.symlink_to("nowhere")),
    ],
)
def test_nothing_in_a_folder_is_dropped_silently(name, make):
    named("in/a.txt")
    make(Path("in", name))
    assert name in refusal("in")
    manifest = build("in", skip_bad=True)
    assert (manifest.skipped, manifest.counts["skipped"]) == ({"unknown_type": 1}, 1)
    assert name in manifest.skipped_examples[0]
    assert_holds(["in/a.txt"])


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("source", ["absent.txt", "absent/*.txt"])
def test_a_source_that_matches_nothing_stops_the_build(source, skip_bad):
    named("a.txt")
    with pytest.raises((CorpusError, OSError), match="absent"):
        build(["a.txt", source], skip_bad=skip_bad)
    assert snapshot() == {}


def test_the_output_may_lie_inside_a_source():
    named("in/a.txt")
    first = build("in", "in/out")
    assert build("in", "in/out") == first
    assert_holds(["in/a.txt"], "in/out")


def test_a_name_cannot_steer_the_terminal():
    write("in/\x1b[2Jred.jsonl", "{")
    assert "\x1b" not in refusal("in")


CLUTTER = [
    *("_SUCCESS", ".part-0.json.crc", "_metadata", "_committed_123", "_temporary/0/part-1.json"),
    *(".DS_Store", "__MACOSX/a.json", "._a.json", "Thumbs.db", "~$a.csv", ".git/a.txt"),
    *(".ipynb_checkpoints/a-checkpoint.json", "dataset_info.json", "state.json"),
    *("dataset_dict.json", "cache-0123456789abcdef.arrow", "0.0.0_builder.lock"),
]


@pytest.mark.parametrize("skip_bad", [False, True])
def test_what_tools_leave_is_passed_over_and_counted(skip_bad):
    for name in ("_posts/_index.json", "a.json", "b/state.json", *CLUTTER):
        write(f"in/{name}", json_lines([name]))
    manifest = build("in", skip_bad=skip_bad)
    assert_holds(["_posts/_index.json", "a.json", "b/state.json"])
    assert (manifest.counts["passed_over"], manifest.skipped) == (len(CLUTTER), {})
    write("in/b/.DS_Store", "")
    result = run("corpus", "in", "-o", "out", "--val-share", 0, *["--skip-bad"] * skip_bad)
    assert f"left out: {len(CLUTTER)} hidden" in result.output


@pytest.mark.parametrize(
    ("sources", "read", "passed_over"),
    [
        (["in/**/*.txt"], ["in/a.txt"], 1),
        (["in/.b.txt", "in/__MACOSX"], ["in/.b.txt", "in/__MACOSX/c.txt"], None),
        (["in/.*.txt", "in/__MACOSX/*"], ["in/.b.txt", "in/__MACOSX/c.txt"], None),
        (["in", "in/.b.txt"], ["in/.b.txt", "in/a.txt"], 1),
    ],
)
def test_what_is_named_is_read(sources, read, passed_over):
    named("in/a.txt", "in/.b.txt", "in/__MACOSX/c.txt")
    assert build(sources).counts.get("passed_over") == passed_over
    assert_holds(read)


def test_a_folder_of_only_hidden_files():
    named("in/.a.txt")
    assert "hidden" in refusal("in")


def test_a_readme_beside_records_is_read_only_if_named():
    named("in/README.md", "in/notice-to-quit.txt")
    build("in", "texts")
    assert_holds(["in/README.md", "in/notice-to-quit.txt"], "texts")
    write("in/data/a.jsonl", json_lines(["one"]))
    build(["in/README.md", "in/data"], "named")
    assert_holds(["in/README.md", "one"], "named")
    assert build("in").counts["passed_over"] == 1
    assert_holds(["one", "in/notice-to-quit.txt"])


@pytest.mark.parametrize(("name", "advice"), [("a.tar.gz", "unpack"), ("a.xlsx", "CSV")])
def test_no_advice_leads_to_a_misread(name, advice):
    message = refusal(named(name))
    assert advice in message
    assert "--format" not in message


@pytest.mark.parametrize(
    ("name", "options", "flag"),
    [
        ("a.txt", {"field": "text"}, "--field"),
        ("a.jsonl", {"separator": "|"}, "--separator"),
        ("a.csv", {"separator": ";"}, "--separator"),
        ("a.json", {"quotes": "text"}, "--quotes"),
        ("a.txt", {"header_line": 2}, "--header-line"),
        ("a.json", {"keep_bytes": True}, "--keep-bytes"),
        ("a.parquet", {"encoding": "cp1252"}, "--encoding"),
        ("a.txt", {"encoding": "cp1252", "keep_bytes": True}, "--encoding"),
    ],
)
def test_an_option_that_applies_to_no_input(name, options, flag):
    assert refusal(named(name), skip_bad=True, **options).startswith(f"{flag} applies only")


def test_an_option_may_apply_to_some_inputs():
    sources = [write("a.txt", "a|b"), write("b.jsonl", json_lines(["c|d"], "body"))]
    build(sources, separator="|", field="body")
    assert_holds(["a", "b", "c|d"])


@pytest.mark.parametrize("source", ["in", "in/*"])
def test_paperwork_with_no_suffix_is_passed_over(source):
    names = ["LICENSE", "COPYING.LESSER", "NOTICE", "Readme", "LICENSE-MIT"]
    named(*(f"in/{name}" for name in names))
    write("in/license/a.jsonl", json_lines(["one"]))
    assert build(source).counts["passed_over"] == len(names)
    assert_holds(["one"])


def test_paperwork_is_read_if_asked_for():
    named("in/LICENSE")
    assert "--format" in refusal("in/LICENSE")
    build("in", format="text")
    assert_holds(["in/LICENSE"])
