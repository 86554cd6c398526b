"""Shared instances, long runs and memory."""

import itertools
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from atom_fast import Atomizer
from tests.atoms.support import TEXT


@pytest.fixture
def _frequent_thread_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("_frequent_thread_switches")
def test_threads_sharing_a_stream_lose_and_repeat_nothing():
    atomizer = Atomizer()
    # The long chunk runs without the GIL and the short ones with it.
    chunks = [TEXT.encode() * 100, b"a few", b" more words\n"] * 40

    def feed(method):
        spans = []
        for chunk in chunks:
            result = method(chunk, reset=False, flush=False)
            spans += [(packet.start, packet.payload) for packet in result[:]]
            state = atomizer.state_dict()
            assert state["buffer_start"] == state["position"]
        return spans

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(feed, [atomizer.encode_bytes, atomizer.atomize, atomizer.encode_bytes])
    spans = sorted(itertools.chain(*results))
    ends = itertools.accumulate(len(payload) for _, payload in spans)
    assert [start for start, _ in spans] == [0, *ends][:-1]
    assert atomizer.packet_count == len(spans)
    joined = b"".join(payload for _, payload in spans) + atomizer._buffer
    assert sorted(joined) == sorted(b"".join(chunks) * 3)


@pytest.mark.usefixtures("_frequent_thread_switches")
def test_reconfiguring_while_another_thread_encodes():
    atomizer, data = Atomizer(), TEXT.encode() * 100
    allowed = [Atomizer(span).segment(data).ends.tolist() for span in (32, 5)]
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [atomizer.atomize(data).ends.tolist() for _ in range(30)])
        for span in itertools.takewhile(lambda _: not results.done(), itertools.cycle([5, 32])):
            atomizer.max_span_bytes = span
            atomizer.load_state_dict({"buffer": b"pending"})
    assert all(ends in allowed for ends in results.result())


@pytest.mark.usefixtures("_frequent_thread_switches")
def test_threads_reading_a_packet_get_one_tensor():
    packets = Atomizer(1).encode(TEXT * 20)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: [packet.features for packet in packets], range(2))
    assert all(a is b for a, b in zip(first, second, strict=True))


def test_an_interrupt_ends_atomize_many_on_every_thread(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("atom_fast.atoms._atomizer._batch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Atomizer().atomize_many([TEXT * 5] * 1000, threads=3)


# Nothing here is timed. At these sizes a quadratic algorithm would simply not finish.
@pytest.mark.parametrize("mode", ["linguistic", "eager"])
@pytest.mark.parametrize(
    ("byte", "span"), [(b"\x80", 32), (b"\xe0", 32), (b" ", 10**9), (b"a", 10**9)]
)
def test_a_run_of_megabytes_is_one_packet(isa, mode, byte, span):
    data = byte * 4_000_000
    (packet,) = Atomizer(span, pack_mode=mode).encode_bytes(data)
    assert (packet.payload, packet.features[byte[0]]) == (data, 1)


@pytest.mark.parametrize("byte", [b"\x80", b" "])
def test_small_chunks_do_not_reread_a_long_pending_span(byte):
    atomizer = Atomizer(10**9 if byte == b" " else 32)
    atomizer.load_state_dict({"buffer": byte * 30_000_000})
    assert sum(atomizer.advance(byte) for _ in range(100_000)) == 0
    assert len(atomizer._buffer) == 30_100_000


@pytest.mark.parametrize("chunks", [lambda: itertools.repeat(TEXT, 5000), lambda: [TEXT * 5000]])
def test_stream_holds_few_packets_at_a_time(chunks):
    packets = Atomizer().stream(chunks())
    tracemalloc.start()
    try:
        total = sum(packet.length for packet in packets)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == len(TEXT.encode()) * 5000
    assert peak < total / 4


def test_stream_lets_a_reader_resize_its_buffer():
    def refill(buffer):
        for line in (b"one\n", b"and two\n"):
            buffer[:] = line
            yield buffer

    assert [p.payload for p in Atomizer().stream(refill(bytearray()))] == [b"one\n", b"and two\n"]


@pytest.mark.parametrize(("mode", "overrun"), [("eager", 3), ("linguistic", 5)])
def test_how_far_valid_text_overruns_a_span(mode, overrun):
    text = "".join(random.Random(0).choices("abb 1.é渡🙂", k=300_000))
    found = []
    for span in range(2, 34):
        spans = Atomizer(span, pack_mode=mode).segment(text)
        found.append(int((spans.ends - spans.starts).max()) - span)
    assert max(found) == overrun


PREFETCHING = """
import threading, torch, atom_fast
from atom_fast._contract.request import Request

text, logits = b"some words " * 6000, torch.zeros(4, 100_000)
sampler = atom_fast.Sampler(atom_fast.SamplingParams(), 100_000, rows=4, max_history=10**6)
out, atomizer = torch.zeros(4, dtype=torch.int64), atom_fast.Atomizer()

def loop(work, running):
    while True:
        work()
        running.set()

# Not Sampler.step: it calls torch, whose own operations can abort in the same way.
run, request = sampler._backend.run, Request(logits, tokens=out)
for work in (lambda: atomizer.advance(text), lambda: run(request)):
    running = threading.Event()
    threading.Thread(target=loop, args=(work, running), daemon=True).start()
    assert running.wait(60)
"""


def test_the_process_exits_cleanly_with_daemon_threads_inside_calls():
    result = subprocess.run([sys.executable, "-c", PREFETCHING], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
