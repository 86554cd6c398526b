"""`atom-fast atomize` under a real shell's redirections."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from atom_fast.cli import main

COMMAND = [sys.executable, "-m", "atom_fast.cli"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONUNBUFFERED": ""}
SPANS = '       0  eos               "hi"\n'


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("hi")


def shell(rest):
    command = ["sh", "-c", f'exec "$@" atomize {rest}', "sh", *COMMAND]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=120)


def test_naming_standard_output_keeps_what_it_held():
    Path("log").write_text("precious\n")
    assert shell("in.txt -o /dev/stdout >> log").returncode == 0
    assert Path("log").read_text() == f"precious\n{SPANS}"


def test_an_archive_can_be_appended_to_an_empty_file():
    assert shell("in.txt -f npz >> new.npz").returncode == 0
    assert np.load("new.npz")["text"].tobytes() == b"hi"


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("in.txt >> in.txt", "standard output is the input"),
        ("in.txt >&-", "standard output is closed"),
        ("<&-", "standard input is closed"),
        pytest.param(
            "in.txt > /dev/full",
            "No space left",
            marks=pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full"),
        ),
    ],
)
def test_a_stream_that_cannot_serve_is_named_last(rest, cause):
    result = shell(rest)
    assert result.returncode in (1, 2)
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert Path("in.txt").read_text() == "hi"


def test_a_terminated_run_leaves_no_file():
    command = [*COMMAND, "atomize", "-o", "out.jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        process.stdin.write("x".encode("utf-16"))
        process.stdin.flush()
        assert b"UTF-16" in process.stderr.readline()  # The output is open by now.
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert os.listdir() == ["in.txt"]


def test_a_replaced_file_keeps_its_permissions():
    Path("private").touch(0o600)
    CliRunner().invoke(main, ["atomize", "in.txt", "-o", "private"])
    assert Path("private").read_text() == SPANS
    assert Path("private").stat().st_mode & 0o777 == 0o600


def test_a_link_is_written_through_and_a_long_name_fits():
    Path("link").symlink_to("x" * 250)
    assert CliRunner().invoke(main, ["atomize", "in.txt", "-o", "link"]).exit_code == 0
    assert Path("link").is_symlink()
    assert Path("x" * 250).read_text() == SPANS


@pytest.mark.parametrize("name", ["absent/out", "in.txt/out"])
def test_an_output_that_cannot_be_made_is_named_as_given(name):
    result = CliRunner().invoke(main, ["atomize", "in.txt", "-o", name])
    assert result.stderr.startswith(f"Error: {name}: ")


def test_output_names_that_would_mislead():
    assert CliRunner().invoke(main, ["atomize", "in.txt", "-o", "-"]).stdout == SPANS
    assert "no .json format" in CliRunner().invoke(main, ["atomize", "-o", "x.json"]).output
    assert os.listdir() == ["in.txt"]


def test_an_unknown_instruction_set_is_one_line():
    environment = {**ENVIRONMENT, "ATOM_FAST_ISA": "mmx"}
    result = subprocess.run([*COMMAND, "check"], capture_output=True, text=True, env=environment)
    (line,) = result.stderr.splitlines()
    assert "ATOM_FAST_ISA is 'mmx'" in line
