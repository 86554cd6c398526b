"""The extension's IdStream, which takes many documents a call and documents in pieces."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atom_fast import reference
from atom_fast._native import IdStream
from atom_fast.atoms import AtomTokenizer
from tests.atoms.support import awkward_bytes

GUARD = -7


def columns(ranges):
    return np.array(ranges, np.int64).reshape(-1, 2).T


def write(stream, data, ranges, finish=True):
    """Also checks that nothing is written past the room that the stream asks for."""
    starts, ends = columns(ranges)
    room = stream.room(int((ends - starts).sum()), len(ranges))
    out = np.full(room + 64, GUARD, np.int16)
    written = stream.write(data, starts, ends, out[:room], finish)
    assert (out[room:] == GUARD).all()
    return out[:written].tolist()


def assert_any_calls_give(tokenizer, data, ranges, rng):
    """Takes the ranges in calls of random extent, most of which stop inside a document."""
    expected = [tokenizer.encode_bytes(data[start:end]) for start, end in ranges]
    configuration = tokenizer.max_span_bytes, tokenizer.pack_mode == "eager"
    writer, counter = IdStream(*configuration), IdStream(*configuration)
    ids, sizes, left = [], np.zeros(len(ranges), np.int64), list(ranges)
    while left:
        first, taken = len(ranges) - len(left), rng.randint(1, len(left))
        call, left = left[:taken], left[taken:]
        if not (finish := rng.random() < 0.3):
            start, end = call[-1]
            middle = rng.randint(start, end)
            call[-1], left = (start, middle), [(middle, end), *left]
        written = write(writer, data, call, finish)
        counts = counter.count(data, *columns(call), finish)
        assert (counts.sum(), counter.pending) == (len(written), writer.pending)
        sizes[first : first + taken] += counts
        ids += written
    assert ids == [value for document in expected for value in document]
    assert sizes.tolist() == [len(document) for document in expected]
    assert writer.markers == [ids.count(marker) for marker in range(259, 265)]
    assert counter.markers == [0] * 6


@settings(max_examples=60)
@given(
    st.sampled_from([1, 2, 3, 16, 32, 100]),
    st.sampled_from(["linguistic", "eager"]),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 400)).map(sorted), max_size=8),
    st.integers(0, 2**32),
)
def test_ranges_and_chunks_match_the_reference(isa, span, mode, ranges, seed):
    rng = random.Random(seed)
    assert_any_calls_give(reference.AtomTokenizer(span, mode), awkward_bytes(rng, 400), ranges, rng)


@pytest.mark.parametrize("mode", ["linguistic", "eager"])
@pytest.mark.parametrize("span", [1, 32, 2**63 - 1])
def test_calls_longer_than_the_stage(isa, span, mode):
    rng = random.Random(span)
    data = awkward_bytes(rng, 150_000) + b"\x80" * 150_000 + b"end"
    starts = [rng.randrange(150_000) for _ in range(600)]
    ranges = [(start, start + rng.randrange(600)) for start in starts]
    ranges[300] = (0, len(data))
    assert_any_calls_give(AtomTokenizer(span, mode), data, ranges, rng)


def test_documents_that_end_around_the_edge_of_the_stage():
    data, tokenizer = b"pears, " * 10_000, AtomTokenizer()
    for size in range(64_508, 64_516):
        ranges = [(0, size), (0, 0), (0, 3)]
        expected = [value for _, end in ranges for value in tokenizer.encode_bytes(data[:end])]
        assert write(IdStream(32, False), data, ranges) == expected


def test_an_open_document_holds_its_last_span_back():
    stream = IdStream(32, True)
    assert write(stream, b"ab cd", [(0, 5)], finish=False) == [257, *b"ab ", 259]
    assert write(stream, b"", [], finish=False) == []
    assert stream.pending == 2
    with pytest.raises(ValueError, match="takes a range"):
        write(stream, b"", [])
    assert write(stream, b"", [(0, 0), (0, 0)]) == [*b"cd", 264, 258, 257, 258]
    assert stream.pending == 0


def test_room_covers_the_worst_cases(isa):
    stream = IdStream(32, False)
    assert write(stream, b"\n" * 99, [(0, 99)]) == [257, *[10, 261] * 99, 258]
    assert write(stream, b"", [(0, 0)] * 70_000) == [257, 258] * 70_000
    assert write(stream, b"\x80" * 999, [(0, 999)], finish=False) == [257]
    assert write(stream, b"", [(0, 0)]) == [*b"\x80" * 999, 264, 258]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"starts": [-1]}, ValueError, "range 0, -1 to 4, is not within 4 bytes"),
        ({"ends": [5]}, ValueError, "not within"),
        ({"starts": [3], "ends": [2]}, ValueError, "not within"),
        ({"ends": [1, 2]}, ValueError, "1 starts, but 2 ends"),
        ({"starts": [[0]]}, ValueError, "one dimension"),
        ({"starts": np.zeros(1)}, TypeError, "incompatible"),
        ({"data": "text"}, TypeError, "bytes-like"),
        ({"out": np.zeros(10, np.int16)}, ValueError, "needs room"),
        ({"out": np.zeros(99, np.int8)}, TypeError, "incompatible"),
        ({"out": np.zeros(198, np.int16)[::2]}, TypeError, "incompatible"),
        ({"out": np.zeros(199, np.int8)[1:].view(np.int16)}, ValueError, "aligned"),
        ({"out": read_only(np.zeros(99, np.int16))}, ValueError, "not writeable"),
    ],
)
def test_a_refused_call_changes_nothing(change, error, message):
    stream = IdStream(32, False)
    write(stream, b"ab", [(0, 2)], finish=False)
    good = {"data": b"text", "starts": [0], "ends": [4], "out": np.zeros(99, np.int16)}
    with pytest.raises(error, match=message):
        stream.write(**{**good, **change}, finish=True)
    assert write(stream, b"c", [(0, 1)]) == [*b"abc", 264, 258]


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="at least 1"):
        IdStream(0, False)
    with pytest.raises(ValueError, match="below 2"):
        IdStream(32, False).room(2**63, 1)
