"""A batch of `CorpusLanes`, beside only copying its ids from a mapped shard to int64."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from atom_fast import AtomTokenizer, CorpusLanes
from benchmarks import texts
from benchmarks.harness import Role, at_most, measure

IDS = 1 << 26  # More than the caches hold.
TABLE = "Corpus lanes"
ONE_COPY, TWO_COPIES = "copying x to int64", "copying x and y to int64"
# One round, so that it takes its share of the reads that serve several batches.
ROUND_IDS_A_LANE = 1 << 16

pytestmark = pytest.mark.parametrize(("lanes", "length"), [(8, 128), (32, 512), (64, 2048)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("lanes")
    ids = AtomTokenizer().encode_array(texts.text("english", 1 << 20))
    np.resize(ids, IDS).tofile(folder / "train_000.i16")
    return folder


def time_batches(
    benchmark: Any, batch: Any, lanes: int, length: int, role: Role, label: str
) -> None:
    """`batch` takes the position in the stretches."""

    def one_round(first: int) -> None:
        for position in range(first, first + ROUND_IDS_A_LANE, length):
            batch(position)

    firsts = range(0, IDS // lanes - ROUND_IDS_A_LANE, ROUND_IDS_A_LANE)
    for first in firsts:  # So that no entry pays for mapping the pages.
        one_round(first)
    measure(
        benchmark,
        one_round,
        firsts,
        table=TABLE,
        case=f"{lanes} lanes of {length:,} ids",
        role=role,
        label=label,
        work=lanes * ROUND_IDS_A_LANE,
        unit="ids",
        target=at_most(2, ONE_COPY) if role == "ours" else None,
    )


def test_lanes(benchmark: Any, folder: Path, lanes: int, length: int) -> None:
    batches = CorpusLanes(folder, lanes, length)
    time_batches(benchmark, lambda _: next(batches), lanes, length, "ours", "CorpusLanes")


@pytest.mark.parametrize("label", [ONE_COPY, TWO_COPIES])
def test_copying(benchmark: Any, folder: Path, lanes: int, length: int, label: str) -> None:
    stretches = np.asarray(np.memmap(folder / "train_000.i16", "<i2", "r")).reshape(lanes, -1)

    def copy(position: int) -> torch.Tensor:
        return torch.from_numpy(stretches[:, position : position + length].astype(np.int64))

    batch = copy if label == ONE_COPY else lambda position: (copy(position), copy(position + 1))
    time_batches(benchmark, batch, lanes, length, "limit", label)
