"""The atomizer beside its reference, and beside the least work that gives as much output."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from atom_fast import Atomizer, reference
from benchmarks import texts
from benchmarks.harness import Target, at_least, at_most, measure
from tests.atoms.support import assert_features_follow_format, features_of, fields_of, spans_of

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=5)
each_role = pytest.mark.parametrize("role", ["ours", "limit", "reference"])

MB = 1_000_000
REFERENCE_PACKETS = 400  # The reference is timed on about this many.


class Case(NamedTuple):
    text: str
    size: int = 4 * MB
    span: int = 32
    mode: str = "linguistic"
    at_most: float | None = None

    def __str__(self) -> str:
        size = f"{self.size / MB:g} MB" if self.size >= MB // 10 else f"{self.size:,} B"
        return f"{self.text}, {size}, span {self.span}, {self.mode}"

    def inputs(self) -> list[bytes]:
        return texts.samples(self.text, self.size, 2 if self.size >= MB // 10 else 200)

    def atomizer(self, kind: Any = Atomizer) -> Any:
        return kind(self.span, pack_mode=self.mode)

    def target(self, versus: str) -> Target | None:
        return None if self.at_most is None else at_most(self.at_most, versus)

    def rows(self) -> int:
        return max(len(self.atomizer().segment(data)) for data in self.inputs())

    def reference_inputs(self) -> list[bytes]:
        return [data[: REFERENCE_PACKETS * self.span] for data in self.inputs()[:8]]


@pytest.fixture(autouse=True)
def _one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@functools.cache
def check_agreement(case: Case) -> None:
    ours, head = case.atomizer(), case.reference_inputs()[0]
    expected = case.atomizer(reference.Atomizer).atomize(head)
    assert spans_of(ours.segment(head)) == spans_of(expected)
    for packets in (ours.encode_bytes(head), ours.atomize(head)):
        assert fields_of(packets) == fields_of(expected)
        assert_features_follow_format(features_of(packets), expected.features)
    spans = ours.segment(case.inputs()[0])
    assert torch.equal(spans.starts[1:], spans.ends[:-1])
    assert spans.ends[-1] == case.size


def run_case(
    benchmark: Any,
    table: str,
    case: Case,
    role: str,
    work: Callable[[Any, bytes], object],
    limit: Callable[[bytes], object],
    limit_label: str,
) -> None:
    """Times `work` with one of the two atomizers, or else `limit`."""
    check_agreement(case)
    inputs: Sequence[bytes] = case.inputs()
    if role == "ours":
        function, label = functools.partial(work, case.atomizer()), "atom_fast"
    elif role == "reference":
        function, label = functools.partial(work, case.atomizer(reference.Atomizer)), "reference"
        inputs = case.reference_inputs()
    else:
        function, label = limit, limit_label
    function(inputs[0])
    measure(
        benchmark,
        function,
        inputs,
        table=table,
        case=f"{table}: {case}",
        role=role,
        label=label,
        work=len(inputs[0]),
        target=case.target(limit_label) if role == "ours" else None,
    )


@each_role
@pytest.mark.parametrize(
    "case",
    [
        Case("english", at_most=2.5),
        Case("russian", at_most=5),
        Case("chinese", at_most=5),
        *(Case(name, mode="eager", at_most=25) for name in texts.NAMES),
        Case("english", span=1),
    ],
    ids=str,
)
def test_segment(benchmark, case, role):
    destination = np.ones(case.size, np.uint8)
    address = destination.ctypes.data

    def copy(data):
        ctypes.memmove(address, data, len(data))

    run_case(benchmark, "segment", case, role, lambda a, data: a.segment(data), copy, "memcpy")


@each_role
@pytest.mark.parametrize(
    "case",
    [
        Case("english", at_most=2),
        Case("russian", at_most=2.5),
        Case("chinese", at_most=2.5),
        *(Case(name, MB // 5, span=1, at_most=1.5) for name in ("english", "russian", "chinese")),
        Case("english", size=20),
    ],
    ids=str,
)
def test_atomize_into_a_reused_matrix(benchmark, case, role):
    out = torch.zeros(case.rows(), 320)
    address, size = out.data_ptr(), out.nbytes

    def clear(_):
        ctypes.memset(address, 0, size)

    def atomize(atomizer, data):
        return atomizer.atomize(data, out=out)

    run_case(benchmark, "atomize(out=...)", case, role, atomize, clear, "memset")


@each_role
@pytest.mark.parametrize("case", [Case("english")], ids=str)
def test_atomize_into_fresh_memory(benchmark, case, role):
    rows = case.rows()

    def fill(_):
        return np.ones((rows, 320), np.float32)

    run_case(benchmark, "atomize", case, role, lambda a, data: a.atomize(data), fill, "numpy.ones")


def read_features(atomizer, data):
    return [packet.features for packet in atomizer.encode_bytes(data)]


# A round takes up to a second, and whether full garbage collections fall into it moves it a lot.
@pytest.mark.benchmark(max_time=0.5, min_rounds=11)
@each_role
@pytest.mark.parametrize(
    ("table", "work", "case"),
    [
        pytest.param(table, work, case, id=f"{table}: {case}")
        for table, work, ratio in [
            ("encode_bytes, features read", read_features, 2.5),
            ("encode_bytes, features unread", lambda a, data: a.encode_bytes(data), 0.6),
        ]
        for case in (Case(name, at_most=ratio) for name in ("english", "russian", "chinese"))
    ],
)
def test_encode_bytes(benchmark, table, work, case, role):
    matrix = torch.zeros(case.rows(), 320)
    run_case(benchmark, table, case, role, work, lambda _: matrix.unbind(0), "unbind")


@each_role
def test_one_generated_byte(benchmark, role):
    def generate(atomizer, payload):
        return atomizer.packet_from_payload(payload).features

    case = Case("english", size=1, span=1, at_most=4)
    ours, theirs = (
        torch.stack([generate(atomizer, payload) for payload in case.inputs()])
        for atomizer in (case.atomizer(), case.atomizer(reference.Atomizer))
    )
    assert_features_follow_format(ours, theirs)
    table = "packet_from_payload"
    run_case(benchmark, table, case, role, generate, lambda _: torch.zeros(320), "torch.zeros")


# Long enough that a burst of other work on the second core does not move the median.
@pytest.mark.benchmark(max_time=3, min_rounds=5)
@pytest.mark.parametrize("threads", [2, 1])
@pytest.mark.parametrize(("count", "size"), [(32, 125_000), (1000, 4000)])
def test_atomize_many(benchmark, count, size, threads):
    documents = texts.samples("english", size, 2 * count)
    atomizer = Atomizer()
    batch = atomizer.atomize_many(documents[:count], threads=threads)[-1]
    assert torch.equal(batch.features, atomizer.atomize(documents[count - 1]).features)
    del batch
    measure(
        benchmark,
        lambda some: atomizer.atomize_many(some, threads=threads),
        [documents[:count], documents[count:]],
        table="atomize_many",
        case=f"atomize_many: english, {count:,} documents of {size:,} bytes",
        role="ours" if threads == 2 else "peer",
        label="2 threads" if threads == 2 else "1 thread",
        work=count * size,
        target=at_least(1.6, "1 thread") if threads == 2 else None,
    )
