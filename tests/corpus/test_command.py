"""`atom-fast corpus` as a command."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from atom_fast.corpus import Manifest
from tests.corpus.support import (
    COMMAND,
    ENVIRONMENT,
    PATIENCE,
    ROOT,
    TEXTS,
    assert_holds,
    assert_same_corpus,
    build,
    json_lines,
    numbered,
    run,
    write,
)

PLAINLY = ["--out", "out", "--workers", "1", "--val-share", "0"]


def run_without(packages, *arguments):
    """In a new process, where neither it nor its workers can import the packages."""
    for name in packages:
        write(f"hidden/{name}.py", f"raise ModuleNotFoundError('hidden', name={name!r})")
    path = f"{Path('hidden').resolve()}{os.pathsep}{ROOT}"
    environment = {**ENVIRONMENT, "PYTHONPATH": path}
    return subprocess.run(
        [*COMMAND, *arguments], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.parametrize(
    "options",
    [
        {
            "format": "jsonl",
            "field": "body",
            "encoding": "cp1252",
            "skip_bad": True,
            "min_bytes": 20,
        },
        {"dedupe": True, "shuffle": True, "seed": 5, "val_share": 0.25, "shard_ids": 300},
        {"keep_bytes": True, "separator": "}", "max_span_bytes": 5, "pack_mode": "eager"},
    ],
    ids=["reading", "choosing", "encoding"],
)
def test_each_option_is_a_keyword(options):
    write("a.txt", json_lines(numbered(10), "body"))
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    assert run("corpus", "a.txt", *PLAINLY, *flags).exit_code == 0
    build("a.txt", "expected", **options)
    assert_same_corpus("out", "expected")


def test_help_and_the_page_list_the_same_options():
    page = (ROOT / "docs/corpus.md").read_text("utf-8")
    listed = set(
        re.findall(r"^  (?:-\w, )?(--[a-z-]+)", run("corpus", "--help").output, re.MULTILINE)
    )
    assert listed - {"--out", "--help"} == set(re.findall(r"`(--[a-z-]+)`", page))


@pytest.mark.parametrize(
    ("typed", "meant"), [(r"\n\n", "\n\n"), (r"\t", "\t"), (r"\\n", "\\n"), (r"é\n", "é\n")]
)
def test_escapes_in_a_separator(typed, meant):
    run("corpus", write("a.txt", f"one{meant}two"), "--separator", typed, *PLAINLY)
    assert Manifest.read("out").settings["separator"] == meant
    assert_holds(["one", "two"])


def test_broken_input_is_a_message_and_status_1():
    result = run("corpus", write("a.jsonl", "{"), *PLAINLY)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(r"(?s)a\.jsonl.*--skip-bad", result.stderr)


def test_what_was_skipped_is_said():
    result = run("corpus", write("a.jsonl", '"a"\n' + "{\n" * 137), "--skip-bad", *PLAINLY)
    assert result.exit_code == 0
    assert "137" in result.output


def test_progress_shows_speed_and_time_left_only_when_asked(capfd):
    write("a.txt", "a")
    build("a.txt", "quiet")
    assert capfd.readouterr() == ("", "")
    assert "B/s" not in run("corpus", "a.txt", "--out", "piped", "--workers", 1).stderr
    assert re.search(
        r"(<|left).*B/s|B/s.*left", run("corpus", "a.txt", "--progress", *PLAINLY).stderr
    )


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen:
        with open(theirs, "wb", 0) as terminal:
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
            command = [*COMMAND, "corpus", write("a.txt", "a"), *PLAINLY]
            process = subprocess.Popen(command, env=ENVIRONMENT, stderr=terminal)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux reports that the other end has closed.
            while chunk := screen.read(4096):
                shown += chunk
    assert process.wait() == 0
    assert b"B/s" in shown


def test_neither_torch_nor_an_extra_is_needed():
    write("in/a.jsonl", json_lines(TEXTS[:-1]))
    write("in/b.txt", TEXTS[-1])
    hidden = ["torch", "pyarrow", "dask", "distributed"]
    for arguments in (["corpus", "in", *PLAINLY, "--workers", "2"], ["verify", "out"]):
        result = run_without(hidden, *arguments)
        assert result.returncode == 0, result.stderr
    assert_holds(TEXTS)


@pytest.mark.parametrize(
    ("package", "extra", "flags"),
    [("pyarrow", "parquet", ["--skip-bad"]), ("distributed", "dask", ["--scheduler", "inproc://"])],
)
def test_a_missing_extra_is_named(package, extra, flags):
    pq.write_table(pa.table({"text": TEXTS}), "a.parquet")
    result = run_without([package], "corpus", "a.parquet", "--out", "out", *flags)
    assert result.returncode == 1
    assert f"atom_fast[{extra}]" in result.stderr
    assert "Traceback" not in result.stderr
