"""A stream of packets, each draw made by the reference sampler."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from atom_fast._base.bitmask import pack_bits
from atom_fast._base.errors import Status
from atom_fast._contract.params import SamplingParams
from atom_fast.reference import sampler

Logits = NDArray[np.float32]

REDRAWS = 8
_CONTINUATIONS = range(0x80, 0xC0)


class PacketSampler:
    """Takes float32 arrays, checks nothing, and raises `RowFailure`. `params` needs a seed."""

    def __init__(
        self,
        params: SamplingParams,
        max_span_bytes: int,
        *,
        unprintable_penalty: float = 0.0,
        max_cycle: int = 0,
        valid_utf8: bool = False,
    ) -> None:
        assert params.seed is not None
        self.seed, self.longest = params.seed, max_span_bytes
        self.max_cycle, self.valid_utf8 = max_cycle, valid_utf8
        self.for_lengths = dataclasses.replace(
            params, logit_bias=(), mask_ranges=(), allowed_tokens=None
        )
        self.permitted = sampler.allowed_tokens(256, params, [], 0, None)
        penalty = unprintable_penalty * (float(np.float32(params.temperature)) or 1)
        given, lowest = dict(params.logit_bias), float(np.finfo(np.float32).min)
        biases = {
            byte: max(given.get(byte, 0) - penalty * times_penalized(byte), lowest)
            for byte in range(256)
        }
        self.for_bytes = dataclasses.replace(
            self.for_lengths, logit_bias={byte: bias for byte, bias in biases.items() if bias}
        )
        self.packets: list[bytes] = []  # The prompt's too.
        self.steps = 0
        self._followers: dict[bytes, list[int]] = {}

    def step(self, length_logits: Logits, byte_logits: Logits, *, finish: bool = False) -> bytes:
        packet = self._packet(length_logits, byte_logits, 0, finish)
        if self._repeats(packet):
            others = self._others(length_logits, byte_logits, finish)
            packet = next(itertools.filterfalse(self._repeats, others), packet)
        self.packets.append(packet)
        self.steps += 1
        return packet

    def _repeats(self, packet: bytes) -> bool:
        packets = [*self.packets, packet]
        periods = range(1, self.max_cycle + 1)
        return any(packets[-size:] == packets[-2 * size : -size] for size in periods)

    def _packet(self, lengths: Logits, rows: Logits, attempt: int, finish: bool) -> bytes:
        drawn = self._filled(rows, attempt, b"", self._length(lengths, attempt))
        return self._whole(rows, attempt, drawn) if finish else drawn

    def _others(self, lengths: Logits, rows: Logits, finish: bool) -> Iterator[bytes]:
        """Fresh draws. Then, on the first draw's noise, each length in turn with its variants."""
        for attempt in range(1, REDRAWS + 1):
            with _until_nothing_is_allowed():
                yield self._packet(lengths, rows, attempt, finish)
        tried: list[int] = []
        with _until_nothing_is_allowed():
            while True:
                tried.append(self._length(lengths, 0, tried))
                yield from self._variants(rows, finish, tried[-1], b"", [])

    def _variants(
        self, rows: Logits, finish: bool, length: int, start: bytes, tried: list[int]
    ) -> Iterator[bytes]:
        """The packets that go on from `start` with a byte not yet tried. Ends change first."""
        with _until_nothing_is_allowed():
            while True:
                tried.append(self._byte(rows, 0, start, tried))
                with _until_nothing_is_allowed():
                    drawn = self._filled(rows, 0, start + bytes(tried[-1:]), length)
                    yield (packet := self._whole(rows, 0, drawn) if finish else drawn)
                    for place in range(len(packet) - 1, len(start), -1):
                        kept, changed = packet[:place], packet[place]
                        yield from self._variants(rows, finish, length, kept, [changed])

    def _filled(self, rows: Logits, attempt: int, drawn: bytes, length: int) -> bytes:
        while len(drawn) < length:
            drawn += bytes([self._byte(rows, attempt, drawn)])
        return drawn

    def _whole(self, rows: Logits, attempt: int, drawn: bytes) -> bytes:
        for size in [*range(len(drawn), 0, -1), *range(len(drawn) + 1, self.longest + 1)]:
            drawn = self._filled(rows, attempt, drawn, size)
            if not open_end(b"".join(self.packets) + drawn[:size]):
                return drawn[:size]
        return drawn

    def _length(self, logits: Logits, attempt: int, excluded: Collection[int] = ()) -> int:
        allowed = [length not in excluded for length in range(1, self.longest + 1)]
        return 1 + self._draw(logits, self.for_lengths, np.array(allowed), attempt << 16)

    def _byte(self, rows: Logits, attempt: int, start: bytes, but: Collection[int] = ()) -> int:
        allowed = self.permitted & ~np.isin(np.arange(256), list(but))
        if self.valid_utf8:
            opening = open_end(b"".join(self.packets) + start)
            if opening not in self._followers:
                usable = [byte for byte in _CONTINUATIONS if self.permitted[byte]]
                self._followers[opening] = [
                    byte for byte in range(256) if can_complete(opening + bytes([byte]), usable)
                ]
            allowed &= np.isin(np.arange(256), self._followers[opening])
        place = len(start)
        return self._draw(rows[place], self.for_bytes, allowed, (attempt << 16) + 1 + place)

    def _draw(
        self, logits: Logits, params: SamplingParams, allowed: NDArray[np.bool_], stream: int
    ) -> int:
        distribution = sampler.probabilities(logits, params, bitmask=pack_bits(allowed))
        return sampler.draw(distribution, self.seed, stream, self.steps)


def times_penalized(byte: int) -> int:
    if byte == 0:
        return 2
    is_text = 0x20 <= byte <= 0x7E or byte in b"\t\n\r"
    return 0 if is_text or byte in _CONTINUATIONS or 0xC2 <= byte <= 0xF4 else 1


def can_complete(opening: bytes, continuations: Collection[int] = _CONTINUATIONS) -> bool:
    """Whether `opening` is a character, or starts one. What serves as its second byte serves on."""
    endings = (bytes([byte]) * count for count in (1, 2, 3) for byte in continuations)
    return any(_is_character(opening + ending) for ending in itertools.chain([b""], endings))


def open_end(data: bytes) -> bytes:
    """The last bytes, if they start a character and do not complete it."""
    for end in (data[-1:], data[-2:], data[-3:]):
        if end[:1] >= b"\xc0" and not _is_character(end) and can_complete(end):
            return end
    return b""


def _is_character(data: bytes) -> bool:
    text = data.decode(errors="ignore")
    return len(text) == 1 and text.encode() == data


@contextlib.contextmanager
def _until_nothing_is_allowed() -> Iterator[None]:
    try:
        yield
    except sampler.RowFailure as failure:
        if failure.code != Status.NO_ALLOWED_TOKEN:
            raise
