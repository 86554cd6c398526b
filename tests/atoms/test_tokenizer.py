"""AtomTokenizer gives the ids of its twin, and of the packets recorded from ATOM."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import atom_fast
from atom_fast import Atomizer, reference
from atom_fast.atoms import AtomFractusTokenizer, AtomTokenizer
from tests.atoms.support import TEXT, assert_features_follow_format, awkward_bytes

each_kind = pytest.mark.parametrize(
    "kind", [AtomTokenizer, reference.AtomTokenizer], ids=["compiled", "reference"]
)
spans = st.one_of(st.sampled_from([1, 2, 3, 16, 32]), st.integers(1, 130), st.just(2**63 - 1))
configurations = st.tuples(
    spans, st.sampled_from(["linguistic", "eager"]), st.sampled_from([256.0, 2.5])
)
awkward = st.builds(awkward_bytes, st.integers(0, 2**32).map(random.Random), st.integers(0, 600))
texts = st.text(max_size=40) | awkward.map(lambda data: data.decode(errors="ignore"))


@pytest.mark.parametrize("home", [atom_fast, atom_fast.atoms], ids=["root", "atoms"])
def test_the_constants_that_fractus_imports(home):
    expected = {"VOCAB_SIZE": 266, "PAD": 256, "BOS": 257, "EOS": 258, "BOUNDARY_BASE": 258}
    assert {name: getattr(home, name) for name in expected} == expected
    assert set(expected) <= set(home.__all__)
    newline = home.BOUNDARY_BASE + 3
    assert AtomTokenizer().encode("a\n") == [home.BOS, *b"a\n", newline, home.EOS]


@each_kind
def test_the_format_by_example(kind):
    tokenizer = kind(pack_mode="eager")
    assert (tokenizer.VERSION, tokenizer.vocab_size) == ("atom-fractus-v1", 266)
    assert (tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id) == (256, 257, 258)
    body = [*b"a ", 259, *b"b,", 260, 10, 261, *b"c1", 262, *b"d" * 32, 263, *b"e", 264]
    text = "a b,\nc1" + "d" * 32 + "e"
    assert tokenizer.encode(text) == [257, *body, 258]
    assert tokenizer.encode(text, add_specials=False) == body
    assert tokenizer.encode_open(text)[0] == [257, *body[:-1]]
    assert tokenizer.encode_open("a ")[0] == [257, *b"a ", 259]
    assert tokenizer.encode_open("")[0] == [257]
    assert tokenizer.encode("") == [257, 258]
    ids, features = tokenizer.encode_with_features(text)
    assert features.any(dim=1).tolist() == [value > 258 for value in ids]
    assert_features_follow_format(
        features[features.any(dim=1)], Atomizer(pack_mode="eager").atomize(text).features
    )


def test_fractus_finds_the_class_under_its_own_name():
    assert AtomFractusTokenizer is AtomTokenizer


@given(configurations, awkward | st.binary(max_size=12), st.booleans())
def test_ids_match_the_reference(isa, configuration, data, specials):
    ours, twin = AtomTokenizer(*configuration), reference.AtomTokenizer(*configuration)
    expected = twin.encode_array(data, specials)
    np.testing.assert_array_equal(ours.encode_array(data, specials), expected, strict=True)
    assert ours.encode_bytes(data, specials) == expected.tolist()
    assert ours.payload_bytes(expected) == twin.payload_bytes(expected) == data
    assert ours.decode(expected) == twin.decode(expected)


@settings(max_examples=50)
@given(configurations, texts, st.booleans())
def test_features_match_the_reference(isa, configuration, text, specials):
    ours, twin = AtomTokenizer(*configuration), reference.AtomTokenizer(*configuration)
    for (ids, features), (expected_ids, expected_features) in [
        (ours.encode_with_features(text, specials), twin.encode_with_features(text, specials)),
        (ours.encode_open(text), twin.encode_open(text)),
    ]:
        assert ids == expected_ids
        assert_features_follow_format(features, expected_features)


@pytest.fixture(scope="module")
def golden():
    """The recorded cases that are one whole document, as (configuration, bytes, ids)."""
    documents = []
    with gzip.open(Path(__file__).parents[1] / "data" / "atomizer-golden.jsonl.gz") as lines:
        for case in map(json.loads, lines):
            call, *others = case["calls"]
            if others or call["method"] != "encode_bytes" or not call["args"].get("flush", True):
                continue
            ids = [257]
            for payload, _, label, *_ in case["packets"]:
                ids += [*bytes.fromhex(payload), 258 + Atomizer._BOUNDARY_CODES[label]]
            documents.append((case["config"], bytes.fromhex(call["args"]["raw"]), [*ids, 258]))
    assert len(documents) > 100
    return documents


def test_golden_compiled(golden, isa):
    for configuration, raw, ids in golden:
        assert AtomTokenizer(**configuration).encode_bytes(raw) == ids


def test_golden_reference(golden):
    for configuration, raw, ids in golden:
        assert reference.AtomTokenizer(**configuration).encode_bytes(raw) == ids


@pytest.mark.parametrize("order", [1, -1], ids=["denser", "sparser"])
@pytest.mark.parametrize(("span", "mode"), [(32, "linguistic"), (32, "eager"), (1, "eager")])
def test_long_text_whose_start_misjudges_its_size(isa, span, mode, order):
    parts = [b"\x80" * 150_000, awkward_bytes(random.Random(0), 150_000), b"\n" * 150_000]
    data = b"".join(parts[::order])
    cuts = Atomizer(span, pack_mode=mode).segment(data)
    markers = 258 + cuts.boundaries.numpy().astype(np.int16)
    expected = np.insert(np.frombuffer(data, np.uint8).astype(np.int16), cuts.ends.numpy(), markers)
    np.testing.assert_array_equal(AtomTokenizer(span, mode).encode_array(data, False), expected)


def test_encode_array_takes_str_and_anything_bytes_like():
    tokenizer, raw = AtomTokenizer(), TEXT.encode()
    expected = reference.AtomTokenizer().encode(TEXT)
    strided = np.repeat(np.frombuffer(raw, np.uint8), 2)[::2]
    for data in (TEXT, bytearray(raw), memoryview(raw), strided, list(raw)):
        ids = tokenizer.encode_array(data)
        assert ids.tolist() == expected
        assert ids.flags.writeable


@pytest.mark.parametrize("last", [0x7F, 0xFF, 0xFFFF, 0x10FFFF], ids=hex)
def test_a_str_of_any_width_is_read_as_its_utf8(last):
    every = "".join(chr(point) for point in range(last + 1) if not 0xD800 <= point <= 0xDFFF)
    sparse = "".join("a" * gap + chr(last) for gap in range(400))
    tokenizer = AtomTokenizer()
    for text in (every, sparse, chr(last), chr(last) * 70_000, np.str_(sparse)):
        expected = tokenizer.encode_array(text.encode())
        np.testing.assert_array_equal(tokenizer.encode_array(text), expected, strict=True)


@pytest.mark.parametrize("tail", ["\ud800", "\udfff" + "a" * 99, "\ud83d\udea2🚢"], ids=ascii)
def test_a_surrogate_is_reported_where_it_lies(tail):
    with pytest.raises(UnicodeEncodeError) as caught:
        AtomTokenizer().encode_array("a" * 70_000 + tail)
    assert caught.value.start == 70_000


IDS = [257, *"né".encode(), 259, -100, 256, 0xFF, 265, 33, 258]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        iter,
        np.array,
        torch.tensor,
        pytest.param(lambda ids: np.array(ids, ">i2"), id="big-endian"),
        pytest.param(lambda ids: np.array(ids, object), id="objects"),
        pytest.param(lambda ids: np.array(ids).astype(np.uint64), id="uint64"),
        pytest.param(lambda ids: torch.tensor(ids).to(torch.uint16), id="torch.uint16"),
        pytest.param(lambda ids: torch.tensor([ids, ids]).T.contiguous()[:, 0], id="strided"),
        pytest.param(lambda ids: list(torch.tensor(ids)), id="list of tensors"),
        pytest.param(lambda ids: [*ids, 2**70 + 65], id="huge"),
        pytest.param(
            lambda ids: torch.tensor(ids, device="cuda"),
            id="cuda",
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
        ),
    ],
)
def test_decode_takes(convert):
    assert AtomTokenizer().decode(convert(IDS)) == "né\ufffd!"


def test_decode_takes_narrow_and_empty_runs():
    payload_bytes = AtomTokenizer().payload_bytes
    assert payload_bytes(np.array([-1, 65], np.int8)) == b"A"
    assert payload_bytes(torch.tensor([255, 65], dtype=torch.uint8)) == b"\xffA"
    assert payload_bytes(b"12345678") == b"12345678"
    assert (
        payload_bytes([]) == payload_bytes(np.array([])) == payload_bytes(torch.tensor([])) == b""
    )


@pytest.mark.parametrize(
    ("method", "value", "error", "message"),
    [
        ("decode", "text", TypeError, "list, array or tensor of ints, not str"),
        ("decode", 65, TypeError, "not int"),
        ("decode", [65, 66.0], TypeError, r"ids\[1\] must be an int, not float"),
        ("decode", [[65]], TypeError, r"ids\[0\] must be an int, not list"),
        ("decode", np.ones(2, bool), TypeError, "integers, not bool"),
        ("decode", torch.ones(2, dtype=torch.bfloat16), TypeError, "not torch.bfloat16"),
        ("decode", torch.tensor([[65, 66]]), ValueError, r"one dimension, not shape \[1, 2\]"),
        ("encode", b"text", TypeError, "see encode_bytes"),
        ("encode_open", None, TypeError, "must be a str, not NoneType"),
        ("encode_bytes", "text", TypeError, "must be bytes, not str"),
        ("encode_array", 5, TypeError, "not int"),
        ("encode_array", [65, 256], ValueError, "0 to 255, not 256"),
        ("encode_array", "\ud800", UnicodeEncodeError, "surrogates"),
    ],
)
def test_bad_input(method, value, error, message):
    with pytest.raises(error, match=message):
        getattr(AtomTokenizer(), method)(value)
