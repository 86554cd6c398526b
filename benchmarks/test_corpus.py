"""The whole `atom-fast corpus` process, beside tiktoken and beside only writing as many bytes."""

import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from atom_fast.corpus import Manifest
from benchmarks import texts
from benchmarks.gpt2 import gpt2_encoding
from benchmarks.harness import at_least, measure

MB = 1_000_000
SIZE = int(os.environ.get("CORPUS_BENCHMARK_MB", "1000")) * MB
DOCUMENT_CHARACTERS = 4000
SEPARATOR = "<|endoftext|>"
TABLE = "Corpus builder"
PEER = "tiktoken"


class Case(NamedTuple):
    name: str
    file: str
    record: Callable[[str], str]
    at_least: float
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name


CASES = [
    Case(
        "text with separators",
        "a.txt",
        f"{{}}\n{SEPARATOR}\n".format,
        30,
        ("--separator", SEPARATOR),
    ),
    Case("text as one document", "a.txt", "{}\n".format, 30),
    Case("JSON Lines", "a.jsonl", lambda text: json.dumps({"text": text}) + "\n", 15),
]


@functools.cache
def documents() -> list[str]:
    """50 MB at most, cut at blanks. The input repeats them, which the builder cannot exploit."""
    whole = texts.text("english", min(SIZE, 50 * MB)).decode(errors="ignore")
    found, start = [], 0
    while (end := whole.find(" ", start + DOCUMENT_CHARACTERS)) != -1:
        found.append(whole[start:end].strip())
        start = end
    return found


class Workload:
    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.source, self.out = case, folder / case.file, folder / "out"
        records = [case.record(document).encode() for document in documents()]
        self.records = 0
        with self.source.open("wb") as file:
            while file.tell() < SIZE:
                file.write(records[self.records % len(records)])
                self.records += 1
            os.fsync(file.fileno())  # Or the first round would pay for writing it.

        self.build()
        self.run("verify", self.out)
        counts = Manifest.read(self.out).counts
        kept = counts["train_documents"] + counts["val_documents"]
        assert kept == (1 if "one document" in case.name else self.records)
        # Rates count only the text, as tiktoken's does, and not separators or JSON syntax.
        self.text_bytes = counts["text_bytes"]
        self.shard_bytes = 2 * (counts["train_ids"] + counts["val_ids"])
        with (self.out / "train_000.i16").open("rb") as file:
            self.block = file.read(4 * MB)

    def run(self, *arguments: str | Path) -> None:
        command = [sys.executable, "-m", "atom_fast.cli", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def build(self, _: None = None) -> None:
        self.run("corpus", self.source, "--out", self.out, "--workers", "2", *self.case.flags)

    def only_write(self, _: None) -> None:
        self.out.mkdir()
        with (self.out / "shard").open("wb") as file:
            while left := self.shard_bytes - file.tell():
                file.write(self.block[:left])
            file.flush()
            os.fsync(file.fileno())

    def clear(self) -> None:
        shutil.rmtree(self.out)
        os.sync()  # Freeing the blocks must not spill into the next round.


class ThreeRounds:
    """A `benchmark` for `measure` that runs `setup`, untimed, before each of three single calls."""

    def __init__(self, benchmark: Any, setup: Callable[[], None]) -> None:
        vars(self).update(benchmark=benchmark, setup=setup, extra_info=benchmark.extra_info)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.benchmark, name, value)

    def __call__(self, function: Callable[[], None]) -> None:
        self.benchmark.pedantic(function, setup=self.setup, rounds=3)


@pytest.fixture(scope="module", params=CASES, ids=str)
def workload(request, tmp_path_factory) -> Iterator[Workload]:
    folder = tmp_path_factory.mktemp("corpus")
    try:
        yield Workload(request.param, folder)
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("role", ["ours", "limit", "peer"])
def test_corpus(benchmark, workload, role):
    case = f"{TABLE}: english, {SIZE / MB:,g} MB, {workload.case}, 2 workers"
    entry = functools.partial(measure, table=TABLE, case=case, role=role)
    if role == "peer":
        encode, sample = gpt2_encoding().encode_ordinary, documents()[:2500]
        work = sum(len(document.encode()) for document in sample)
        rounds = ThreeRounds(benchmark, lambda: None)
        entry(
            rounds,
            lambda _: sum(len(encode(text)) for text in sample),
            [None],
            label=PEER,
            work=work,
        )
        return
    entry = functools.partial(
        entry, ThreeRounds(benchmark, workload.clear), work=workload.text_bytes
    )
    if role == "limit":
        entry(workload.only_write, [None], label="write and fsync")
    else:
        target = at_least(workload.case.at_least, PEER)
        entry(workload.build, [None], label="atom_fast", target=target)
