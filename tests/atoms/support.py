"""Inputs and comparisons that the atomizer's tests share."""

import os
import random

import numpy as np
import torch

TEXT = (
    "The night ferry left at 23:40 with 118 crates of pears (grade A2) and one piano.\r\n"
    "Паром отошёл от причала, и никто ни о чём не спрашивал.\n"
    "渡轮在夜里离开了码头，谁也没有问为什么。🚢\n"
    "\tfor crate in hold:   weigh(crate)"
)

# Entropy, sine, cosine and similarity: the format fixes these to within TOLERANCE, not to the bit.
INEXACT_COLUMNS = [294, 298, 299, 301]
TOLERANCE = 5e-7

# Each kind of text draws its pieces from a few of these, so that rare rules come up often.
PIECES = [
    [b"a", b"Z", b"ferry", b"incomprehensibilities"],
    [b"7", b"2024"],
    [b" "],
    [b" ", b"\t"],
    [b"\n", b"\r", b"\r\n"],
    [b".", b"_", b"@", b"[", b"`", b"{", b"~", b"/", b":", b"!"],
    [b"\x00", b"\x0b", b"\x1f", b"\x7f"],
    ["ж".encode(), "é".encode()],
    ["渡".encode()],
    ["🚢".encode()],
    [b"\x80", b"\xbf"],
    [b"\xc0", b"\xc1", b"\xc2", b"\xdf", b"\xe0", b"\xef", b"\xf0", b"\xf4", b"\xf5", b"\xff"],
    [bytes([byte]) for byte in range(256)],
]


def awkward_bytes(rng: random.Random, size: int) -> bytes:
    """Stretches of text of changing kinds, with runs, and with broken UTF-8."""
    data = bytearray()
    while len(data) < size:
        kinds = rng.sample(PIECES, rng.randint(1, 5))
        weights = [rng.random() ** 3 + 0.01 for _ in kinds]
        for kind in rng.choices(kinds, weights, k=rng.randint(1, 150)):
            data += rng.choice(kind) * (rng.randint(2, 70) if rng.random() < 0.02 else 1)
    return bytes(data[:size])


def fields_of(packets):
    return [(p.payload, p.start, p.end, p.boundary, p.level, p.phase, p.duration) for p in packets]


def features_of(packets) -> torch.Tensor:
    return torch.stack([p.features for p in packets]) if len(packets) else torch.empty(0, 320)


def bits(floats: torch.Tensor) -> np.ndarray:
    """Unlike the floats themselves, these tell 0.0 from -0.0."""
    assert floats.dtype == torch.float32
    return floats.numpy().view(np.uint32)


def assert_same_bits(actual: torch.Tensor, expected: torch.Tensor) -> None:
    np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)


def assert_features_follow_format(actual: torch.Tensor, expected: torch.Tensor) -> None:
    exact = [column for column in range(320) if column not in INEXACT_COLUMNS]
    assert_same_bits(actual[:, exact], expected[:, exact])
    np.testing.assert_allclose(
        actual[:, INEXACT_COLUMNS], expected[:, INEXACT_COLUMNS], rtol=0, atol=TOLERANCE
    )
    assert torch.equal(actual[:, 294].signbit(), expected[:, 294].signbit())


def comparable(state: dict) -> dict:
    context = torch.as_tensor(state["context_group"], dtype=torch.float32)
    return {**state, "context_group": bits(context).tolist()}


def state_of(atomizer) -> dict:
    return comparable(atomizer.state_dict())


def spans_of(spans):
    columns = (spans.starts, spans.ends, spans.boundaries)
    assert [column.dtype for column in columns] == [torch.int64, torch.int64, torch.uint8]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def flip_a_byte(path, offset):
    """Keeps the size and the time of modification."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
