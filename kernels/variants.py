"""The sampler's kernels, in every variant that exists: three logit types, aligned or not."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from atom_fast.kernels.finish import finish
from atom_fast.kernels.launch import Argument, Kernel
from atom_fast.kernels.prepare import prepare
from atom_fast.kernels.probabilities import probabilities
from atom_fast.kernels.scan import scan

LOGIT_POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
ROOM_MULTIPLE = 32


@dataclass(frozen=True)
class Tiles:
    """How much a program handles at once, in powers of two. No result depends on these."""

    history: int = 1024  # prepare: tokens of the history, or entries
    bit_words: int = 4096  # prepare: words of the bit sets
    scan_words: int = 128  # scan: words of logits
    words: int = 4096  # finish: summaries of words
    hands: int = 128  # finish: groups of words that give top-k its floor
    visit: int = 64  # finish: words whose logits are read again
    keys: int = 1024  # finish: candidates
    pivots: int = 8  # finish: pivots for a long list of candidates
    short_list: int = 256  # finish: candidates that are all compared with each other
    rivals: int = 16  # finish: of those, how many at a time
    prepare_warps: int = 8
    scan_warps: int = 4
    finish_warps: int = 8


class Variant(NamedTuple):
    prepare: Kernel
    scan: Kernel
    finish: Kernel
    probabilities: Kernel


_INT32 = (
    "rows",
    "tiles",
    "state_rows",
    "history_stride",
    "history_limit",
    "entry_stride",
    "bitmask_words",
    "slot_count",
    "fill_token",
    "record",
)
_ARGUMENTS = {
    **dict.fromkeys(_INT32, Argument("i32")),
    **dict.fromkeys(("bitmask_stride", "out_stride", "logprobs_stride"), Argument("i64")),
    **dict.fromkeys(
        ("histories", "entry_table", "permitted", "bitmask", "status"), Argument("*i32")
    ),
    **dict.fromkeys(("headers", "slots", "out"), Argument("*i64")),
    **dict.fromkeys(("logprobs", "distribution"), Argument("*fp32")),
    "lists_offset": Argument("i64", ROOM_MULTIPLE),
}


@functools.cache
def variant(dtype: torch.dtype, aligned: bool, tiles: Tiles, device_index: int | None) -> Variant:
    """Aligned rows are contiguous and start on 16 bytes. A loaded kernel belongs to one device."""
    batch = [
        Argument(LOGIT_POINTERS[dtype], 16 if aligned else 1),  # logits
        Argument("i64", 16 // dtype.itemsize if aligned else 1),  # row_stride
        Argument("i64"),  # column_stride
        Argument("i32"),  # vocab_size
        Argument("*i32", 16),  # workspace
        Argument("i32", ROOM_MULTIPLE),  # word_room
        Argument("i32", ROOM_MULTIPLE),  # edit_room
    ]
    arguments: dict[str, Argument | list[Argument]] = {**_ARGUMENTS, "batch": batch}
    constants = {"ALIGNED": aligned, "TILES": tiles}
    return Variant(
        Kernel(prepare, arguments, constants, tiles.prepare_warps),
        Kernel(scan, arguments, constants, tiles.scan_warps),
        Kernel(finish, arguments, constants, tiles.finish_warps),
        Kernel(probabilities, arguments, constants, tiles.scan_warps),
    )
