import io
import json

import pytest
from click.testing import CliRunner

from atom_fast import SamplingParams, generate
from atom_fast._adapters import hub
from atom_fast.cli import main
from atom_fast.cli.generate import _show

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*arguments, model=hub.MODEL, **options):
    command = ["generate", "--model", str(model), "-n", "6", *map(str, arguments)]
    return CliRunner().invoke(main, command, catch_exceptions=False, **options)


def the_one_line(result):
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_it_prints_what_generate_returns():
    result = run("-", "--seed", 1, "--top-k", 40, "--ban-window", 4, input="The ferry")
    params = SamplingParams(seed=1, top_k=40, ban_window=4)
    (expected,) = generate(*hub.load_model(), "The ferry", params, max_new_tokens=6)
    assert result.stdout == expected.text + "\n"
    assert "Cut off after 6 tokens by --max-new-tokens" in result.stderr


def test_the_dialect_reaches_the_sampler():
    options = ["The ferry", "--seed", 1, "--temperature", 100, "--min-p", 0.5]
    params = SamplingParams(seed=1, temperature=100, min_p=0.5, dialect="llama.cpp")
    (expected,) = generate(*hub.load_model(), "The ferry", params, max_new_tokens=6)
    assert run(*options, "--dialect", "llama.cpp").stdout == expected.text + "\n"
    assert run(*options).stdout != expected.text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_grammar_and_an_intervention(tmp_path, encoding):
    (tmp_path / "g").write_text('root ::= "!" | "#"\r\n', encoding)
    for masked, expected in ((0, "#\n"), (2, "!\n")):
        (tmp_path / "i").write_text(json.dumps({"mask_tokens": [[masked, masked]]}), encoding)
        assert (
            run("x", "--grammar", tmp_path / "g", "--intervention", tmp_path / "i").stdout
            == expected
        )


def test_a_schema_in_a_chat(tmp_path):
    (tmp_path / "s").write_text('{"type": "boolean"}')
    result = run(
        "Is ice cold?",
        "--chat",
        "--json-schema",
        tmp_path / "s",
        "--temperature",
        0,
        model=CHAT_MODEL,
    )
    assert isinstance(json.loads(result.stdout), bool)
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("option", "content", "more"),
    [
        ("--json-schema", '{"type": "array", "minItems": 50}', []),
        ("--grammar", 'root ::= "a b "{50}', ["--stop", "b", "--jsonl"]),
        ("--grammar", 'root ::= "a b "{50}', ["--completions", 2]),
    ],
)
def test_an_output_that_is_cut_off_fails(tmp_path, option, content, more):
    (tmp_path / "s").write_text(content)
    result = run("x", option, tmp_path / "s", "--seed", 1, *more)
    assert result.exit_code == 1
    assert result.stdout.strip()
    assert "was complete: raise --max-new-tokens" in result.stderr


def test_a_missing_model(tmp_path, monkeypatch):
    def not_found(url):
        raise OSError("404 Client Error\nand more")

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", not_found)
    assert "'nobody/nothing' is not a folder" in the_one_line(run("x", model="nobody/nothing"))
    assert "is not a folder" in the_one_line(run("x", model=tmp_path / "absent"))
    assert f"{tmp_path} cannot be read" in the_one_line(run("x", model=tmp_path))


@pytest.mark.parametrize("model", ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def test_a_model_that_is_not_causal(model):
    assert "not a causal language model" in the_one_line(run("x", model=model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["word " * 1100], "too long: it has 1,101 tokens, and the model's context holds 1,024"),
        (["x", "--chat"], "no chat template"),
        (["x", "--top-p", 2], "top_p"),
        (["x", "--dialect", "ollama"], "dialect must be one of 'transformers', 'vllm'"),
        (["x", "--device", "abacus"], "abacus"),
    ],
    ids=["long", "chat", "top_p", "dialect", "device"],
)
def test_one_clear_line(arguments, message):
    assert message in the_one_line(run(*arguments))


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("--grammar", b"root ::= x", "line 1, column 10: undefined rule"),
        ("--grammar", b'root ::=\n"\xe9"', "line 2: not UTF-8"),
        ("--intervention", b'{"skip": []}', "skip"),
        ("--json-schema", b"{", "not JSON"),
    ],
)
def test_a_bad_file_is_named(tmp_path, option, content, message):
    (tmp_path / "mine").write_bytes(content)
    line = the_one_line(run("x", option, tmp_path / "mine"))
    assert "mine" in line
    assert message in line


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "é\\x1b[2J\n"), (False, "é\x1b[2J\n")])
def test_only_a_terminal_gets_escapes(monkeypatch, is_terminal, shown):
    class Output(io.TextIOWrapper):
        def isatty(self):
            return is_terminal

    output = Output(io.BytesIO(), "utf-8")
    monkeypatch.setattr("sys.stdout", output)
    _show("é\x1b[2J\n")
    assert output.buffer.getvalue().decode() == shown
