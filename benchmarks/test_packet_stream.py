"""A packet stream, from files to training targets, beside atomizing the same text from memory."""

import pytest
import torch

from atom_fast import Atomizer, PacketStream
from benchmarks import texts
from benchmarks.harness import at_most, measure

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=5)

MB = 1_000_000
SIZE = 4 * MB


def written(folder, samples):
    paths = [folder / f"{index}.txt" for index in range(len(samples))]
    for path, sample in zip(paths, samples, strict=True):
        path.write_bytes(sample)
    return paths


@pytest.mark.parametrize("label", ["atom_fast", "atomize", "atomize, a batch's bytes at a time"])
@pytest.mark.parametrize(
    ("span", "size", "ratio"), [(32, 4096, 1.3), (32, 1024, 1.3), (1, 4096, 1.3)]
)
def test_batches_with_targets(benchmark, tmp_path, span, size, ratio, label):
    samples = texts.samples("english", SIZE if span > 1 else MB // 5, 2)
    paths, atomizer = written(tmp_path, samples), Atomizer(span)
    whole = atomizer.atomize(samples[0])
    batches = list(PacketStream(paths[0], Atomizer(span)).batches(size))
    assert torch.equal(torch.cat([batch.features for batch in batches]), whole.features)
    payloads = torch.cat([batch.targets()[1].flatten() for batch in batches])
    assert payloads[payloads >= 0].byte().numpy().tobytes() == samples[0]
    step = len(samples[0]) * size // len(whole)
    del whole, batches, payloads

    def stream(path):
        for batch in PacketStream(path, atomizer).batches(size):
            batch.targets()

    def in_pieces(data):
        for start in range(0, len(data), step):
            atomizer.atomize(data[start : start + step], reset=False, flush=False)

    role, function, inputs = {
        "atom_fast": ("ours", stream, paths),
        "atomize": ("limit", atomizer.atomize, samples),
    }.get(label, ("peer", in_pieces, samples))
    measure(
        benchmark,
        function,
        inputs,
        table="PacketStream.batches with targets",
        case=f"PacketStream.batches with targets: english, span {span}, batches of {size:,}",
        role=role,
        label=label,
        work=len(samples[0]),
        target=at_most(ratio, "atomize") if role == "ours" else None,
    )


@pytest.mark.parametrize("label", ["load_state_dict", "skip"])
@pytest.mark.parametrize("count", [1_500_000])
def test_resume(benchmark, tmp_path, count, label):
    paths, atomizer = written(tmp_path, [texts.text("english", 40 * MB)]), Atomizer()
    saved = PacketStream(paths, atomizer)
    assert saved.skip(count) == count
    state = saved.state_dict()

    def resume(_):
        stream = PacketStream(paths, atomizer)
        stream.skip(count) if label == "skip" else stream.load_state_dict(state)
        return stream

    assert next(resume(None)) == next(saved)
    measure(
        benchmark,
        resume,
        [None],
        table="PacketStream, resuming",
        case=f"PacketStream, resuming: english, after {count:,} packets",
        role="peer" if label == "skip" else "ours",
        label=label,
        work=1,
        unit="calls",
    )
