"""A signal at any point of reading. Python runs its handlers on entering and leaving calls."""

import contextlib
import itertools
import sys

import pytest

from atom_fast import Atomizer, PacketStream
from atom_fast.atoms import _stream
from tests.atoms.support import TEXT
from tests.atoms.test_packet_stream import first, written

READINGS = {
    "packets": iter,
    "pairs": PacketStream.pairs,
    "batches": lambda stream: stream.batches(1),
    "skip": lambda stream: map(stream.skip, itertools.repeat(1)),
}


@contextlib.contextmanager
def signalled(moment, handler):
    """Gives a list, which is no longer empty once the handler has run."""
    moments, runs = itertools.count(), []

    def count(frame, event, _):
        is_ours = event in ("call", "c_return") and frame.f_code.co_filename == _stream.__file__
        if is_ours and next(moments) == moment:
            runs.append(moment)
            handler()

    sys.setprofile(count)
    try:
        yield runs
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.setattr(_stream, "_CHUNK", 12)
    monkeypatch.setattr(_stream, "_AHEAD", 2)
    files = written(tmp_path, [TEXT.encode()[:20], b"", TEXT.encode()[20:35]])
    return lambda: PacketStream(files, Atomizer(6), loop=True)


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("saves", [False, True])
def test_a_signal_loses_and_repeats_nothing(new, reading, saves):
    expected = first(new(), 30)
    for moment in itertools.count():
        stream, states, done = new(), [], 0
        items = READINGS[reading](stream)
        handler = (lambda s=stream, to=states: to.append(s.state_dict())) if saves else interrupt
        with contextlib.suppress(KeyboardInterrupt), signalled(moment, handler) as runs:
            while done < 9:
                next(items)
                done += 1
        if not runs:
            break
        state = stream.state_dict()
        assert state["packet_count"] in ([9] if saves else [done, done + 1])
        assert first(stream, 15) == expected[state["packet_count"] :][:15]
        for each in (state, *states):
            stream.load_state_dict(each)
            assert first(stream, 15) == expected[each["packet_count"] :][:15]
    assert moment > 50
