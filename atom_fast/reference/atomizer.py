"""The format atomizer-v1-byte-span, a byte at a time.

This is the definition that the compiled `atom_fast.Atomizer` is tested against. It favours being
read over speed, so its errors are plainer than the compiled class's.
"""

import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
import torch

__all__ = ["Atomizer"]

Floats = npt.NDArray[np.float32]

NEWLINES = b"\n\r"
BLANKS = b"\t "


def byte_class(byte: int) -> str:
    if byte in NEWLINES + BLANKS:
        return "space"
    if chr(byte) in string.digits:
        return "digit"
    if chr(byte) in string.ascii_letters:
        return "alpha"
    if byte < 32:
        return "control"
    if chr(byte) in string.punctuation:
        return "punctuation"
    return "continuation" if 0x80 <= byte <= 0xBF else "other"


CLASS_OF = [byte_class(byte) for byte in range(256)]


def is_complete(run: bytes | bytearray) -> bool:
    """Whether the bytes end on a whole UTF-8 character, by the format's lenient test."""
    stem = run.rstrip(bytes(range(0x80, 0xC0)))
    if not stem:
        return False
    lead = stem[-1]
    wanted = 0 if not 0xC2 <= lead <= 0xF4 else 1 if lead <= 0xDF else 2 if lead <= 0xEF else 3
    return len(run) - len(stem) >= wanted


def reason_to_cut(span: bytes | bytearray) -> str | None:
    """Why the span's last byte could end it."""
    if span[-1] in NEWLINES:
        return "newline"
    if CLASS_OF[span[-1]] == "punctuation":
        return "punctuation"
    if span[-1] in BLANKS and any(CLASS_OF[byte] != "space" for byte in span[:-1]):
        return "whitespace"
    if {CLASS_OF[byte] for byte in span[-2:]} == {"alpha", "digit"}:
        return "class_transition"
    return None


def label_by_class(byte: int) -> str:
    return {"space": "whitespace", "punctuation": "punctuation"}.get(CLASS_OF[byte], "max_span")


def level_of(payload: bytes, boundary: str) -> int:
    if boundary == "newline" or b"\n" in payload:
        return 3
    if boundary == "punctuation" or any(CLASS_OF[byte] == "punctuation" for byte in payload):
        return 2
    return 1


def nibble_shares(histogram: Floats) -> Floats:
    """The histogram summed by low nibble. The order of the float32 sums is part of the format."""
    rows = histogram.reshape(16, 16)
    parts = [((rows[j] + rows[j + 4]) + rows[j + 8]) + rows[j + 12] for j in range(4)]
    shares: Floats = ((parts[0] + parts[1]) + parts[2]) + parts[3]
    return shares


def cosine(left: Floats, right: Floats) -> float:
    a, b = left.astype(np.float64), right.astype(np.float64)
    norms = math.sqrt(a @ a) * math.sqrt(b @ b)
    return 0.0 if norms <= 1e-12 else float(a @ b) / norms


def as_bytes(data: str | Iterable[int]) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(iter(data))


def has_room(out: torch.Tensor, rows: int) -> bool:
    is_matrix = out.shape[1:] == (Atomizer.FEATURE_DIM,) and out.is_contiguous()
    return is_matrix and out.dtype == torch.float32 and len(out) >= rows


@dataclass(frozen=True)
class AtomPacket:
    payload: bytes
    start: int
    end: int
    boundary: str
    level: int
    phase: float
    duration: float
    features: torch.Tensor = field(hash=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AtomPacket):
            return NotImplemented
        mine, theirs = (
            {**vars(each), "features": each.features.tolist()} for each in (self, other)
        )
        return mine == theirs

    @property
    def length(self) -> int:
        return len(self.payload)

    @property
    def text(self) -> str:
        return self.payload.decode(errors="replace")

    def to(self, device: torch.device | str) -> "AtomPacket":
        return replace(self, features=self.features.to(device))


class AtomBatch(list[AtomPacket]):
    """A list of packets that also holds their fields as tensors."""

    def __init__(self, packets: Sequence[AtomPacket], out: torch.Tensor | None = None) -> None:
        super().__init__(packets)
        codes = [Atomizer._BOUNDARY_CODES[packet.boundary] for packet in packets]
        self.starts = torch.tensor([packet.start for packet in packets], dtype=torch.int64)
        self.ends = torch.tensor([packet.end for packet in packets], dtype=torch.int64)
        self.boundaries = torch.tensor(codes, dtype=torch.uint8)
        self.levels = torch.tensor([packet.level for packet in packets], dtype=torch.uint8)
        if out is None:
            out = torch.empty(len(packets), Atomizer.FEATURE_DIM, dtype=torch.float32)
        self.features = out[: len(packets)]
        for row, packet in enumerate(packets):
            self.features[row] = packet.features


@dataclass(frozen=True, eq=False)
class Spans:
    starts: torch.Tensor
    ends: torch.Tensor
    boundaries: torch.Tensor

    def __len__(self) -> int:
        return len(self.starts)


class Atomizer:
    """The twin of `atom_fast.Atomizer`, which documents the methods."""

    VERSION = "atomizer-v1-byte-span"
    FEATURE_DIM = feature_dim = 320
    _BOUNDARY_CODES: ClassVar[dict[str, int]] = {
        "whitespace": 1,
        "punctuation": 2,
        "newline": 3,
        "class_transition": 4,
        "max_span": 5,
        "eos": 6,
        "generated": 7,
    }

    # The stream's state.
    position: int
    previous_length: int
    packet_count: int
    context_group: torch.Tensor
    _buffer: bytearray  # The pending span.
    _buffer_start: int
    _last_soft_cut: int

    def __init__(
        self,
        max_span_bytes: int = 32,
        phase_period: float = 256.0,
        pack_mode: str = "linguistic",
        *,
        legacy_gen_labels: bool = False,
    ) -> None:
        self.max_span_bytes = max_span_bytes
        self.phase_period = phase_period
        self.pack_mode = pack_mode
        self.legacy_gen_labels = legacy_gen_labels
        self.reset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_span_bytes" and (value := int(value)) < 1:
            raise ValueError("max_span_bytes must be at least 1")
        if name == "phase_period" and not (value := float(value)) > 0:
            raise ValueError("phase_period must be above 0")
        if name == "pack_mode" and (value := value.strip().lower()) not in ("linguistic", "eager"):
            raise ValueError("pack_mode must be 'linguistic' or 'eager'")
        super().__setattr__(name, value)

    # Segmentation.

    def _cut_after(self, byte: int) -> tuple[int, str] | None:
        """Adds a byte to the pending span. Returns how much of the span to emit, and its label."""
        span, k = self._buffer, self.max_span_bytes
        if not span:
            self._buffer_start = self.position
        span.append(byte)
        n = len(span)

        reason = reason_to_cut(span)
        if reason is not None:
            soft = max(2, 3 * k // 4)
            if self.pack_mode == "eager" or reason == "newline" or n >= soft:
                return n, reason
            self._last_soft_cut = n

        is_full = n >= k and (k == 1 or is_complete(span))
        if not is_full:
            return None
        if self.pack_mode == "linguistic":
            cut = self._last_soft_cut
            if 2 <= cut < n and is_complete(span[:cut]):
                return cut, label_by_class(span[cut - 1])
            for cut in range(n - 1, 1, -1):
                if CLASS_OF[span[cut - 1]] in ("space", "punctuation"):
                    return cut, label_by_class(span[cut - 1])
        return n, "max_span"

    def _split(self, raw: bytes, flush: bool) -> Iterator[tuple[bytes, int, str]]:
        """Yields the payload, start and label of each span that `raw` finishes."""
        for byte in raw:
            if cut := self._cut_after(byte):
                yield self._take_pending(*cut)
        if flush and self._buffer:
            yield self._take_pending(len(self._buffer), "eos")

    def _take_pending(self, length: int, label: str) -> tuple[bytes, int, str]:
        payload, start = bytes(self._buffer[:length]), self._buffer_start
        del self._buffer[:length]
        self.position = self._buffer_start = start + length
        self._last_soft_cut = 0
        return payload, start, label

    # Features.

    def _packet(self, payload: bytes, start: int, boundary: str) -> AtomPacket:
        """Describes a span, and moves the stream past it."""
        n, k = len(payload), self.max_span_bytes
        classes = [CLASS_OF[byte] for byte in payload]
        level = level_of(payload, boundary)
        phase = ((2 * math.pi) * (start % self.phase_period)) / self.phase_period
        counts = np.bincount(np.frombuffer(payload, np.uint8), minlength=256)
        histogram = counts.astype(np.float32) / np.float32(n)
        nibbles = nibble_shares(histogram)
        context = self.context_group.numpy()
        entropy = -math.fsum(p * math.log2(p) for p in histogram[counts > 0].tolist())

        features = np.zeros(self.FEATURE_DIM, np.float32)
        features[:256] = histogram
        features[256 + payload[0] // 16] = 1
        features[272 + payload[-1] // 16] = 1
        features[288:304] = [
            n / k,
            classes.count("space") / n,
            classes.count("digit") / n,
            classes.count("alpha") / n,
            classes.count("punctuation") / n,
            sum(byte < 32 for byte in payload) / n,
            entropy / 8,
            sum(left != right for left, right in pairwise(classes)) / max(n - 1, 1),
            payload[0] / 255,
            payload[-1] / 255,
            math.sin(phase),
            math.cos(phase),
            self.previous_length / k,
            (cosine(nibbles, context) + 1) / 2,
            self._BOUNDARY_CODES.get(boundary, 0) / 7,
            level / 3,
        ]
        features[304:] = context

        self.context_group = torch.from_numpy(
            context * np.float32(0.85) + np.float32(0.15) * nibbles
        )
        self.previous_length = n
        self.position = start + n
        self.packet_count += 1
        return AtomPacket(
            payload, start, start + n, boundary, level, phase, float(n), torch.from_numpy(features)
        )

    # ATOM's methods.

    def encode_bytes(
        self, raw: Iterable[int], reset: bool = True, flush: bool = True
    ) -> list[AtomPacket]:
        values = bytes(iter(raw))
        if reset:
            self.reset()
        return [self._packet(*span) for span in self._split(values, flush)]

    def encode(self, text: str, reset: bool = True) -> list[AtomPacket]:
        return self.encode_bytes(text.encode(), reset=reset)

    def __call__(self, text: str) -> list[AtomPacket]:
        return self.encode(text)

    def stream(self, chunks: Iterable[str | bytes]) -> Iterator[AtomPacket]:
        self.reset()
        for chunk in chunks:
            yield from self.encode_bytes(as_bytes(chunk), reset=False, flush=False)
        yield from self.encode_bytes(b"", reset=False)

    def byte_tick_train_labels_active(self, payload: bytes | None = None) -> bool:
        if self.legacy_gen_labels or self.max_span_bytes != 1:
            return False
        return payload is None or len(payload) == 1

    def packet_from_payload(self, payload: bytes, boundary: str = "generated") -> AtomPacket:
        payload = bytes(iter(payload))
        if not payload:
            raise ValueError("payload is empty")
        if self._buffer:
            raise ValueError("cannot emit a payload while bytes are pending")
        if boundary == "generated":
            if self.byte_tick_train_labels_active(payload):
                return self.encode_bytes(payload, reset=False, flush=False)[0]
            boundary = "newline" if payload[-1] in NEWLINES else label_by_class(payload[-1])
        return self._packet(payload, self.position, boundary)

    def reset(self) -> None:
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": self.VERSION,
            "max_span_bytes": self.max_span_bytes,
            "phase_period": self.phase_period,
            "pack_mode": self.pack_mode,
            "position": self.position,
            "previous_length": self.previous_length,
            "context_group": self.context_group.clone(),
            "packet_count": self.packet_count,
            "buffer": bytearray(self._buffer),
            "buffer_start": self._buffer_start,
            "last_soft_cut": self._last_soft_cut,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version", self.VERSION) != self.VERSION:
            raise ValueError(f"state has version {state['version']!r}, not {self.VERSION!r}")
        context = torch.as_tensor(state.get("context_group", [0.0] * 16), dtype=torch.float32)
        if context.shape != (16,):
            raise ValueError("context_group must have shape (16,)")
        position = int(state.get("position", 0))
        vars(self).update(
            context_group=context.cpu().clone(),
            position=position,
            previous_length=int(state.get("previous_length", 0)),
            packet_count=int(state.get("packet_count", 0)),
            _buffer=bytearray(iter(state.get("buffer", b""))),
            _buffer_start=int(state.get("buffer_start", position)),
            _last_soft_cut=int(state.get("last_soft_cut", 0)),
        )

    # The bulk calls.

    def atomize(
        self,
        data: str | bytes,
        *,
        reset: bool = True,
        flush: bool = True,
        out: torch.Tensor | None = None,
    ) -> AtomBatch:
        before = self.state_dict()
        packets = self.encode_bytes(as_bytes(data), reset, flush)
        if out is not None and not has_room(out, len(packets)):
            self.load_state_dict(before)
            raise ValueError(f"out must be contiguous float32 [{len(packets)} or more, 320]")
        return AtomBatch(packets, out)

    def atomize_many(
        self, documents: Iterable[str | bytes], *, threads: int | None = None
    ) -> list[AtomBatch]:
        return [self._fresh().atomize(document) for document in documents]

    def advance(self, data: str | bytes) -> int:
        return len(self.encode_bytes(as_bytes(data), reset=False, flush=False))

    def segment(self, data: str | bytes) -> Spans:
        spans = list(self._fresh()._split(as_bytes(data), flush=True))
        return Spans(
            torch.tensor([start for _, start, _ in spans], dtype=torch.int64),
            torch.tensor([start + len(payload) for payload, start, _ in spans], dtype=torch.int64),
            torch.tensor([self._BOUNDARY_CODES[label] for *_, label in spans], dtype=torch.uint8),
        )

    def _fresh(self) -> "Atomizer":
        return Atomizer(self.max_span_bytes, self.phase_period, self.pack_mode)
