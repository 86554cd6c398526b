"""ATOM's Atomizer class, on the C++ segmenter and feature kernels."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from atom_fast import _native
from atom_fast._base.arguments import optional_flag
from atom_fast._base.pickles import PickledByName
from atom_fast.atoms import _inputs
from atom_fast.atoms._batch import AtomBatch, Spans
from atom_fast.atoms._inputs import ByteValues, byte_view, counter, text_view
from atom_fast.atoms._packet import LABELS, MAKER, AtomPacket, from_dlpack

if TYPE_CHECKING:
    from atom_fast._native import AtomStream, _BatchParts

# `stream` cuts long chunks into pieces of this size, so that it holds few packets at a time.
_STREAM_PIECE = 4096


class Atomizer(PickledByName):
    """Cuts a byte stream into reversible spans and gives each span 320 features.

    An instance is one stream. Threads may share it: each call happens as a whole, and one that
    raises leaves the stream as it was.
    """

    VERSION: ClassVar[str] = "atomizer-v1-byte-span"
    FEATURE_DIM: ClassVar[int] = 320
    feature_dim: int = FEATURE_DIM
    _BOUNDARY_CODES: ClassVar[dict[str, int]] = {
        label: code for code, label in enumerate(LABELS) if code
    }

    _native: "AtomStream"

    def __new__(cls, *_: Any, **__: Any) -> "Atomizer":
        # Not in __init__: a subclass may set attributes before it calls that.
        self = super().__new__(cls)
        self._native = _native.AtomStream()
        return self

    def __init__(
        self,
        max_span_bytes: int = 32,
        phase_period: float = 256.0,
        pack_mode: str = "linguistic",
        *,
        legacy_gen_labels: bool = False,
    ) -> None:
        self._native.reset()
        self.max_span_bytes = max_span_bytes
        self.phase_period = phase_period
        self.pack_mode = pack_mode
        self.legacy_gen_labels = optional_flag("legacy_gen_labels", legacy_gen_labels, False)

    # Packets, one object each.

    def encode_bytes(
        self, raw: ByteValues, reset: bool = True, flush: bool = True
    ) -> list[AtomPacket]:
        """The packets that `raw` finishes. Without `flush`, the last span waits for more bytes."""
        return self._native.encode(MAKER, bytes(byte_view(raw, "raw")), bool(reset), bool(flush))

    def encode(self, text: str, reset: bool = True) -> list[AtomPacket]:
        """The packets of `text` in UTF-8, flushed."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}: see encode_bytes()")
        return self.encode_bytes(text.encode(), reset=reset, flush=True)

    def __call__(self, text: str) -> list[AtomPacket]:
        return self.encode(text)

    def stream(self, chunks: Iterable[str | ByteValues]) -> Iterator[AtomPacket]:
        """The packets of the chunks as one text, each as soon as it is finished."""
        if isinstance(chunks, bytes | bytearray | memoryview):
            raise TypeError("chunks must be an iterable of chunks: for one, call encode_bytes()")
        started = False
        for chunk in chunks:
            whole = _inputs.checked_text(chunk, "a chunk", _STREAM_PIECE)
            if not started:
                self.reset()
                started = True
            for start in range(0, len(whole), _STREAM_PIECE):
                piece = bytes(text_view(whole[start : start + _STREAM_PIECE], "a chunk"))
                yield from self.encode_bytes(piece, reset=False, flush=False)
            # A reader that refills one bytearray cannot resize it while a view of it lives.
            del whole
        yield from self.encode_bytes(b"", reset=not started, flush=True)

    def packet_from_payload(self, payload: ByteValues, boundary: str = "generated") -> AtomPacket:
        """Emits `payload` as one packet, whatever its length. No bytes may be pending.

        `generated` gives way to the label that the payload would have had in training.
        """
        if not isinstance(boundary, str):
            raise TypeError(f"boundary must be a str, not {type(boundary).__name__}")
        raw = bytes(byte_view(payload, "payload"))
        code = None if boundary == "generated" else self._BOUNDARY_CODES.get(boundary, 0)
        byte_ticks = not self.legacy_gen_labels
        packet: AtomPacket = self._native.encode_payload(MAKER, raw, code, byte_ticks)[0]
        if code is not None:
            object.__setattr__(packet, "boundary", boundary)
        return packet

    def byte_tick_train_labels_active(self, payload: bytes | None = None) -> bool:
        """Whether `packet_from_payload` labels `payload` by running the segmenter on it."""
        one_byte = payload is None or len(payload) == 1
        return not self.legacy_gen_labels and self.max_span_bytes == 1 and one_byte

    # Packets in bulk.

    def atomize(
        self,
        data: str | ByteValues,
        *,
        reset: bool = True,
        flush: bool = True,
        out: torch.Tensor | None = None,
    ) -> AtomBatch:
        """What `encode_bytes` gives, as tensors.

        `out` is a contiguous float32 [m, 320] CPU tensor with a row for each packet or more. The
        batch's `features` then view its first rows. Reusing one saves the cost of fresh memory.
        """
        raw = bytes(text_view(data, "data"))
        rows = None if out is None else _checked_out(out).numpy()
        parts = self._native.atomize(raw, bool(reset), bool(flush), rows)
        if out is not None:
            # Lets autograd notice if it still needed the old rows.
            torch.autograd.graph.increment_version(out)
        return _batch(parts, raw, out)

    def atomize_many(
        self, documents: Iterable[str | ByteValues], *, threads: int | None = None
    ) -> list[AtomBatch]:
        """A batch for each whole document. Leaves this stream as it is.

        `threads` defaults to `torch.get_num_threads()`, and never changes the result.
        """
        if isinstance(documents, str | bytes | bytearray | memoryview):
            raise TypeError("documents must be a list of documents: for one, call atomize()")
        workers = torch.get_num_threads() if threads is None else _inputs.thread_count(threads)
        texts = [bytes(text_view(text, f"documents[{i}]")) for i, text in enumerate(documents)]
        return self._native.atomize_many(texts, workers, _batch)

    def segment(self, data: str | ByteValues) -> Spans:
        """The spans of a whole document, without features. Leaves this stream as it is."""
        return Spans(*map(from_dlpack, self._native.segment(text_view(data, "data"))))

    def advance(self, data: str | ByteValues) -> int:
        """Moves the stream past `data` with no reset or flush. Returns the packets skipped."""
        return self._native.advance(text_view(data, "data"))

    # The stream's state.

    def reset(self) -> None:
        """Starts a new stream with the same configuration."""
        self._native.reset()

    def state_dict(self) -> dict[str, Any]:
        """The configuration and a copy of the stream's state, in ATOM's format."""
        position, previous, context, count, pending, pending_start, soft_cut = self._native.save()
        return {
            "version": self.VERSION,
            "max_span_bytes": self.max_span_bytes,
            "phase_period": self.phase_period,
            "pack_mode": self.pack_mode,
            "position": position,
            "previous_length": previous,
            "context_group": from_dlpack(context),
            "packet_count": count,
            # torch.load(weights_only=True) refuses b"", but not an empty bytearray.
            "buffer": bytearray(pending),
            "buffer_start": pending_start,
            "last_soft_cut": soft_cut,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues the saved stream, under this instance's configuration and not the saved one."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        version = state.get("version", self.VERSION)
        if not isinstance(version, str) or version != self.VERSION:
            raise ValueError(f"state has version {reprlib.repr(version)}, not {self.VERSION!r}")
        position = counter(state.get("position", 0), "position")
        self._native.load(
            position,
            counter(state.get("previous_length", 0), "previous_length"),
            _inputs.context_group(state.get("context_group", [0.0] * 16)),
            counter(state.get("packet_count", 0), "packet_count"),
            bytes(byte_view(state.get("buffer", b""), "buffer")),
            counter(state.get("buffer_start", position), "buffer_start"),
            counter(state.get("last_soft_cut", 0), "last_soft_cut"),
        )

    def __getstate__(self) -> dict[str, Any]:
        state = Atomizer.state_dict(self)
        # A tensor made here would be freed, and its shared memory closed, before a child starts.
        state["context_group"] = state["context_group"].tolist()
        return {**vars(self), "_native": state}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state = attributes["_native"]
        Atomizer.__init__(self, state["max_span_bytes"], state["phase_period"], state["pack_mode"])
        Atomizer.load_state_dict(self, state)
        vars(self).update(attributes, _native=self._native)

    def __repr__(self) -> str:
        legacy = ", legacy_gen_labels=True" if self.legacy_gen_labels else ""
        return (
            f"{type(self).__name__}(max_span_bytes={self.max_span_bytes}, "
            f"phase_period={self.phase_period}, pack_mode={self.pack_mode!r}{legacy})"
        )

    # Attributes. Their values live in the extension.

    @property
    def max_span_bytes(self) -> int:
        return self._native.max_span

    @max_span_bytes.setter
    def max_span_bytes(self, value: int) -> None:
        self._native.max_span = _inputs.max_span(value)

    @property
    def phase_period(self) -> float:
        return self._native.phase_period

    @phase_period.setter
    def phase_period(self, value: float) -> None:
        self._native.phase_period = _inputs.phase_period(value)

    @property
    def pack_mode(self) -> str:
        return "eager" if self._native.eager else "linguistic"

    @pack_mode.setter
    def pack_mode(self, value: str) -> None:
        self._native.eager = _inputs.pack_mode(value) == "eager"

    @property
    def position(self) -> int:
        return self._native.position

    @position.setter
    def position(self, value: int) -> None:
        self._native.position = counter(value, "position")

    @property
    def previous_length(self) -> int:
        return self._native.previous_length

    @previous_length.setter
    def previous_length(self, value: int) -> None:
        self._native.previous_length = counter(value, "previous_length")

    @property
    def packet_count(self) -> int:
        return self._native.packet_count

    @packet_count.setter
    def packet_count(self, value: int) -> None:
        self._native.packet_count = counter(value, "packet_count")

    @property
    def context_group(self) -> torch.Tensor:
        """float32 [16]. Writing into it changes the stream, until the next packet replaces it."""
        return from_dlpack(self._native.context())

    @context_group.setter
    def context_group(self, value: torch.Tensor) -> None:
        self._native.set_context(_inputs.context_group(value))

    @property
    def _buffer(self) -> bytearray:
        """A copy of the pending bytes."""
        return bytearray(self._native.pending())


def _checked_out(out: object) -> torch.Tensor:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a torch.Tensor, not {type(out).__name__}")
    if out.dtype != torch.float32:
        raise TypeError(f"out must be float32, not {out.dtype}")
    if out.device.type != "cpu":
        raise ValueError(f"out must be on the CPU (it may be pinned), not on {out.device}")
    if out.ndim != 2 or out.shape[1] != Atomizer.FEATURE_DIM:
        raise ValueError(f"out must have shape [rows, 320], not {list(out.shape)}")
    if out.layout != torch.strided or not out.is_contiguous():
        raise ValueError("out must be contiguous")
    if out.data_ptr() % out.element_size():
        raise ValueError("out must start on a multiple of 4 bytes")
    if out.requires_grad:
        raise ValueError("out must not require grad")
    return out


def _batch(parts: "_BatchParts", raw: bytes, out: torch.Tensor | None = None) -> AtomBatch:
    spans, levels, rows, joined, phase_period = parts
    starts, ends, codes = map(from_dlpack, spans)
    features = from_dlpack(rows) if out is None else out[: starts.shape[0]]
    return AtomBatch(
        starts, ends, codes, from_dlpack(levels), features, joined or raw, phase_period
    )
