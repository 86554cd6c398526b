"""However the compiled atomizer is driven, every column has the same bits."""

import random
from itertools import pairwise

import pytest
import torch

from atom_fast import Atomizer, _native
from tests.atoms.support import (
    TEXT,
    assert_same_bits,
    awkward_bytes,
    features_of,
    fields_of,
    spans_of,
    state_of,
)

DATA = TEXT.encode() * 5 + awkward_bytes(random.Random(0), 9000)


@pytest.fixture(
    scope="module",
    params=[(32, 256.0, "linguistic"), (1, 7.0, "linguistic"), (200, 2.5, "eager")],
    ids=str,
)
def case(request):
    """Made on the baseline instruction set, for tests that run on each."""
    before = _native.active_isa()
    _native.set_isa(_native.available_isas()[0])
    batch = Atomizer(*request.param).atomize(DATA)
    _native.set_isa(before)
    return request.param, batch


def test_packets_and_batches(case, isa):
    configuration, expected = case
    packets = Atomizer(*configuration).encode_bytes(DATA)
    assert fields_of(packets) == fields_of(expected)
    assert_same_bits(features_of(packets), expected.features)
    assert spans_of(Atomizer(*configuration).segment(DATA)) == spans_of(expected)


def test_any_chunking(case, isa):
    configuration, expected = case
    cuts = [0, *sorted(random.Random(1).choices(range(len(DATA)), k=150)), len(DATA)]
    atomizer = Atomizer(*configuration)
    batches = [atomizer.atomize(DATA[a:b], reset=False, flush=False) for a, b in pairwise(cuts)]
    batches.append(atomizer.atomize(b"", reset=False))
    assert [span for batch in batches for span in spans_of(batch)] == spans_of(expected)
    assert_same_bits(torch.cat([batch.features for batch in batches]), expected.features)


def test_generation_sees_the_features_of_training(case, isa):
    configuration, expected = case
    atomizer = Atomizer(*configuration)
    packets = [atomizer.packet_from_payload(p.payload, p.boundary) for p in expected[:1500]]
    assert_same_bits(features_of(packets), expected.features[:1500])


def test_advance_leaves_the_state_that_encoding_does(case, isa):
    configuration, expected = case
    skipping, encoding = Atomizer(*configuration), Atomizer(*configuration)
    skipped = skipping.advance(DATA[:5001])
    assert skipped == len(encoding.encode_bytes(DATA[:5001], flush=False))
    assert state_of(skipping) == state_of(encoding)
    rest = skipping.atomize(DATA[5001:], reset=False)
    assert_same_bits(rest.features, expected.features[skipped:])


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_any_thread_count(case, isa, threads):
    configuration, expected = case
    for batch in Atomizer(*configuration).atomize_many([DATA] * 5, threads=threads):
        assert spans_of(batch) == spans_of(expected)
        assert_same_bits(batch.features, expected.features)


@pytest.mark.parametrize("threads", [2, 5])
def test_many_short_documents_keep_their_order(case, threads):
    """Enough of them that some batches are made while other threads still work."""
    atomizer = Atomizer(*case[0])
    documents = [DATA[start % 97 :][: start % 400] for start in range(1000)]
    batches = atomizer.atomize_many(documents, threads=threads)
    for document, batch in zip(documents, batches, strict=True):
        expected = atomizer.atomize(document)
        assert spans_of(batch) == spans_of(expected)
        assert_same_bits(batch.features, expected.features)
        assert fields_of(batch[:1]) == fields_of(expected[:1])


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_out_of_any_alignment_and_content(case, isa, offset):
    configuration, expected = case
    rows = len(expected)
    memory = torch.full((offset + (rows + 2) * 320,), torch.nan)
    out = memory[offset:].view(-1, 320)
    batch = Atomizer(*configuration).atomize(DATA, out=out)
    assert batch.features.data_ptr() == out.data_ptr()
    assert_same_bits(batch.features, expected.features)
    assert memory[:offset].isnan().all()
    assert out[rows:].isnan().all()


def test_flush_to_zero_changes_nothing(isa):
    data = bytes(range(16)) + b"a" * 800
    expected = Atomizer(1).atomize(data).features
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        bulk = Atomizer(1).atomize(data).features
        lazy = [packet.features for packet in Atomizer(1).encode_bytes(data)]
        still_flushing = (torch.tensor(1e-38) / 8).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bits(bulk, expected)
    assert_same_bits(torch.stack(lazy), expected)


def test_phases_do_not_depend_on_the_calls_before():
    """Short calls share a table of phases, which must follow the period of each."""
    text = b"0123456789" * 10
    for period in (7.0, 8.0, 7.5, 7.0, 65536.0, 65537.0, 8.0):
        atomizer = Atomizer(1, period)
        rows = torch.stack([packet.features for packet in atomizer.encode_bytes(text)])
        angles = torch.arange(len(text), dtype=torch.float64) % period * 2 * torch.pi / period
        waves = torch.stack([angles.sin(), angles.cos()], dim=1)
        assert (rows[:, 298:300] - waves).abs().max() < 1e-7
        assert torch.equal(atomizer.atomize(text).features, rows)
