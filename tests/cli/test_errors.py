import pytest
from click.testing import CliRunner

from atom_fast.cli import main

NAME = "\x1b[35mZ\u202e.txt"


@pytest.mark.parametrize(
    "arguments",
    [
        ["atomize", "-", NAME],
        ["atomize", NAME],
        ["atomize", f"--{NAME}"],
        ["atomize", "--format", NAME],
        ["atomize", "-", "-o", f"{NAME}/absent/out"],
        ["verify", NAME],
        ["corpus", NAME, "--out", "out"],
        ["score", "-m", "x", NAME],
        ["generate", "-m", "x", "a", "--top-k", NAME],
        [NAME],
        [f"--{NAME}"],
    ],
    ids=ascii,
)
def test_no_error_prints_an_argument_raw(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, arguments, input=b"", color=True)
    assert result.exit_code != 0
    assert result.stderr.replace("\n", "").isprintable()
    assert "[35m" in result.stderr.lower()


def test_the_help_keeps_its_lines():
    assert "\nCommands:\n" in CliRunner().invoke(main, []).output
