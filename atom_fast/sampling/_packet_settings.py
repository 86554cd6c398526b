"""What a `PacketSampler` is set to do, checked, and the tables that its C++ draws from."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._base import utf8
from atom_fast._base.arguments import integer, non_negative, optional_flag
from atom_fast._base.bitmask import unpack_bits
from atom_fast._base.tensors import LOGIT_TYPES
from atom_fast._contract.checks import float32
from atom_fast._contract.layout import pack
from atom_fast._contract.params import DECLARATIONS, SamplingParams, checked_params

BYTES = 256
MAX_SPAN_BYTES = 4096
MAX_CYCLE = 256

_FOR_BOTH = ("temperature", "top_k", "top_p", "min_p", "seed", "dialect")
_FOR_BYTES = ("logit_bias", "mask_ranges", "allowed_tokens")
_USED = _FOR_BOTH + _FOR_BYTES
_PRINTABLE = [*b"\t\n\r", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF5)]


class Settings(NamedTuple):
    params: SamplingParams
    max_span_bytes: int
    unprintable_penalty: float
    max_cycle: int
    valid_utf8: bool


def checked_settings(
    params: Any, max_span_bytes: Any, unprintable_penalty: Any, max_cycle: Any, valid_utf8: Any
) -> Settings:
    checked_params(params)
    refused = [
        name
        for name, declared in DECLARATIONS.items()
        if name not in _USED and getattr(params, name) != declared.default
    ]
    if refused:
        raise ValueError(
            f"a PacketSampler cannot use {', '.join(refused)}: a packet's bytes are drawn "
            f"independently, with no history of tokens. It takes {', '.join(_USED)}"
        )
    return Settings(
        params,
        integer("max_span_bytes", max_span_bytes, 1, MAX_SPAN_BYTES),
        non_negative("unprintable_penalty", unprintable_penalty),
        integer("max_cycle", max_cycle, 0, MAX_CYCLE),
        optional_flag("valid_utf8", valid_utf8, False),
    )


def saved_settings(settings: Settings) -> dict[str, Any]:
    params = {name: getattr(settings.params, name) for name in _USED}
    return {**settings._asdict(), "params": params}


def new_drawer(settings: Settings) -> _native.PacketDrawer:
    params, longest = settings.params, settings.max_span_bytes
    for_lengths = SamplingParams(**{name: getattr(params, name) for name in _FOR_BOTH})
    for_bytes = pack(params, BYTES)
    permitted = unpack_bits(for_bytes.permitted, BYTES)
    if settings.valid_utf8:
        allowed, moves = utf8.automaton(permitted)
    else:
        allowed, moves = permitted[None], np.zeros((1, BYTES), np.uint8)
    if not allowed[0].any():
        what = "character of UTF-8" if settings.valid_utf8 else "byte"
        raise ValueError(f"{', '.join(_FOR_BYTES)} leave no {what} to draw")
    biases = np.where(allowed, _biases(settings), -np.inf).astype(np.float32)
    length_header = pack(for_lengths, longest).header
    return _native.PacketDrawer(
        length_header, for_bytes.header, longest, biases, moves, torch.Tensor, LOGIT_TYPES
    )


def _biases(settings: Settings) -> NDArray[np.float64]:
    """To take p off after the temperature is to take p x temperature off before it."""
    penalty = settings.unprintable_penalty * (float32(settings.params.temperature) or 1)
    biases = np.full(BYTES, -penalty)
    biases[_PRINTABLE] = 0
    biases[0] *= 2
    for byte, bias in settings.params.logit_bias:
        biases[byte] += bias
    return biases.clip(min=float(np.finfo(np.float32).min))  # A penalty is never a mask.
