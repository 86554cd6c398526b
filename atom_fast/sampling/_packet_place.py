"""Where a `PacketSampler` is in its stream, and the draws that can come there."""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from atom_fast._base.errors import Status
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._base.utf8 import unfinished_character
from atom_fast._contract.packing import is_greedy
from atom_fast._native import PacketDrawer
from atom_fast.sampling._errors import SamplingError
from atom_fast.sampling._packet_settings import BYTES, Settings

_REDRAWS = 8
_STREAMS_OF_A_DRAW = 1 << 16  # One for the length, then one for each byte.


@dataclasses.dataclass(slots=True)
class Place:
    """Never changed: each step makes a new one."""

    settings: Settings
    drawer: PacketDrawer
    seed: int
    step: int
    unfinished: bytes  # The start of the character that the stream has left open.
    state: int  # Of the UTF-8 automaton, after those bytes.
    recent: tuple[bytes, ...]  # As many packets as can be part of a cycle with the next.

    def packet(self, length_logits: torch.Tensor, byte_logits: torch.Tensor, finish: bool) -> bytes:
        """Any step, where the drawer's `draw` takes only the usual one."""
        longest = self.settings.max_span_bytes
        length_logits = _on_host("length_logits", length_logits, (longest,))
        byte_logits = _on_host("byte_logits", byte_logits, (longest, BYTES))
        try:
            drawn = self._bytes(byte_logits, 0, self._length(length_logits, 0))
            packet = self._whole(byte_logits, 0, drawn) if finish else drawn
        except _DeadEnd as dead_end:
            raise SamplingError(str(dead_end)) from None
        if self.repeats(packet):
            return self._other_packet(length_logits, byte_logits, finish) or packet
        return packet

    def _length(self, logits: torch.Tensor, stream: int, excluded: Sequence[int] = ()) -> int:
        length = self.drawer.draw_length(
            logits, LOGIT_TYPES[logits.dtype], self.seed, self.step, stream, excluded
        )
        if length < 0:
            raise _failure("length_logits", -length, "length")
        return length

    def _bytes(
        self, logits: torch.Tensor, stream: int, length: int, start: bytes = b"", but: bytes = b""
    ) -> bytes:
        """`length` bytes that begin with `start`, and do not go on with one of `but`."""
        kind, state = LOGIT_TYPES[logits.dtype], self.state
        drawn = self.drawer.draw_bytes(
            logits, kind, self.seed, self.step, stream, state, length, start, but
        )
        if isinstance(drawn, bytes):
            return drawn
        raise _failure(f"byte_logits[{drawn[0]}]", drawn[1], "byte")

    def _whole(self, logits: torch.Tensor, stream: int, drawn: bytes) -> bytes:
        """Cuts `drawn` back to the end of a character, or else goes on to one."""
        while (left_open := len(unfinished_character(self.unfinished + drawn)[0])) >= len(drawn):
            if len(drawn) == self.settings.max_span_bytes:
                return drawn
            drawn = self._bytes(logits, stream, len(drawn) + 1, drawn)
        return drawn[: len(drawn) - left_open]

    def repeats(self, packet: bytes) -> bool:
        if packet not in self.recent:
            return False
        packets = [*self.recent, packet]
        return any(
            packets[-1 - period] == packet and packets[-period:] == packets[-2 * period : -period]
            for period in range(1, len(packets) // 2 + 1)
        )

    def _other_packet(
        self, length_logits: torch.Tensor, byte_logits: torch.Tensor, finish: bool
    ) -> bytes | None:
        """Fresh draws, and if they all repeat too, a search that starts from the first draw."""
        redraws = 0 if is_greedy(self.settings.params) else _REDRAWS
        for attempt in range(1, redraws + 1):
            stream = attempt * _STREAMS_OF_A_DRAW
            with contextlib.suppress(_DeadEnd):
                drawn = self._bytes(byte_logits, stream, self._length(length_logits, stream))
                packet = self._whole(byte_logits, stream, drawn) if finish else drawn
                if not self.repeats(packet):
                    return packet
        lengths: list[int] = []
        with contextlib.suppress(_DeadEnd):
            while True:
                lengths.append(self._length(length_logits, 0, lengths))
                if found := self._search(byte_logits, finish, lengths[-1]):
                    return found
        return None

    def _search(self, logits: torch.Tensor, finish: bool, length: int) -> bytes | None:
        """Depth first, so a packet's end changes before its start. Only a repeat has branches."""
        branches = [(b"", b"")]  # A start, and the bytes that have been tried after it.
        while branches:
            start, tried = branches.pop()
            with contextlib.suppress(_DeadEnd):
                drawn = self._bytes(logits, 0, len(start) + 1, start, tried)
                branches.append((start, tried + drawn[-1:]))
                drawn = self._bytes(logits, 0, length, drawn)
                packet = self._whole(logits, 0, drawn) if finish else drawn
                if not self.repeats(packet):
                    return packet
                places = range(len(start) + 1, len(packet))
                branches += ((packet[:place], packet[place : place + 1]) for place in places)
        return None


def started(
    settings: Settings,
    drawer: PacketDrawer,
    seed: int,
    step: int,
    text: bytes,
    packets: list[bytes],
) -> Place:
    unfinished, state = unfinished_character(text if settings.valid_utf8 else b"")
    recent = packets[1 - 2 * settings.max_cycle :] if settings.max_cycle else []
    return Place(settings, drawer, seed, step, unfinished, state, tuple(recent))


class _DeadEnd(Exception):
    """A row allows nothing. That fails a first draw, and a redraw tries something else."""


def _failure(row: str, status: int, what: str) -> Exception:
    if status == Status.NOT_FINITE:
        return SamplingError(f"{row} has NaN or +inf on an allowed {what}")
    return _DeadEnd(f"{row} allows no {what}: every one is masked or has a score of -inf")


def _on_host(name: str, logits: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if (found := check_tensor(name, logits, LOGIT_TYPES)) != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)} for max_span_bytes={shape[0]}, not {list(found)}"
        )
    if logits.is_neg():  # A view whose sign torch has yet to apply.
        logits = logits.resolve_neg()
    if logits.is_cpu:
        return logits
    if logits.is_meta:
        raise ValueError(f"{name} is on the meta device, which holds no values")
    return logits.detach().cpu()
