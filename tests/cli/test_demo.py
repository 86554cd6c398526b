import contextlib
import os
import pty
import re
import subprocess
import sys
import termios
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from atom_fast import Sampler
from atom_fast._adapters import hub
from atom_fast.cli import main
from atom_fast.cli._demo import HUB_PARAMS, NGRAM_PARAMS, ByteNgramModel, TorchSampler
from atom_fast.reference import atomizer as reference_atomizer
from atom_fast.reference import sampler as reference_sampler
from tests.sampling.helpers import assert_distribution, scrambled

TEXT = b"the quick brown fox jumps over the lazy dog, 42 times. " * 20
ALL_MATCH = r"ok: ([\d,]+) of \1 {} match"
CPU = torch.device("cpu")


def demo(*arguments, **options):
    return CliRunner().invoke(main, ["demo", *arguments], **options)


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.fixture
def nothing_cached(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def missing(name, local_files_only, **_):
        raise OSError("not in the cache") if local_files_only else RuntimeError("connection lost")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", missing)


def test_the_main_job():
    pytest.importorskip("transformers")
    result = demo()
    assert result.exit_code == 0, result.output
    if "hub cannot be reached" in result.output:
        pytest.skip("the model is not cached, and the hub cannot be reached")
    assert "distilbert/distilgpt2, 50,257 logits" in result.output
    assert "ban window 20, frequency penalty 1.2, top-k 150, temperature 1.15" in result.output
    assert re.search(ALL_MATCH.format("packets"), result.output)
    assert "ok: 64 of 64 tokens" in result.output
    assert len(re.findall(r"speed-up +[\d,.]+x", result.output)) == 2


# The demo, and then the bar that the hub's client opens for a download.
DEMO_THEN_DOWNLOAD = """
from huggingface_hub.utils import tqdm
from atom_fast.cli import main
main(["demo", "-"], standalone_mode=False)
tqdm(desc="model.safetensors", total=1).close()
"""


@pytest.mark.slow
def test_a_terminal_shows_the_bar_of_a_download_but_not_of_loading():
    pytest.importorskip("transformers")
    environment = {name: value for name, value in os.environ.items() if "PROGRESS_BARS" not in name}
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen:
        with open(theirs, "wb", 0) as terminal:
            if hasattr(termios, "tcsetwinsize"):
                termios.tcsetwinsize(terminal, (24, 100))
            process = subprocess.Popen(
                [sys.executable, "-c", DEMO_THEN_DOWNLOAD],
                stdin=subprocess.PIPE,
                stdout=terminal,
                stderr=terminal,
                cwd=Path(__file__).parents[2],
                env=environment,
            )
        with process.stdin:
            process.stdin.write(TEXT)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux reports that the other end has closed.
            while chunk := screen.read(4096):
                shown += chunk
    assert process.wait() == 0, shown
    if b"hub cannot be reached" in shown:
        pytest.skip("the model is not cached, and the hub cannot be reached")
    before, _, after = shown.partition(b"64 of 64 tokens")
    assert b"Loading weights" not in before
    assert b"model.safetensors" in after


def test_offline_with_an_empty_cache_it_uses_the_text(tmp_path):
    pytest.importorskip("transformers")
    caches = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE"], str(tmp_path))
    result = subprocess.run(
        [sys.executable, "-m", "atom_fast.cli", "demo", "-"],
        input=TEXT,
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env={**os.environ, **caches, "HF_HUB_OFFLINE": "1"},
        check=True,
    )
    output = result.stdout.decode()
    assert "hub cannot be reached" in output
    assert "brown fox jumps" in output.partition("n-gram model")[2]
    assert re.search(ALL_MATCH.format("tokens"), output)


@pytest.mark.usefixtures("nothing_cached")
def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url: release.wait())
    monkeypatch.setattr(hub, "_PATIENCE_SECONDS", 0.01)
    with pytest.raises(hub.HubUnreachable, match="no answer"):
        hub.load_model()
    release.set()


@pytest.mark.usefixtures("nothing_cached")
def test_a_download_that_breaks_off_is_reported(monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url: None)
    result = demo("-", input=TEXT)
    assert result.exit_code == 0
    assert "hub cannot be reached: connection lost" in result.output


@pytest.mark.usefixtures("no_transformers")
def test_without_transformers_it_names_the_extra_and_goes_on():
    result = demo("-", input=TEXT)
    assert result.exit_code == 0
    assert "atom_fast[transformers]" in result.output
    assert re.search(ALL_MATCH.format("tokens"), result.output)


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize(
    "text", [b"x", b"\x1b]0;title\x07\x1b[2J\xc2\x9b\xff\r\x08" * 9], ids=["one_byte", "controls"]
)
def test_odd_files_run_and_cannot_drive_the_terminal(tmp_path, text):
    (tmp_path / "odd").write_bytes(text)
    result = demo(str(tmp_path / "odd"), color=True)
    assert result.exit_code == 0
    unstyled = re.sub(r"\x1b\[[\d;]*m|\n", "", result.output)
    assert unstyled.isprintable()


def test_missing_and_empty_files_are_named(tmp_path):
    (tmp_path / "blank").touch()
    for name, message in (("blank", "blank is empty"), ("absent", "No such file")):
        result = demo(str(tmp_path / name))
        assert result.exit_code != 0
        assert message in result.stderr


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize(
    ("owner", "name", "wrong", "things"),
    [
        (
            reference_sampler,
            "draw",
            lambda distribution, *key: int(distribution.argsort()[-2]),
            "tokens",
        ),
        (reference_atomizer, "level_of", lambda payload, boundary: 0, "packets"),
    ],
    ids=["sampler", "atomizer"],
)
def test_a_disagreement_fails_the_run(monkeypatch, owner, name, wrong, things):
    monkeypatch.setattr(owner, name, wrong)
    result = demo("-", input=TEXT)
    assert result.exit_code == 1
    assert re.findall(r"FAILED: \d+ of \d+ (\w+)", result.output) == [things]


@pytest.mark.parametrize("params", [HUB_PARAMS, NGRAM_PARAMS], ids=["hub", "ngram"])
def test_the_torch_calls_do_the_same_work(params):
    baseline, oracle = TorchSampler(params, 256, CPU), Sampler(params, 256, backend="reference")
    logits = scrambled(1, 256)
    torch.manual_seed(0)
    for _ in range(60):
        found = torch.zeros(256).scatter_(0, *baseline.candidates(logits))
        assert_distribution(found.numpy(), oracle.probabilities(logits)[0].numpy())
        oracle.accept(baseline.step(logits))


def test_the_ngram_model_mixes_counts_of_every_order():
    found = ByteNgramModel(b"abac", CPU).start(torch.tensor([[ord("a")]]))[0].exp().numpy()
    unigrams = (np.bincount(list(b"abac"), minlength=256) + 1 / 256) / 5
    assert_distribution(found, (np.bincount(list(b"bc"), minlength=256) + unigrams) / 3)


def test_a_damaged_cache_is_named_and_the_text_stands_in(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def truncated(name, local_files_only, **_):
        raise EOFError("incomplete metadata")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", truncated)
    result = demo("-", input=TEXT)
    assert result.exit_code == 0, result.output
    assert "cached distilbert/distilgpt2 cannot be read: incomplete metadata" in result.output
