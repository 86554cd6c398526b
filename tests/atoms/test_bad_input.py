"""Bad input names its cause, and leaves the stream as it was."""

import array

import numpy as np
import pytest
import torch

from atom_fast import Atomizer, reference
from tests.atoms.support import TEXT, fields_of, state_of


@pytest.fixture
def busy():
    """An atomizer in mid-span, which the test must leave there."""
    atomizer, untouched = Atomizer(), Atomizer()
    for each in (atomizer, untouched):
        each.encode_bytes(b"A first line\nand a half", flush=False)
    yield atomizer
    assert state_of(atomizer) == state_of(untouched)
    assert atomizer.encode(TEXT, reset=False) == untouched.encode(TEXT, reset=False)


@pytest.mark.parametrize(
    "method", ["encode_bytes", "atomize", "advance", "segment", "packet_from_payload"]
)
@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        ([10, 97, 256], ValueError, r"\[2\] must be 0 to 255, not 256"),
        ([10, -1], ValueError, r"\[1\] must be 0 to 255, not -1"),
        (np.array([10, 300]), ValueError, "0 to 255, not 300"),
        (np.array([-3], np.int8), ValueError, "0 to 255, not -3"),
        ([10, 1.5], TypeError, r"\[1\] must be an integer, not float"),
        (torch.ones(3), TypeError, "must be an integer, not float"),
        (["a"], TypeError, "must be an integer, not str"),
        (np.zeros((2, 3), np.uint8), ValueError, "one dimension"),
        (5, TypeError, "bytes-like or an iterable of ints, not int"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_values_that_are_not_bytes(busy, method, data, error, cause):
    with pytest.raises(error, match=cause):
        getattr(busy, method)(data)


@pytest.mark.parametrize(
    "convert",
    [
        bytearray,
        memoryview,
        list,
        iter,
        np.bytes_,
        lambda raw: array.array("H", list(raw)),
        lambda raw: np.array(list(raw), np.int64),
        lambda raw: np.repeat(np.frombuffer(raw, np.uint8), 2)[::2],
        lambda raw: memoryview(raw[::-1])[::-1],
        lambda raw: memoryview(raw).cast("c"),
        lambda raw: torch.tensor(list(raw)),
    ],
)
def test_containers_are_read_by_value(convert):
    raw = TEXT.encode()
    expected = Atomizer().encode_bytes(raw)
    assert Atomizer().encode_bytes(convert(raw)) == expected
    assert Atomizer().segment(convert(raw)).ends.tolist() == [packet.end for packet in expected]


def test_text_and_bytes_mixed_up(busy):
    with pytest.raises(TypeError, match="must be bytes, not str"):
        busy.encode_bytes("text")
    with pytest.raises(TypeError, match="must be a str, not bytes"):
        busy.encode(b"bytes")
    with pytest.raises(TypeError, match="list of documents"):
        busy.atomize_many("one document")
    with pytest.raises(TypeError, match=r"documents\[1\]"):
        busy.atomize_many(["fine", None])
    with pytest.raises(TypeError, match="not iterable"):
        list(busy.stream(None))


def test_a_bad_first_chunk_is_refused_whole(busy):
    with pytest.raises(TypeError, match="iterable of chunks"):
        list(busy.stream(b"abc"))
    with pytest.raises(UnicodeEncodeError, match="position 10000"):
        list(busy.stream(["word " * 2000 + "\ud800"]))


def test_lone_surrogate(busy):
    for method in (busy.encode, busy.atomize):
        with pytest.raises(UnicodeEncodeError):
            method("line\n\ud800")


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (torch.zeros(2, 320), ValueError, "out has 2 rows, but the data makes 3 packets"),
        (torch.zeros(0, 320), ValueError, "out has 0 rows"),
        (torch.zeros(9, 640)[:, ::2], ValueError, "contiguous"),
        (torch.zeros(1, 320).expand(9, 320), ValueError, "contiguous"),
        (torch.zeros(9, 319), ValueError, r"\[rows, 320\], not \[9, 319\]"),
        (torch.zeros(9 * 320), ValueError, "shape"),
        (torch.zeros(9, 320, dtype=torch.float16), TypeError, "float32, not torch.float16"),
        (torch.zeros(9, 320, device="meta"), ValueError, "on the CPU"),
        (torch.zeros(9, 320, requires_grad=True), ValueError, "grad"),
        (np.zeros((9, 320), np.float32), TypeError, "torch.Tensor, not ndarray"),
    ],
)
def test_unusable_out(busy, out, error, cause, reset):
    with pytest.raises(error, match=cause):
        busy.atomize(b"a\nb\nc\n", reset=reset, out=out)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"version": "atomizer-v2"}, ValueError, "version 'atomizer-v2'"),
        ({"context_group": torch.zeros(15)}, ValueError, r"shape \(16,\), not \(15,\)"),
        ({"context_group": torch.zeros(4, 4)}, ValueError, "shape"),
        ({"context_group": [[0.0], []]}, ValueError, "shape"),
        ({"context_group": ["0"] * 16}, TypeError, "real numbers"),
        ({"context_group": None}, TypeError, "real numbers"),
        ({"context_group": [float("nan")] * 16}, ValueError, "finite"),
        ({"context_group": [1e300] * 16}, ValueError, "finite"),
        ({"position": -1}, ValueError, "position must be 0 to"),
        ({"position": 2**64}, ValueError, "position must be 0 to"),
        ({"packet_count": "3"}, TypeError, "packet_count must be an int"),
        ({"previous_length": 1.5}, TypeError, "previous_length must be an int"),
        ({"buffer": "text"}, TypeError, "buffer must be bytes"),
        ({"buffer": 3}, TypeError, "buffer must be bytes-like"),
        ({"buffer_start": None}, TypeError, "buffer_start must be an int"),
        ({"last_soft_cut": -2}, ValueError, "last_soft_cut must be 0 to"),
    ],
)
def test_broken_state(busy, change, error, cause):
    with pytest.raises(error, match=cause):
        busy.load_state_dict({**Atomizer().state_dict(), **change})


def test_state_that_is_no_dict(busy):
    with pytest.raises(TypeError, match="state must be a dict"):
        busy.load_state_dict([1, 2])


BAD_SETTINGS = [
    ("max_span_bytes", 0),
    ("max_span_bytes", 0.9),
    ("phase_period", 0),
    ("phase_period", -1.0),
    ("phase_period", float("nan")),
    ("pack_mode", "lazy"),
]


@pytest.mark.parametrize("kind", [Atomizer, reference.Atomizer])
@pytest.mark.parametrize(("name", "value"), BAD_SETTINGS)
def test_bad_configuration(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *BAD_SETTINGS,
        ("max_span_bytes", 2**63),
        ("max_span_bytes", float("inf")),
        ("position", -1),
        ("context_group", torch.zeros(3)),
    ],
)
def test_bad_attribute(busy, name, value):
    with pytest.raises(ValueError, match=name):
        setattr(busy, name, value)


def test_bad_payload(busy):
    with pytest.raises(ValueError, match="10 bytes are pending"):
        busy.packet_from_payload(b"a")
    with pytest.raises(ValueError, match="empty"):
        Atomizer().packet_from_payload(b"")
    with pytest.raises(TypeError, match="boundary must be a str"):
        Atomizer().packet_from_payload(b"a", 3)


def test_bad_thread_count(busy):
    with pytest.raises(ValueError, match="threads must be at least 1"):
        busy.atomize_many(["a"], threads=0)


def test_batch_index():
    batch = Atomizer().atomize("a\nb\nc")
    assert fields_of([batch[-1], batch[np.int64(0)]]) == fields_of(batch[::-2])
    with pytest.raises(IndexError, match="no packet 3 in a batch of 3"):
        batch[3]
    with pytest.raises(TypeError, match="int or a slice"):
        batch["a"]
