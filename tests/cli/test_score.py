import json
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner
from tokenizers import normalizers

from atom_fast import Score, invariant, new_tokens, score, scoring
from atom_fast._adapters import hub
from atom_fast._adapters.hub import load_model
from atom_fast.cli import main
from atom_fast.cli.score import _words

TEXT = "The harbourmaster saw a ferryboat.\nThe café closed."


@pytest.fixture(scope="module")
def loaded():
    return hub.load_model()


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, loaded):
    monkeypatch.setattr(hub, "load_model", lambda name, dtype: loaded)
    monkeypatch.chdir(tmp_path)
    Path("text").write_bytes(TEXT.encode())
    Path("words").write_bytes(b"harbourmaster\nferryboat\n")
    Path("sample").write_text("A ferryboat.")


def run(*arguments):
    return CliRunner().invoke(main, ["score", "-m", hub.MODEL, *arguments], catch_exceptions=False)


def test_the_table_has_the_baseline_and_every_pair(loaded):
    result = run("text", "--new-words", "words", "--sample", "sample")
    _, _, baseline, *rows = map(str.split, result.stdout.splitlines())
    assert baseline[:2] == ["baseline", f"{score(*loaded, TEXT).nats_per_char:.5f}"]
    pairs = [
        [init, prior] for init in ("first", "sum", "mean") for prior in ("none", "0.5", "count")
    ]
    assert [row[:2] for row in rows] == pairs
    assert {row[-1] for row in rows} == {"2"}


def test_the_scored_text_is_never_counted():
    report = json.loads(run("text", "--new-words", "words", "--init", "mean", "--json").stdout)
    assert [row["prior"] for row in report["new_words"]] == ["none"]
    for option in ("--prior=count", "--prior=0.5", "--corpus-tokens=900"):
        result = run("text", "--new-words", "words", option)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "needs --sample" in result.stderr


def test_lost_text_is_shown_in_its_file(loaded, monkeypatch):
    monkeypatch.setattr(loaded[1].backend_tokenizer, "normalizer", normalizers.Lowercase())
    Path("other").write_text("one\ntwo\nThree")
    result = run("words", "other")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: other, line 3: the tokenizer loses text")


def test_json_has_the_librarys_figures(loaded):
    options = "--init", "first", "--prior", "count", "--sample", "sample", "--corpus-tokens", "9000"
    report = json.loads(run("text", "--new-words", "words", "--json", *options).stdout)
    words = ["harbourmaster", "ferryboat"]
    counts = {"sample": "A ferryboat.", "corpus_tokens": 9000}
    with invariant(loaded[0]):
        baseline = score(*loaded, TEXT)
        with new_tokens(*loaded, words, "first", "count", **counts) as extended:
            expected = score(*extended, TEXT)
    (row,) = report["new_words"]
    assert row["nats"] == expected.nats
    assert row["change"] == expected.nats_per_char - baseline.nats_per_char


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding):
    options = "--new-words", "words", "--init", "mean", "--prior", "none", "--json"
    clean = run("text", *options).stdout
    Path("text").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    Path("words").write_bytes("harbourmaster \r\n\r\nferryboat\r\nharbourmaster".encode(encoding))
    assert run("text", *options).stdout == clean != ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", b"", "there is no text in text"),
        ("text", b"a\n\xe9", "text, line 2: not UTF-8"),
        ("words", b"\n\n", "there are no words in words"),
        ("words", b"\nharbourmaster, ferryboat", "words, line 2: 'harbourmaster, ferryboat' holds"),
        ("words", b"ferryboat\tnoun\t9", "words, line 1: 'ferryboat\\tnoun\\t9' holds several"),
        ("words", b"ferryboat\nthe", "words: the word 'the' is already one token"),
    ],
)
def test_one_clear_line(name, content, message):
    Path(name).write_bytes(content)
    result = run("text", "--new-words", "words")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"Error: {message}")


@pytest.mark.parametrize(
    "form", ["{}\t9", "{},9", '"{}";0.25', "     12\t{}", "1. {}", "{}: 1,200", "{},", '"{}"']
)
def test_a_count_or_quotes_beside_a_word_are_dropped(form):
    Path("words").write_text("\n".join(map(form.format, ["harbourmaster", "ferryboat"])))
    assert _words(Path("words"), [TEXT]) == ["harbourmaster", "ferryboat"]


@pytest.mark.parametrize("line", ["Windows 95", "     12 ferryboat", "ferryboat 0.25"])
def test_a_number_beside_a_mere_space_is_not_guessed_at(line):
    Path("words").write_text(f"harbourmaster\n{line}")
    with pytest.raises(ValueError, match=r"line 2: .* may be a word and its count, or one phrase"):
        _words(Path("words"), [TEXT])


def test_a_title_does_not_hide_the_counts():
    Path("words").write_text("Harbour report\n\nferryboat,9E+00\n,")
    assert _words(Path("words"), [TEXT]) == ["Harbour report", "ferryboat"]


def test_a_line_that_the_text_holds_is_taken_as_it_is():
    Path("words").write_text('however, the\nRoute 66\n1,000\n"Boeing 747"\n12 monkeys\t9')
    found = _words(Path("words"), ["On Route 66, however, the"])
    assert found == ["however, the", "Route 66", "1,000", "Boeing 747", "12 monkeys"]


@pytest.mark.filterwarnings("always")
def test_words_that_never_occur_are_named():
    Path("words").write_text("ferryboat\t9\nlighthouses\t3\n")
    result = run("text", "--new-words", "words", "--init", "mean", "--prior", "none")
    assert result.stderr.endswith("so they merge nothing: 'lighthouses'\n")
    assert result.stdout.split()[-1] == "1"


@pytest.mark.parametrize(
    ("flags", "has_bos"),
    [([], None), (["--bos-each-window"], True), (["--no-bos-each-window"], False)],
)
def test_a_bos_in_each_window(loaded, monkeypatch, flags, has_bos):
    given = []
    monkeypatch.setattr(
        scoring, "score", lambda *_, **options: given.append(options) or Score(1, 1, 1, 1)
    )
    run("text", *flags)
    assert given[0]["bos_each_window"] is has_bos


def test_a_checkpoint_with_no_head_is_not_given_a_random_one():
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, tie_word_embeddings=False)
    transformers.GPT2Model(config).save_pretrained("body")
    with pytest.raises(ValueError, match=r"body is not a causal .* no output head"):
        load_model("body")
