"""Files as one stream of packets, which can be saved and resumed."""

import collections
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from atom_fast import _migrations, _native
from atom_fast._base.arguments import integer, optional_flag
from atom_fast._base.pickles import PickledByName
from atom_fast._base.sources import Paths
from atom_fast._base.workers import in_a_worker, refuse_in_a_worker
from atom_fast.atoms import _inputs
from atom_fast.atoms._atomizer import Atomizer, _batch
from atom_fast.atoms._batch import AtomBatch
from atom_fast.atoms._packet import MAKER, AtomPacket
from atom_fast.atoms._stream_files import Listed, StreamFiles, list_files, parsed, refuse

_VERSION = "packet-stream-v2"
_SETTINGS = ("max_span_bytes", "phase_period", "pack_mode")
_ATTRIBUTES = frozenset(
    (
        "_settings",
        "_listing",
        "_began_as_v1",
        "_was_made_in_a_worker",
        "_reader",
        "_ready",
        "_ready_end",
    )
)

_CHUNK = 1 << 17  # Bytes read and cut at a time.
_AHEAD = 256  # Packet objects made at a time.
_MAX_BATCH = 1 << 24
_MAX_PENDING = 1 << 24
_MAX_REPLAY = 1 << 24  # Far more packets than a chunk makes.


class _Mark(NamedTuple):
    """The reader and the segmenter between two chunks.

    A packet's start would not do: after a cut, the segmenter has seen some of the next packet, and
    reading those bytes afresh can cut them elsewhere. So a state holds a mark and a count from it.
    """

    packet_count: int
    file: int
    offset: int
    pending_start: int
    pending: bytes
    last_soft_cut: int


class _Reader:
    """Keeps a queue filled with the files' packets. It may be interrupted at any point."""

    def __init__(self, files: StreamFiles, loop: bool, queue: _native.PacketQueue, mark: _Mark):
        self.files, self.loop, self.queue = files, loop, queue
        # A file, an offset in it, and the position in the stream that they stand for.
        self._place = mark.file, mark.offset, queue.end()
        self._marks = collections.deque([mark])

    def fill(self, count: int) -> int:
        """Queues `count` packets or more, unless the files end first. Returns how many it has."""
        while len(self.queue) < count and (self.loop or self._place[0] < len(self.files.sizes)):
            self._read_chunk()
        return len(self.queue)

    def mark(self) -> _Mark:
        """The last one before the packet that is next to leave."""
        count = self.queue.packet_count()
        return next(each for each in reversed(self._marks) if each.packet_count <= count)

    def _read_chunk(self) -> None:
        queue, (file, offset, position) = self.queue, self._place
        file %= len(self.files.sizes)
        size = self.files.sizes[file]
        if queue.end() == position:  # Or else an interrupt came just after this chunk was pushed.
            if queue.pending_size() > _MAX_PENDING:
                raise ValueError(
                    f"{self.files.path(file)} has a packet of over {_MAX_PENDING:,} bytes, from "
                    f"byte {max(0, offset - queue.pending_size()):,} on: is it text?"
                )
            data = self.files.read(file, offset, _CHUNK)
            queue.push(data, offset + len(data) == size)
        offset += queue.end() - position
        if offset == size:
            file, offset = file + 1, 0
        if (count := queue.packet_count() + len(queue)) > self._marks[-1].packet_count:
            self._marks.append(_Mark(count, file, offset, *queue.pending()))
        self._place = file, offset, queue.end()
        while len(self._marks) > 1 and self._marks[1].packet_count <= queue.packet_count():
            self._marks.popleft()


class PacketStream(PickledByName, IterableDataset[AtomPacket]):
    """The packets of files, folders and globs, read byte for byte as one stream.

    It flushes at the end of each file and never resets. It starts from a copy of the atomizer's
    settings and state, and leaves the atomizer alone. With `loop` it goes round the files for ever.

    Like a file, a stream has one position, which iterating, `pairs`, `batches` and `skip` all move.
    """

    def __init__(self, sources: Paths, atomizer: Atomizer, *, loop: bool = False) -> None:
        if not isinstance(atomizer, Atomizer):
            kind = f"{type(atomizer).__module__}.{type(atomizer).__name__}"
            raise TypeError(f"atomizer must be an atom_fast.Atomizer, not {kind}")
        loop = optional_flag("loop", loop, False)
        self._listing, self._began_as_v1 = list_files(sources), False
        self._was_made_in_a_worker = in_a_worker()
        files = StreamFiles(self._listing)
        files.hash_if_small()
        if loop and not any(files.sizes):
            raise ValueError(
                f"cannot loop: {files.path(0)} is empty, and no other file holds a byte"
            )
        state = Atomizer.state_dict(atomizer)
        self._settings = {name: state[name] for name in _SETTINGS}
        pending = bytes(state["buffer"])
        start = state["buffer_start" if pending else "position"]
        mark = _Mark(state["packet_count"], 0, 0, start, pending, state["last_soft_cut"])
        self._start(files, loop, mark, state["context_group"].tolist(), state["previous_length"])

    def _start(
        self,
        files: StreamFiles,
        loop: bool,
        mark: _Mark,
        context: list[float],
        previous_length: int,
        replay: int = 0,
    ) -> None:
        """Goes to `replay` packets past `mark`, where the context and the length apply."""
        span, period, mode = (self._settings[name] for name in _SETTINGS)
        queue = _native.PacketQueue(
            span,
            period,
            mode == "eager",
            context,
            previous_length,
            mark.packet_count,
            mark.pending_start,
            mark.pending,
            mark.last_soft_cut,
        )
        reader = _Reader(files, loop, queue, mark)
        if reader.fill(replay) < replay:
            raise ValueError("the state's packet_count lies past the end of the files")
        queue.discard(replay)
        ready: collections.deque[AtomPacket] = collections.deque()
        # _ready has objects for the packets just before number _ready_end. The queue still holds
        # these, and until _settle also those that were handed out. The two change in one statement
        # with no call in it, which a signal cannot split.
        self._reader, self._ready, self._ready_end = reader, ready, 0

    def __iter__(self) -> "PacketStream":
        self._check_process()
        return self

    def __next__(self) -> AtomPacket:
        if self._ready or self._make_ready(1):
            return self._ready.popleft()
        raise StopIteration

    def pairs(self) -> Iterator[tuple[AtomPacket, AtomPacket]]:
        """Each packet with the one after it, across files and loops. A pair moves on by one."""
        self._check_process()
        while len(self._ready) > 1 or self._make_ready(2):
            yield self._ready.popleft(), self._ready[0]

    def batches(self, size: int, *, overlap: int = 0) -> Iterator[AtomBatch]:
        """Batches of `size` packets, across files and loops. Only the last can be shorter.

        A batch's last `overlap` packets also begin the next. With 1, no pair is split.
        """
        size = integer("size", size, 1, _MAX_BATCH)
        return self._batches(size, integer("overlap", overlap, 0, size - 1))

    def _batches(self, size: int, overlap: int) -> Iterator[AtomBatch]:
        while True:
            self._check_process()
            if self._ready_end:
                self._drop_ready()
            if (count := min(size, self._reader.fill(size))) <= overlap:
                return
            yield _batch(self._reader.queue.take(count, overlap), b"")

    def skip(self, count: int) -> int:
        """Moves past `count` packets. Returns how many there were, which is fewer at the end."""
        left = count = integer("count", count, 0, _inputs.MAX_COUNTER)
        self._drop_ready()
        while left and (step := min(left, self._reader.fill(1))):
            self._reader.queue.skip_to(self._reader.queue.packet_count() + step)
            left -= step
        return count - left

    def _make_ready(self, fewest: int) -> bool:
        self._drop_ready()
        queue = self._reader.queue
        ready = collections.deque(queue.peek(MAKER, min(_AHEAD, self._reader.fill(fewest))))
        self._ready, self._ready_end = ready, queue.packet_count() + len(ready)
        return len(ready) >= fewest

    def _settle(self) -> None:
        """Moves the queue past the packets that were handed out. Doing so twice is harmless."""
        self._reader.queue.skip_to(self._ready_end - len(self._ready))

    def _check_process(self) -> None:
        if not self._was_made_in_a_worker:
            refuse_in_a_worker("PacketStream")

    def _drop_ready(self) -> None:
        self._check_process()
        self._settle()
        self._ready, self._ready_end = collections.deque(), 0

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, as plain values that JSON can hold."""
        self._settle()
        queue, mark = self._reader.queue, self._reader.mark()
        context, previous_length = queue.memory()
        return {
            "version": _VERSION,
            **self._settings,
            "loop": self._reader.loop,
            "packet_count": queue.packet_count(),
            "previous_length": previous_length,
            "context_group": context,
            "mark": {**mark._asdict(), "pending": mark.pending.hex()},
            "files": self._reader.files.records(),
            "began_as_v1": self._began_as_v1,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to where the saved stream stood, in a time that does not depend on where that is.

        Raises ValueError, and stays where it is, if the files or the atomizer's settings differ.
        """
        self._load(state, self._reader.loop)

    def _load(self, state: Mapping[str, Any], loop: bool) -> None:
        _check_version(state)
        for name, own in self._settings.items():
            if (saved := _entry(state, name)) != own:
                raise ValueError(
                    f"the state has {name}={reprlib.repr(saved)}, but the atomizer has {own!r}"
                )
        if _entry(state, "loop") and not loop:
            raise ValueError("the state is of a stream with loop=True, and this one does not loop")
        is_v1, saved = state["version"] == _migrations.STREAM_V1, parsed(_entry(state, "files"))
        began_as_v1 = is_v1 or optional_flag("began_as_v1", _entry(state, "began_as_v1"), False)
        listing = _migrations.stream_listing_v1(self._listing) if began_as_v1 else self._listing
        files = StreamFiles(listing)
        if is_v1:
            files.check_names_and_sizes(saved)
            refuse(changed=_migrations.changed_since_stream_v1(files.known, saved))
            saved = parsed(files.lines(files.known))
        files.check(saved)
        mark = _checked_mark(_entry(state, "mark"), files.sizes)
        first = mark.packet_count
        count = integer("packet_count", _entry(state, "packet_count"), first, first + _MAX_REPLAY)
        context = _inputs.context_group(_entry(state, "context_group"))
        previous_length = _inputs.counter(_entry(state, "previous_length"), "previous_length")
        self._start(files, loop, mark, context, previous_length, count - first)
        self._began_as_v1 = began_as_v1

    def __getstate__(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in _ATTRIBUTES}
        files = [(each.path, each.name) for each in self._reader.files.listing]
        return {**others, "_files": files, "_state": self.state_dict()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        state, listing = vars(self).pop("_state"), vars(self).pop("_files")
        _check_version(state)
        atomizer = Atomizer(*(state[name] for name in _SETTINGS))
        self._settings = {name: getattr(atomizer, name) for name in _SETTINGS}
        self._listing, self._was_made_in_a_worker = [Listed(*each) for each in listing], False
        self._load(state, state["loop"])

    def __repr__(self) -> str:
        sizes, loop = self._reader.files.sizes, self._reader.loop
        return f"<{type(self).__name__}: files={len(sizes)}, bytes={sum(sizes)}, loop={loop}>"


def _check_version(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, not {type(state).__name__}")
    if (version := _entry(state, "version")) not in (_VERSION, _migrations.STREAM_V1):
        raise ValueError(f"state has version {reprlib.repr(version)}, not {_VERSION!r}")


def _entry(state: object, name: str) -> Any:
    if not isinstance(state, Mapping) or name not in state:
        raise ValueError(f"this is not the whole state of a PacketStream: {name!r} is missing")
    return state[name]


def _checked_mark(saved: object, sizes: list[int]) -> _Mark:
    def counter(name: str, most: int = _inputs.MAX_COUNTER) -> int:
        return integer(f"the mark's {name}", _entry(saved, name), 0, most)

    digits = _entry(saved, "pending")
    try:
        pending = bytes.fromhex(digits)
    except (TypeError, ValueError):
        raise ValueError("the mark's pending bytes must be a str of hex digits") from None
    file = counter("file", len(sizes))
    return _Mark(
        counter("packet_count"),
        file,
        counter("offset", sizes[file] if file < len(sizes) else 0),
        counter("pending_start"),
        pending,
        counter("last_soft_cut"),
    )
