"""`token_nats` beside torch's cross-entropy, and one read of the logits."""

import functools

import pytest
import torch
import torch.nn.functional as F

from atom_fast import reference, token_nats
from benchmarks.harness import at_least, measure
from benchmarks.logits import make_logits

pytestmark = pytest.mark.benchmark(max_time=1, min_rounds=8)

ROWS, VOCAB_SIZE = 512, 262_144
DISTINCT_ROWS = 32
OURS, LIMIT, REFERENCE = "atom_fast", "one read", "reference"
BY_ROW, ONE_SHOT = "cross_entropy by row", "cross_entropy"


def _by_row(logits, targets):
    pairs = zip(logits, targets, strict=True)
    # Keeping each result as a tensor would fragment the heap, and slow this several times over.
    return [F.cross_entropy(row.float(), target).item() for row, target in pairs]


def _one_shot(logits, targets):
    return F.cross_entropy(logits.float(), targets, reduction="none")


def _read(logits, _):
    return logits.view(torch.int16).numpy().max()


ENTRIES = {
    OURS: ("ours", token_nats),
    LIMIT: ("limit", _read),
    REFERENCE: ("reference", reference.token_nats),
    BY_ROW: ("peer", _by_row),
    ONE_SHOT: ("peer", _one_shot),
}


@functools.lru_cache(1)
def _batch() -> tuple[torch.Tensor, torch.Tensor]:
    """Rows repeat, but each has memory of its own."""
    logits = make_logits("zipf", DISTINCT_ROWS, VOCAB_SIZE).bfloat16()
    logits = logits[torch.arange(ROWS) % DISTINCT_ROWS]
    targets = torch.randint(VOCAB_SIZE, (ROWS,), generator=torch.Generator().manual_seed(0))
    expected = reference.token_nats(logits[:4], targets[:4])
    torch.testing.assert_close(token_nats(logits, targets)[:4], expected, rtol=1e-5, atol=0)
    return logits, targets


def _measure(benchmark, label, batch, target) -> None:
    role, function = ENTRIES[label]

    def run(inputs) -> None:
        function(*inputs)

    if label == REFERENCE:
        batch = [each[:DISTINCT_ROWS] for each in batch]
    run(batch)
    labels = {"table": "token_nats", "role": role, "label": label, "target": target}
    case = f"{ROWS} x {VOCAB_SIZE:,} bfloat16"
    measure(benchmark, run, [batch], case=case, work=len(batch[0]), unit="rows", **labels)


@pytest.mark.parametrize("label", ENTRIES)
def test_one_thread(benchmark, label):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    # Once it has freed a large block, glibc keeps smaller ones. Until then each upcast row may
    # fault in fresh pages, which makes the peer several times slower.
    torch.empty(24 << 20, dtype=torch.uint8)
    try:
        target = at_least(2.5, BY_ROW) if label == OURS else None
        _measure(benchmark, label, _batch(), target)
    finally:
        torch.set_num_threads(before)
