"""`token_nats` in two launches, with one pass over the logits.

`summarize` leaves each tile's best logit b and its mass m, the sum of exp(logit - b). A tile is a
program, so a few wide rows still fill a GPU. With B the largest b of a row, `combine` then writes

    nats = (B - the target's logit) + log(sum of m * exp(b - B))

A NaN, a +inf, or a row of nothing but -inf makes that sum NaN with no test for it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from atom_fast.kernels.launch import INTERPRETED, Argument, Kernel, address, follow_previous_launch
from atom_fast.kernels.ranking import weight
from atom_fast.kernels.variants import LOGIT_POINTERS
from atom_fast.kernels.workspace import INF

_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiles(NamedTuple):
    """How much a program handles at once, in powers of two."""

    logits: int = 4096
    summaries: int = 128


class Variant(NamedTuple):
    summarize: Kernel
    combine: Kernel


TILES = Tiles()


def write_nats(
    logits: torch.Tensor, offsets: torch.Tensor, targets: torch.Tensor, out: torch.Tensor
) -> None:
    """`logits` is `[..., V]`, and not empty. The others are contiguous `[rows]`.

    `offsets` says where each row starts, in elements. Each target is an id below V, or is negative
    and ignored.
    """
    rows, vocab_size = len(out), logits.shape[-1]
    kernels = variant(logits.dtype, is_aligned(logits), TILES, logits.device.index)
    tiles = triton.cdiv(vocab_size, TILES.logits)
    summaries = out.new_empty(rows, tiles, 2)
    shared = (*map(address, (logits, offsets, targets, summaries)), logits.stride(-1), tiles)
    with stream_of(logits.device) as stream:
        kernels.summarize.launch(rows * tiles, stream, *shared, vocab_size)
        kernels.combine.launch(rows, stream, *shared, address(out))


@contextlib.contextmanager
def stream_of(device: torch.device) -> Iterator[int]:
    """Makes the device current, and gives its stream."""
    if INTERPRETED:
        yield 0
        return
    with torch.cuda.device(device):
        yield triton.runtime.driver.active.get_current_stream(device.index)


def is_aligned(logits: torch.Tensor) -> bool:
    """Whether the rows are contiguous and start on 16 bytes."""
    *row_strides, column_stride = logits.stride()
    steps = (stride * logits.dtype.itemsize for stride in row_strides)
    return column_stride == 1 and math.gcd(logits.data_ptr(), *steps) % 16 == 0


@functools.cache
def variant(dtype: torch.dtype, aligned: bool, tiles: Tiles, device_index: int | None) -> Variant:
    """A loaded kernel belongs to one device."""
    arguments, constants = signature(dtype, aligned, tiles)
    return Variant(
        Kernel(summarize, arguments, constants, warps=4),
        Kernel(combine, arguments, constants, warps=1),
    )


def signature(
    dtype: torch.dtype, aligned: bool, tiles: Tiles
) -> tuple[dict[str, Argument], dict[str, int]]:
    """The kernels' arguments and constants, by name."""
    arguments = {
        "logits": Argument(LOGIT_POINTERS[dtype], 16 if aligned else 1),
        **dict.fromkeys(("offsets", "targets"), Argument("*i64")),
        **dict.fromkeys(("summaries", "out"), Argument("*fp32")),
        **dict.fromkeys(("column_stride", "vocab_size"), Argument("i64")),
        "tiles": Argument("i32"),
    }
    constants = {
        "ALIGNMENT": 16 // dtype.itemsize if aligned else 1,
        "LOGITS": tiles.logits,
        "SUMMARIES": tiles.summaries,
    }
    return arguments, constants


@triton.jit
def load_tile(
    logits: tl.tensor,
    offset: tl.tensor,
    first: tl.tensor,
    column_stride: tl.tensor,
    vocab_size: tl.tensor,
    ALIGNMENT: tl.constexpr,
    LOGITS: tl.constexpr,
) -> tl.tensor:
    """float32 [LOGITS] from token `first` on, padded with -inf. `offset` points to the row's."""
    start = logits + tl.multiple_of(tl.load(offset), ALIGNMENT)
    tokens = first + tl.arange(0, LOGITS)
    places = start + (tokens if ALIGNMENT > 1 else tokens * column_stride)
    # A mask would split the wide loads, so only a row's last tile has one.
    if first + LOGITS <= vocab_size:
        scores = tl.load(places).to(tl.float32)
    else:
        present = tokens < vocab_size
        scores = tl.where(present, tl.load(places, mask=present).to(tl.float32), -INF)
    return scores


@triton.jit
def best_of_tiles(
    bests: tl.tensor, tiles: tl.tensor, FIELDS: tl.constexpr, SUMMARIES: tl.constexpr
) -> tl.tensor:
    """A row's best logit. `bests` points to its first [SUMMARIES] summaries, of FIELDS floats."""
    tops = tl.full((SUMMARIES,), -INF, tl.float32)
    for first in range(0, tiles, SUMMARIES):
        live = first + tl.arange(0, SUMMARIES) < tiles
        tops = tl.maximum(tops, tl.load(bests + FIELDS * first, mask=live, other=-INF))
    return tl.max(tops)


@triton.jit
def summarize(
    logits: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    summaries: tl.tensor,
    column_stride: tl.tensor,
    tiles: tl.tensor,
    vocab_size: tl.tensor,
    ALIGNMENT: tl.constexpr,
    LOGITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per tile of [LOGITS] logits.

    `offsets` and `targets` point to int64 [rows], and `summaries` to float32 [rows, tiles, 2].
    """
    follow_previous_launch(OVERLAP)
    program = tl.program_id(0)
    row, first = program // tiles, (program % tiles).to(tl.int64) * LOGITS
    if tl.load(targets + row) >= 0:
        scores = load_tile(
            logits, offsets + row, first, column_stride, vocab_size, ALIGNMENT, LOGITS
        )
        best = tl.max(scores)
        summary = summaries + 2 * program.to(tl.int64)
        tl.store(summary, best)
        tl.store(summary + 1, tl.sum(weight(scores, tl.where(best > -INF, best, 0.0), _LOG2_E)))


@triton.jit
def combine(
    logits: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    summaries: tl.tensor,
    column_stride: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    SUMMARIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row, [SUMMARIES] tiles at a time. `out` points to float32 [rows]."""
    follow_previous_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    nats = 0.0
    if target >= 0:
        lanes = tl.arange(0, SUMMARIES)
        pairs = summaries + 2 * (row * tiles + lanes)
        top = best_of_tiles(pairs, tiles, 2, SUMMARIES)

        totals = tl.zeros((SUMMARIES,), tl.float32)
        for first in range(0, tiles, SUMMARIES):
            live = first + lanes < tiles
            best = tl.load(pairs + 2 * first, mask=live, other=-INF)
            mass = tl.load(pairs + 2 * first + 1, mask=live, other=0.0)
            totals += mass * weight(best, top, _LOG2_E)
        chosen = tl.load(logits + tl.load(offsets + row) + target * column_stride).to(tl.float32)
        # The gap comes first: added to a huge logit, the logarithm would be rounded away.
        nats = (top - chosen) + tl.log(tl.sum(totals))
    tl.store(out + row, nats)
