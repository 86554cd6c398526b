"""Seeded property tests: the compiled atomizer gives what the reference does."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast import Atomizer, reference
from tests.atoms.support import (
    assert_features_follow_format,
    awkward_bytes,
    features_of,
    fields_of,
    spans_of,
    state_of,
)

MODES = ["linguistic", "eager"]

spans = st.one_of(st.sampled_from([1, 2, 3, 16, 32]), st.integers(1, 130), st.just(2**63 - 1))
periods = st.sampled_from([256.0, 1.0, 3.0, 10.0, 0.1, 2.5, 1e300, float("inf")])
configurations = st.tuples(spans, periods, st.sampled_from(MODES))
awkward = st.builds(awkward_bytes, st.integers(0, 2**32).map(random.Random), st.integers(0, 500))
inputs = st.one_of(awkward, st.binary(max_size=12), st.text(max_size=80).map(str.encode))
positions = st.one_of(st.integers(0, 1000), st.integers(2**53 - 50, 2**53), st.just(2**61))
states = st.fixed_dictionaries(
    {},
    optional={
        "position": positions,
        "buffer_start": positions,
        "previous_length": st.integers(0, 1000),
        "packet_count": st.integers(0, 1000),
        "buffer": inputs.map(lambda data: data[:90]),
        "last_soft_cut": st.integers(0, 100),
        "context_group": st.lists(st.floats(-2, 2, width=32), min_size=16, max_size=16),
    },
)
calls = st.one_of(
    st.tuples(st.sampled_from(["encode_bytes", "atomize"]), inputs, st.booleans()),
    st.tuples(st.just("advance"), inputs, st.none()),
    st.tuples(
        st.just("packet_from_payload"),
        inputs.filter(bool) | st.binary(min_size=1, max_size=1),
        st.sampled_from(["generated", "newline", "punctuation", "eos", "mine"]),
    ),
    st.tuples(st.just("max_span_bytes"), spans, st.none()),
    st.tuples(st.just("pack_mode"), st.sampled_from(MODES), st.none()),
    st.tuples(st.just("legacy_gen_labels"), st.booleans(), st.none()),
    st.tuples(st.just("position"), positions, st.none()),
)


def perform(atomizer, name, value, option):
    """Returns the packets of the call."""
    if name in ("encode_bytes", "atomize"):
        return list(getattr(atomizer, name)(value, reset=False, flush=option))
    if name == "packet_from_payload":
        flushed = atomizer.encode_bytes(b"", reset=False)
        return [*flushed, atomizer.packet_from_payload(value, option)]
    if name == "advance":
        before = atomizer.packet_count
        assert atomizer.advance(value) == atomizer.packet_count - before
    else:
        setattr(atomizer, name, value)
    return []


@settings(max_examples=200)
@given(configurations, states, st.lists(calls, min_size=1, max_size=6))
def test_any_calls_from_any_state(isa, configuration, state, script):
    ours, theirs = Atomizer(*configuration), reference.Atomizer(*configuration)
    ours.load_state_dict(state)
    theirs.load_state_dict(state)
    for call in script:
        actual, expected = perform(ours, *call), perform(theirs, *call)
        assert fields_of(actual) == fields_of(expected)
        assert_features_follow_format(features_of(actual), features_of(expected))
        assert state_of(ours) == state_of(theirs)


@given(configurations, st.lists(inputs, max_size=8))
def test_payloads_join_back_to_the_chunks(isa, configuration, chunks):
    packets = list(Atomizer(*configuration).stream(chunks))
    assert b"".join(packet.payload for packet in packets) == b"".join(chunks)
    assert [0, *(p.end for p in packets)][:-1] == [p.start for p in packets]


@pytest.fixture(scope="module", params=[1, 2, 3, 5, 16, 32, 54, 55, 200, 2048, 2049])
def long_case(request):
    """Texts that cross blocks, with spans on both sides of each switch between kernels."""
    span = request.param
    data = awkward_bytes(random.Random(span), 35_000)
    if span > 100:
        data += data.replace(b"\n", b"").replace(b"\r", b"")
    return data, {(span, 256.0, m): reference.Atomizer(span, 256.0, m).segment(data) for m in MODES}


def test_long_texts_segment_alike(isa, long_case):
    data, expected = long_case
    for configuration, spans in expected.items():
        assert spans_of(Atomizer(*configuration).segment(data)) == spans_of(spans)


@pytest.mark.parametrize("length", [63, 64, 65, 255, 256, 257, 70_000])
def test_long_payloads(isa, length):
    for payload in (b"x" * length, random.Random(length).randbytes(length)):
        actual = Atomizer().packet_from_payload(payload)
        expected = reference.Atomizer().packet_from_payload(payload)
        assert_features_follow_format(features_of([actual]), features_of([expected]))


def test_unused_nibbles_settle_on_the_same_denormals(isa):
    data = bytes(range(16)) + b"a" * 800
    actual = Atomizer(1).atomize(data).features
    assert_features_follow_format(actual, reference.Atomizer(1).atomize(data).features)
    assert 0 < actual[-1, 304] < torch.finfo(torch.float32).smallest_normal


def test_atomize_many(isa):
    documents = [awkward_bytes(random.Random(size), size) for size in (0, 1, 900)] + ["né"]
    expected = reference.Atomizer(8).atomize_many(documents)
    for ours, theirs in zip(Atomizer(8).atomize_many(documents), expected, strict=True):
        assert spans_of(ours) == spans_of(theirs)
        assert ours.levels.dtype == theirs.levels.dtype
        assert torch.equal(ours.levels, theirs.levels)
        assert_features_follow_format(ours.features, theirs.features)


@pytest.mark.parametrize("mode", MODES)
def test_a_span_that_overruns_by_any_length(isa, mode):
    # Lead bytes keep a span from filling, which moves its end through every bit of a 64-bit word.
    data = b"".join(b"x" * (n % 8) + b"\n" + b"\xe0" * n + b"abc\n" for n in range(20, 170)) * 2
    data += (b"\xe0" * 63 + b"a") * 4
    actual, expected = (
        kind(32, 256, mode).segment(data) for kind in (Atomizer, reference.Atomizer)
    )
    assert spans_of(actual) == spans_of(expected)
