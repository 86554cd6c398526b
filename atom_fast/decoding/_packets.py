"""The decode step of a model that predicts a whole packet: a length, and a byte for each place."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from atom_fast._base.arguments import MAX_COUNT, MAX_SEED, integer, items, optional_flag
from atom_fast._base.errors import Status
from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._contract.params import SamplingParams, is_greedy
from atom_fast.decoding._packet_settings import (
    BYTES,
    Settings,
    checked_settings,
    new_drawer,
    saved_settings,
)
from atom_fast.decoding._utf8 import MISSING_BYTES, unfinished_character
from atom_fast.sampling import SamplingError, resolve_seed

_VERSION = "packet-sampler-v1"
_REDRAWS = 8
_STREAMS_OF_A_DRAW = 1 << 16  # One for the length, then one for each byte.


class PacketSampler(PickledByName):
    """Draws one stream of packets: for each a length, then that many bytes independently.

    Args:
        params: `temperature`, `top_k`, `top_p`, `min_p`, `dialect` and `seed` apply to the length
            and to each byte. `logit_bias`, `mask_ranges` and `allowed_tokens` name bytes. Any other
            field is refused.
        max_span_bytes: the longest packet, 1 to 4,096.
        unprintable_penalty: taken off the bytes that text does not hold, and twice off NUL, after
            the temperature. At temperature 0 it is taken off the logits. ATOM's is 2.
        max_cycle: draws again a packet that would end the second turn of a cycle of up to this many
            packets, 0 to 256. It stands if no other packet can be found.
        valid_utf8: draws only bytes that keep the stream valid UTF-8. A character may span packets.
    """

    _unfinished: bytes  # The start of the character that the stream has left open.
    _state: int  # Of the UTF-8 automaton, after those bytes.
    _recent: list[bytes]  # As many packets as can be part of a cycle with the next.

    def __init__(
        self,
        params: SamplingParams,
        max_span_bytes: int,
        *,
        unprintable_penalty: float = 0.0,
        max_cycle: int = 0,
        valid_utf8: bool = False,
    ) -> None:
        self._configure(
            checked_settings(params, max_span_bytes, unprintable_penalty, max_cycle, valid_utf8)
        )
        self._start(resolve_seed(params), 0, b"", [])

    @property
    def missing_bytes(self) -> int:
        """How many bytes the stream's last character lacks. Always 0 without `valid_utf8`."""
        return MISSING_BYTES[self._state]

    def step(
        self, length_logits: torch.Tensor, byte_logits: torch.Tensor, *, finish: bool = False
    ) -> bytes:
        """The next packet's payload, of 1 to `max_span_bytes` bytes.

        Args:
            length_logits: `[max_span_bytes]`, where index i is length i + 1.
            byte_logits: `[max_span_bytes, 256]`. Only the rows of the bytes drawn are read. Both
                are float32, float16 or bfloat16, with any strides and on any device.
            finish: with `valid_utf8`, cuts the packet back to its last whole character, or if it
                has none, goes on until it does or has `max_span_bytes` bytes.

        Raises:
            SamplingError: a row has NaN or +inf, or allows nothing. The sampler is left as it was.
        """
        settings = self._settings
        if finish is not False:
            finish = optional_flag("finish", finish, False)
            if finish and not settings.valid_utf8:
                raise ValueError("finish needs a PacketSampler made with valid_utf8=True")
        packet = self._drawer.draw(length_logits, byte_logits, self._seed, self._step, self._state)
        if (
            packet is None
            or length_logits.is_neg()
            or byte_logits.is_neg()
            or finish
            or (settings.max_cycle and self._repeats(packet))
        ):
            packet = self._packet(length_logits, byte_logits, finish)
        if settings.max_cycle:
            self._recent.append(packet)
            del self._recent[: 1 - 2 * settings.max_cycle]
        if settings.valid_utf8:
            self._unfinished, self._state = unfinished_character(self._unfinished + packet)
        self._step += 1
        return packet

    def reset(self, prompt: str | bytes | Iterable[Any] = b"") -> None:
        """Starts the stream again, after `prompt`: text, bytes, or packets or their payloads.

        `valid_utf8` completes a character that the prompt leaves open. Only packets count towards
        a cycle. A seed of None is drawn anew.
        """
        packets: list[bytes] = []
        if isinstance(prompt, str):
            text = b""  # It leaves no character open.
        elif isinstance(prompt, bytes | bytearray | memoryview):
            text = bytes(prompt)
        else:
            packets = [_payload_of(packet) for packet in items("prompt", prompt)]
            text = b"".join(packets)
        self._start(resolve_seed(self._settings.params), 0, text, packets)

    def state_dict(self) -> dict[str, Any]:
        """The parameters, the options and the place in the stream, as plain Python values."""
        return {
            "version": _VERSION,
            **saved_settings(self._settings),
            "seed": self._seed,
            "step": self._step,
            "unfinished": self._unfinished.hex(),
            "recent": [packet.hex() for packet in self._recent],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict` of this `max_span_bytes`, with its parameters and options."""
        self._load(state, self._settings.max_span_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._load(state, None)

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._settings._asdict().items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _configure(self, settings: Settings) -> None:
        self._drawer = new_drawer(settings)
        self._settings = settings

    def _start(self, seed: int, step: int, text: bytes, packets: list[bytes]) -> None:
        self._seed, self._step = seed, step
        self._unfinished, self._state = unfinished_character(
            text if self._settings.valid_utf8 else b""
        )
        longest_cycle = self._settings.max_cycle
        self._recent = packets[1 - 2 * longest_cycle :] if longest_cycle else []

    def _load(self, state: Any, max_span_bytes: int | None) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        if (version := state.get("version")) != _VERSION:
            raise ValueError(f"state has version {version!r}, but this release reads {_VERSION!r}")
        for key in (*Settings._fields, "seed", "step", "unfinished", "recent"):
            if key not in state:
                raise ValueError(f"state has no {key!r}")
        if not isinstance(params := state["params"], Mapping):
            raise TypeError(f"state['params'] must be a dict, not {type(params).__name__}")
        options = (state[name] for name in Settings._fields[1:])
        settings = checked_settings(SamplingParams(**params), *options)
        if max_span_bytes not in (None, settings.max_span_bytes):
            raise ValueError(
                f"state has max_span_bytes {settings.max_span_bytes}, "
                f"but the sampler has {max_span_bytes}"
            )
        seed = integer("state['seed']", state["seed"], 0, MAX_SEED)
        step = integer("state['step']", state["step"], 0, MAX_COUNT // 2)
        unfinished = _from_hex("state['unfinished']", state["unfinished"])
        if unfinished_character(unfinished)[0] != unfinished:
            raise ValueError("state['unfinished'] is not the start of one UTF-8 character")
        listed = items("state['recent']", state["recent"], 2 * settings.max_cycle)
        recent = [_from_hex("each item of state['recent']", packet) for packet in listed]
        self._configure(settings)
        self._start(seed, step, unfinished, recent)

    def _packet(
        self, length_logits: torch.Tensor, byte_logits: torch.Tensor, finish: bool
    ) -> bytes:
        """Any step, where the drawer's `draw` takes only the usual one."""
        longest = self._settings.max_span_bytes
        length_logits = _on_host("length_logits", length_logits, (longest,))
        byte_logits = _on_host("byte_logits", byte_logits, (longest, BYTES))
        try:
            drawn = self._bytes(byte_logits, 0, self._length(length_logits, 0))
            packet = self._whole(byte_logits, 0, drawn) if finish else drawn
        except _DeadEnd as dead_end:
            raise SamplingError(str(dead_end)) from None
        if self._repeats(packet):
            return self._other_packet(length_logits, byte_logits, finish) or packet
        return packet

    def _length(self, logits: torch.Tensor, stream: int, excluded: Sequence[int] = ()) -> int:
        length = self._drawer.draw_length(
            logits, LOGIT_TYPES[logits.dtype], self._seed, self._step, stream, excluded
        )
        if length < 0:
            raise _failure("length_logits", -length, "length")
        return length

    def _bytes(
        self, logits: torch.Tensor, stream: int, length: int, start: bytes = b"", but: bytes = b""
    ) -> bytes:
        """`length` bytes that begin with `start`, and do not go on with one of `but`."""
        kind, state = LOGIT_TYPES[logits.dtype], self._state
        drawn = self._drawer.draw_bytes(
            logits, kind, self._seed, self._step, stream, state, length, start, but
        )
        if isinstance(drawn, bytes):
            return drawn
        raise _failure(f"byte_logits[{drawn[0]}]", drawn[1], "byte")

    def _whole(self, logits: torch.Tensor, stream: int, drawn: bytes) -> bytes:
        """Cuts `drawn` back to the end of a character, or else goes on to one."""
        while (left_open := len(unfinished_character(self._unfinished + drawn)[0])) >= len(drawn):
            if len(drawn) == self._settings.max_span_bytes:
                return drawn
            drawn = self._bytes(logits, stream, len(drawn) + 1, drawn)
        return drawn[: len(drawn) - left_open]

    def _repeats(self, packet: bytes) -> bool:
        if packet not in self._recent:
            return False
        packets = [*self._recent, packet]
        return any(
            packets[-1 - period] == packet and packets[-period:] == packets[-2 * period : -period]
            for period in range(1, len(packets) // 2 + 1)
        )

    def _other_packet(
        self, length_logits: torch.Tensor, byte_logits: torch.Tensor, finish: bool
    ) -> bytes | None:
        """Fresh draws, and if they all repeat too, a search that starts from the first draw."""
        redraws = 0 if is_greedy(self._settings.params) else _REDRAWS
        for attempt in range(1, redraws + 1):
            stream = attempt * _STREAMS_OF_A_DRAW
            with contextlib.suppress(_DeadEnd):
                drawn = self._bytes(byte_logits, stream, self._length(length_logits, stream))
                packet = self._whole(byte_logits, stream, drawn) if finish else drawn
                if not self._repeats(packet):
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
                if not self._repeats(packet):
                    return packet
                places = range(len(start) + 1, len(packet))
                branches += ((packet[:place], packet[place : place + 1]) for place in places)
        return None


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


def _payload_of(packet: Any) -> bytes:
    payload = getattr(packet, "payload", packet)
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise TypeError(
            f"each item of prompt must be a packet or bytes, not {type(packet).__name__}"
        )
    return bytes(payload)


def _from_hex(name: str, value: Any) -> bytes:
    try:
        return bytes.fromhex(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be bytes as a hexadecimal string") from None
