"""AtomBatch.targets and AtomBatch.to."""

import copy
import dataclasses
import pickle
import random

import pytest
import torch
from torch.nn.functional import cross_entropy

from atom_fast import Atomizer, reference
from atom_fast.reference import packet_stream as twin
from tests.atoms.support import TEXT, awkward_bytes, fields_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TENSORS = ("starts", "ends", "boundaries", "levels", "features")


def assert_same_targets(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.cpu(), expected, rtol=0, atol=0)
        assert mine.is_contiguous()


@pytest.mark.parametrize("mode", ["linguistic", "eager"])
@pytest.mark.parametrize("span", [1, 2, 7, 8, 9, 16, 32, 33, 300])
def test_targets_agree_with_the_twin(span, mode, isa):
    rng = random.Random(span)
    ours, theirs = Atomizer(span, pack_mode=mode), reference.Atomizer(span, pack_mode=mode)
    for size in (0, 1, 3, 17, 70, 400, 0):
        data, options = awkward_bytes(rng, size), {"reset": False, "flush": size in (0, 17)}
        expected = twin.targets(theirs.atomize(data, **options))
        assert_same_targets(ours.atomize(data, **options).targets(), expected)


def test_cross_entropy_counts_only_real_bytes():
    lengths, payloads = Atomizer().atomize(b"\x00\xff\nab").targets()
    assert (lengths.tolist(), payloads.tolist()) == ([3, 2], [[0, 255, 10], [97, 98, -100]])
    loss = cross_entropy(torch.zeros(2, 256, 3), payloads, reduction="sum")
    assert loss.item() == pytest.approx(5 * torch.tensor(256.0).log().item())


def test_one_endless_packet_does_not_fill_the_memory_with_padding():
    batch = Atomizer().atomize(b"a\n" * 2000 + b"\x80" * 100_000)
    with pytest.raises(ValueError, match="packet at position 4000 has 100000 bytes"):
        batch.targets()


@pytest.mark.parametrize(("column", "value"), [("ends", 10**6), ("starts", -5), ("ends", 0)])
def test_edited_spans_are_refused(column, value):
    batch = Atomizer().atomize(TEXT)
    getattr(batch, column)[2] = value
    with pytest.raises(ValueError, match="no longer fit"):
        batch.targets()


def test_strided_columns_are_read_by_value():
    batch = Atomizer().atomize(TEXT)
    every_other = dataclasses.replace(
        batch, **{name: getattr(batch, name)[::2] for name in TENSORS}
    )
    assert_same_targets(every_other.targets(), twin.targets(batch[::2]))


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_moved_batch_is_still_a_batch(device):
    batch = Atomizer().atomize(TEXT)
    once = batch.to(device)
    clones = copy.copy(once), pickle.loads(pickle.dumps(once))
    for moved in (once, once.to(device, non_blocking=True), *clones):
        assert {getattr(moved, name).device.type for name in TENSORS} == {device}
        assert len(moved) == len(batch)
        assert fields_of(moved) == fields_of(batch)
        assert fields_of([moved[-1], *moved[1:3]]) == fields_of([batch[-1], *batch[1:3]])
        assert moved[0].features.device.type == device
        found = [(each.device.type, each.shape) for each in moved.targets()]
        assert found == [(device, each.shape) for each in batch.targets()]
        if device != "meta":
            assert_same_targets(moved.targets(), batch.targets())
            assert list(moved.to("cpu")) == list(batch)
    assert batch.features.is_cpu


def test_to_takes_no_dtype():
    with pytest.raises(TypeError, match="dtype"):
        Atomizer().atomize(TEXT).to(torch.float16)
