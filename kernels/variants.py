"""The sampler's kernels, in every variant that exists: three logit types, aligned or not."""

import functools
from typing import NamedTuple

import torch

from atom_fast.kernels.finish import finish
from atom_fast.kernels.finish_wide import finish_wide
from atom_fast.kernels.kept import mark_kept
from atom_fast.kernels.launch import Argument, Kernel
from atom_fast.kernels.prepare import prepare
from atom_fast.kernels.probabilities import probabilities
from atom_fast.kernels.report import describe, survey
from atom_fast.kernels.scan import scan
from atom_fast.kernels.sizes import ROOM_MULTIPLE
from atom_fast.kernels.sizes import Tiles as Tiles
from atom_fast.kernels.speculation import record_verified, stage_drafts
from atom_fast.kernels.split import split

LOGIT_POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


class Variant(NamedTuple):
    prepare: Kernel
    scan: Kernel
    finish: Kernel
    split: Kernel
    finish_wide: Kernel
    probabilities: Kernel
    mark_kept: Kernel
    survey: Kernel
    describe: Kernel
    stage_drafts: Kernel
    record_verified: Kernel


_INT32 = (
    "tiles",
    "state_rows",
    "history_stride",
    "history_limit",
    "entry_stride",
    "part_room",
    "mode",
    "fill_token",
    "slot_count",
    "vocab_size",
    "peeking",
    "row_size",
)
_ARGUMENTS: dict[str, Argument | list[Argument]] = {
    **dict.fromkeys(_INT32, Argument("i32")),
    **dict.fromkeys(
        ("histories", "entry_table", "permitted", "workspace", "kept"), Argument("*i32")
    ),
    **dict.fromkeys(("headers", "slots", "out", "counts"), Argument("*i64")),
    "distribution": Argument("*fp32"),
    # As `prepare`, `outcome.deliver`, `describe` and `stage_drafts` unpack them.
    "inputs": [Argument(each) for each in ("*i32", "i64", "i32", "*i64", "i32")],
    "tables": [Argument(each) for each in ("*i64", "*i32", "i32", "*i32", "*i32", "i32", "i32")],
    "report": [Argument(each) for each in ("i32", "*fp32", "*fp32", "*i64", "*fp32", "i32")],
    "outputs": [Argument(each) for each in ("*i64", "i64", "*fp32", "i64", "*i64", "i64")],
    "staging": [Argument(each) for each in ("*i64", "i32", "*i64", "*i64", "*i32", "*i64")],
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
        Argument("i32", ROOM_MULTIPLE),  # row_size
        Argument("i32", ROOM_MULTIPLE),  # word_room
        Argument("i32", ROOM_MULTIPLE),  # edit_room
    ]
    arguments = {**_ARGUMENTS, "batch": batch}
    constants = {"ALIGNED": aligned, "TILES": tiles}
    kernels = Variant(
        Kernel(prepare, arguments, constants, tiles.prepare_warps),
        Kernel(scan, arguments, constants, tiles.scan_warps),
        Kernel(finish, arguments, constants, tiles.finish_warps),
        Kernel(split, arguments, constants, tiles.split_warps),
        Kernel(finish_wide, arguments, constants, tiles.finish_warps),
        Kernel(probabilities, arguments, constants, tiles.scan_warps),
        Kernel(mark_kept, arguments, constants, tiles.split_warps),
        Kernel(survey, arguments, constants, tiles.split_warps),
        Kernel(describe, arguments, constants, tiles.finish_warps),
        *_speculation_kernels(tiles, device_index),
    )
    if not aligned:
        return kernels
    # These read too few logits to be worth compiling twice.
    general = variant(dtype, False, tiles, device_index)
    return kernels._replace(
        finish_wide=general.finish_wide, describe=general.describe, mark_kept=general.mark_kept
    )


@functools.cache
def _speculation_kernels(tiles: Tiles, device_index: int | None) -> tuple[Kernel, Kernel]:
    """They read no logits, so every variant has the same two."""
    return (
        Kernel(stage_drafts, _ARGUMENTS, {"TILES": tiles}, tiles.prepare_warps),
        Kernel(record_verified, _ARGUMENTS, {"TILES": tiles}, tiles.prepare_warps),
    )
