"""`token_logprobs` beside torch's `log_softmax`, forward and backward: time and peak memory."""

import functools

import pytest
import torch

from benchmarks import trainers
from benchmarks.harness import at_least, measure
from benchmarks.logits import ModelUnavailable, make_logits
from benchmarks.memory import peak_bytes

pytestmark = pytest.mark.benchmark(max_time=1, min_rounds=5)

ROWS, VOCAB_SIZE = 512, 49_152
OURS, PEER = "atom_fast", "log_softmax"
ENTRIES = {OURS: ("ours", trainers.fused), PEER: ("peer", trainers.by_log_softmax)}
TABLE = "token_logprobs"


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@functools.lru_cache(1)
def _batch(dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        logits = make_logits("real", ROWS, VOCAB_SIZE)
    except ModelUnavailable as error:
        pytest.skip(str(error))
    generator = torch.Generator().manual_seed(0)
    targets = torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
    return logits.to(getattr(torch, dtype)).requires_grad_(), targets


@pytest.mark.parametrize("label", ENTRIES)
@pytest.mark.parametrize(
    ("dtype", "with_entropy"), [("float32", True), ("float32", False), ("bfloat16", True)]
)
def test_forward_and_backward(benchmark, dtype, with_entropy, label):
    role, function = ENTRIES[label]
    logits, targets = _batch(dtype)
    few = logits[:4], targets[:4], with_entropy
    torch.testing.assert_close(function(*few), trainers.by_log_softmax(*few), rtol=0.01, atol=1e-4)

    run = functools.partial(function, targets=targets, with_entropy=with_entropy)
    case = f"{ROWS} x {VOCAB_SIZE:,} {dtype}, {'with' if with_entropy else 'no'} entropy"
    megabytes = peak_bytes(lambda: run(logits)) / 1e6
    place = [f"{TABLE}, peak memory beside the logits", case, label]
    benchmark.extra_info["cells"] = [{"at": place, "value": megabytes, "unit": "MB"}]
    target = at_least(3, PEER) if label == OURS else None
    labels = {"table": TABLE, "role": role, "label": label, "target": target}
    measure(benchmark, run, [logits], case=case, work=ROWS, unit="rows", **labels)
