"""Replays calls recorded from ATOM's own Atomizer."""

import base64
import gzip
import json
from pathlib import Path

import pytest
import torch

from atom_fast import Atomizer, reference
from tests.atoms.support import assert_features_follow_format, comparable, features_of, state_of


def with_bytes(record: dict) -> dict:
    hexadecimal = record.keys() & {"raw", "payload", "buffer"}
    return {**record, **{key: bytes.fromhex(record[key]) for key in hexadecimal}}


@pytest.fixture(scope="module")
def cases():
    with gzip.open(Path(__file__).parents[1] / "data" / "atomizer-golden.jsonl.gz") as lines:
        loaded = [json.loads(line, object_hook=with_bytes) for line in lines]
    assert len(loaded) == 736
    return loaded


def replay(kind, case, bytes_method):
    atomizer = kind(**case["config"])
    atomizer.legacy_gen_labels = case["legacy_gen_labels"]
    packets = []
    for call in case["calls"]:
        arguments = dict(call["args"])
        if call["method"] == "encode_bytes":
            packets += getattr(atomizer, bytes_method)(arguments.pop("raw"), **arguments)
        elif call["method"] == "packet_from_payload":
            packets.append(atomizer.packet_from_payload(**arguments))
        else:
            getattr(atomizer, call["method"])(**arguments)

    found = [[p.payload.hex(), p.start, p.boundary, p.level, p.phase] for p in packets]
    assert found == case["packets"]
    assert all(p.end - p.start == p.length == p.duration == len(p.payload) for p in packets)
    assert state_of(atomizer) == comparable(case["state"])
    if "features" in case and packets:
        recorded = bytearray(base64.b64decode(case["features"]))
        expected = torch.frombuffer(recorded, dtype=torch.float32).view(-1, 320)
        assert_features_follow_format(features_of(packets), expected)


def replay_all(kind, cases, bytes_method):
    for case in cases:
        try:
            replay(kind, case, bytes_method)
        except AssertionError as error:
            raise AssertionError(f"golden case {case['name']}") from error


def test_reference(cases):
    replay_all(reference.Atomizer, cases, "encode_bytes")


@pytest.mark.parametrize("bytes_method", ["encode_bytes", "atomize"])
def test_compiled(cases, isa, bytes_method):
    replay_all(Atomizer, cases, bytes_method)
