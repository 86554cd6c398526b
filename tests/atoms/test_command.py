"""`atom-fast atomize`."""

import errno
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from atom_fast import Atomizer
from atom_fast.cli import main
from atom_fast.cli._display import escape
from tests.atoms.support import TEXT, bits

# Long enough for several reads, with a byte-order mark, broken UTF-8 and no last newline.
DATA = b"\xef\xbb\xbf" + (TEXT.encode() + b"\xff\x00") * 300


def run(*arguments, stdin=b"", **runner_options):
    command = ["atomize", *map(str, arguments)]
    return CliRunner(**runner_options).invoke(main, command, stdin, catch_exceptions=False)


def test_spans_for_a_person():
    assert run("--pack-mode", "eager", stdin='Né, "a1\r\n').stdout.splitlines() == [
        '       0  punctuation       "Né,"',
        r'       4  punctuation       " \""',
        '       6  class_transition  "a1"',
        r'       8  newline           "\r"',
        r'       9  newline           "\n"',
    ]


@pytest.mark.parametrize(
    ("payload", "shown"),
    [
        (b"\x1b[2J\x07\x7f", r"\x1b[2J\x07\x7f"),
        ("\u202eabc\u2066\u2028\x9b\U000e0041".encode(), r"\u202eabc\u2066\u2028\u009b\U000e0041"),
        (b"\x9b\xc3", r"\x9b\xc3"),
        (rb"\x9b", r"\\x9b"),
        ("渡 🚢".encode(), "渡 🚢"),
    ],
)
def test_nothing_in_a_payload_drives_the_terminal(payload, shown):
    assert escape(payload) == shown


def test_colour():
    assert b"\x1b" not in run(stdin="a\n").stdout_bytes
    assert b"\x1b[34mnewline" in run("--color", stdin="a\n").stdout_bytes


def test_an_ascii_terminal():
    shown = run(stdin="é".encode() + b"\xe9", charset="ascii").stdout
    assert r'"\N{LATIN SMALL LETTER E WITH ACUTE}\xe9"' in shown


@pytest.mark.parametrize("data", [DATA, b""], ids=["text", "empty"])
def test_json_lines(data):
    lines = run("-f", "jsonl", "-k", 9, "--phase-period", 2.5, stdin=data).stdout.splitlines()
    records = [json.loads(line) for line in lines]
    assert b"".join(bytes.fromhex(record.pop("hex")) for record in records) == data
    names = ["start", "end", "boundary", "level", "phase", "text"]
    packets = Atomizer(9, 2.5).encode_bytes(data)
    assert records == [{name: getattr(packet, name) for name in names} for packet in packets]


@pytest.mark.parametrize("data", [DATA, b""], ids=["text", "empty"])
def test_npz(tmp_path, data):
    source, output = tmp_path / "un été.txt", tmp_path / "OUT.NPZ"
    source.write_bytes(data)
    assert run(source, "-o", output).exit_code == 0
    assert set(tmp_path.iterdir()) == {source, output}
    expected = Atomizer().atomize(data)
    for archive in (output, io.BytesIO(run("-f", "npz", stdin=data).stdout_bytes)):
        with np.load(archive) as arrays:
            assert arrays["text"].tobytes() == data
            assert np.array_equal(arrays["features"].view(np.uint32), bits(expected.features))
            for name in ("starts", "ends", "boundaries", "levels"):
                column = getattr(expected, name).numpy()
                np.testing.assert_array_equal(arrays[name], column, strict=True)


def test_utf16_gets_a_warning():
    assert "UTF-16" in run(stdin="text".encode("utf-16")).stderr
    assert not run(stdin=DATA).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.txt"], "No such file"),
        (["."], "Is a directory"),
        (["in.txt", "-o", "in.txt"], "in.txt is the input"),
        (["in.txt", "-o", "nowhere/out.npz"], "nowhere/out.npz: No such file"),
        (["in.txt", "-k", "0"], "--max-span-bytes"),
        (["in.txt", "--phase-period", "nan"], "phase_period must be above 0"),
    ],
)
def test_errors(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("kept")
    result = run(*arguments)
    assert result.exit_code != 0
    assert cause in result.stderr.splitlines()[-1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_failed_run_keeps_the_old_output(tmp_path, monkeypatch):
    def run_out_of_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("shutil.copyfileobj", run_out_of_space)
    source, output = tmp_path / "in.txt", tmp_path / "out.npz"
    source.write_text("new")
    output.write_text("old")
    assert run(source, "-o", output).stderr == "Error: No space left on device\n"
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["new", "old"]


def test_streams_and_ends_quietly_on_a_closed_pipe():
    command = [sys.executable, "-m", "atom_fast.cli", "atomize"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b"first\n")
        assert b"first" in process.stdout.readline()
        process.stdout.close()
        process.stdin.write(b"second\n")
        process.wait(timeout=60)
        assert process.stderr.read() == b""


def test_help_does_not_wait_for_torch():
    code = "import sys, atom_fast.cli; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
