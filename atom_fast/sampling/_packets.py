"""The decode step of a model that predicts a whole packet: a length, and a byte for each place."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from atom_fast._base.arguments import MAX_COUNT, MAX_SEED, integer, items, optional_flag
from atom_fast._base.pickles import PickledByName
from atom_fast._base.utf8 import MISSING_BYTES, unfinished_character
from atom_fast._contract.params import SamplingParams
from atom_fast.sampling._packet_place import Place, started
from atom_fast.sampling._packet_settings import (
    Settings,
    checked_settings,
    new_drawer,
    saved_settings,
)
from atom_fast.sampling._rows import resolve_seed

_VERSION = "packet-sampler-v1"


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

    # All of the state. A method's last act is to replace it, so Ctrl-C never leaves half a change.
    _place: Place

    def __init__(
        self,
        params: SamplingParams,
        max_span_bytes: int,
        *,
        unprintable_penalty: float = 0.0,
        max_cycle: int = 0,
        valid_utf8: bool = False,
    ) -> None:
        settings = checked_settings(
            params, max_span_bytes, unprintable_penalty, max_cycle, valid_utf8
        )
        self._place = started(settings, new_drawer(settings), resolve_seed(params), 0, b"", [])

    @property
    def missing_bytes(self) -> int:
        """How many bytes the stream's last character lacks. Always 0 without `valid_utf8`."""
        return MISSING_BYTES[self._place.state]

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
        place = self._place
        settings, drawer, seed, step = place.settings, place.drawer, place.seed, place.step
        unfinished, state, recent = place.unfinished, place.state, place.recent
        if finish is not False:
            finish = optional_flag("finish", finish, False)
            if finish and not settings.valid_utf8:
                raise ValueError("finish needs a PacketSampler made with valid_utf8=True")
        packet = drawer.draw(length_logits, byte_logits, seed, step, state)
        if (
            packet is None
            or length_logits.is_neg()
            or byte_logits.is_neg()
            or finish
            or (settings.max_cycle and place.repeats(packet))
        ):
            packet = place.packet(length_logits, byte_logits, finish)
        if settings.max_cycle:
            recent = (*recent, packet)[1 - 2 * settings.max_cycle :]
        if settings.valid_utf8:
            unfinished, state = unfinished_character(unfinished + packet)
        self._place = Place(settings, drawer, seed, step + 1, unfinished, state, recent)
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
        settings, drawer = self._place.settings, self._place.drawer
        self._place = started(settings, drawer, resolve_seed(settings.params), 0, text, packets)

    def state_dict(self) -> dict[str, Any]:
        """The parameters, the options and the place in the stream, as plain Python values."""
        place = self._place
        return {
            "version": _VERSION,
            **saved_settings(place.settings),
            "seed": place.seed,
            "step": place.step,
            "unfinished": place.unfinished.hex(),
            "recent": [packet.hex() for packet in place.recent],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a `state_dict` of this `max_span_bytes`, with its parameters and options."""
        self._load(state, self._place.settings.max_span_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._load(state, None)

    def __repr__(self) -> str:
        settings = self._place.settings._asdict()
        arguments = (f"{name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({', '.join(arguments)})"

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
        self._place = started(settings, new_drawer(settings), seed, step, unfinished, recent)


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
