"""`token_nats` and `token_logprobs` in two launches that read the logits once: see `softmax.py`.

A tile is a program, so a few wide rows still fill a GPU. For the gradient, `token_logprobs` keeps
each row's best logit, total and mean gap. From those, `differentiate` reads each logit and writes

    (by_logprob * [it is the target's] + p * (by_entropy * (mean gap - ln 2 * u) - by_logprob)) / T

where p = 2^u / total and T is the temperature.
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
from atom_fast.kernels.ranking import LN_2
from atom_fast.kernels.softmax import LEAST_POWER, LOG2_E, SUMMARY, combine_tiles, summarize_tile
from atom_fast.kernels.variants import LOGIT_POINTERS
from atom_fast.kernels.workspace import INF


class Tiles(NamedTuple):
    """How much a program handles at once, in powers of two."""

    logits: int = 4096
    summaries: int = 128


class Variant(NamedTuple):
    weigh_nats: Kernel
    conclude_nats: Kernel
    weigh: Kernel
    conclude: Kernel
    differentiate: Kernel


TILES = Tiles()


def write_nats(logits: torch.Tensor, *by_row: torch.Tensor) -> None:
    """As `write_logprobs` at a temperature of 1, with the nats as the one output."""
    write_logprobs(logits, LOG2_E.value, *by_row)


def write_logprobs(logits: torch.Tensor, scale: float, *by_row: torch.Tensor) -> None:
    """`logits` is `[..., V]`, and not empty. `by_row` is contiguous tensors.

    They are each row's offset in elements and its target, which is ignored if it is negative, and
    then the outputs: the log-probabilities, the entropies and the softmaxes.
    """
    offsets, targets, *outputs = by_row
    rows, vocab_size = len(targets), logits.shape[-1]
    kernels = variant(logits.dtype, _is_aligned(logits), TILES, logits.device.index)
    weighing, concluding = kernels.weigh, kernels.conclude
    if len(outputs) == 1:
        weighing, concluding, outputs = kernels.weigh_nats, kernels.conclude_nats, outputs * 3
    tiles = triton.cdiv(vocab_size, TILES.logits)
    summaries = outputs[0].new_empty(rows, tiles, SUMMARY.value)
    pointers = map(address, (logits, offsets, targets, summaries))
    shared = (*pointers, logits.stride(-1), tiles, scale)
    with _stream_of(logits.device) as stream:
        weighing.launch(rows * tiles, stream, *shared, vocab_size)
        concluding.launch(rows, stream, *shared, *map(address, outputs))


def write_gradient(
    logits: torch.Tensor, scale: float, gradient: torch.Tensor, *by_row: torch.Tensor
) -> None:
    """`gradient` is contiguous, in the shape and type of `logits`. `by_row` is contiguous too.

    It is the offsets, the targets, the softmaxes, and the loss's derivatives by the two results.
    """
    rows, vocab_size = len(by_row[0]), logits.shape[-1]
    aligned = _is_aligned(logits) and _is_aligned(gradient)
    kernel = variant(logits.dtype, aligned, TILES, logits.device.index).differentiate
    tiles = triton.cdiv(vocab_size, TILES.logits)
    pointers = map(address, (logits, gradient, *by_row))
    with _stream_of(logits.device) as stream:
        kernel.launch(rows * tiles, stream, *pointers, logits.stride(-1), tiles, scale, vocab_size)


@contextlib.contextmanager
def _stream_of(device: torch.device) -> Iterator[int]:
    """Makes the device current, and gives its stream."""
    if INTERPRETED:
        yield 0
        return
    with torch.cuda.device(device):
        yield triton.runtime.driver.active.get_current_stream(device.index)


def _is_aligned(logits: torch.Tensor) -> bool:
    """Whether the rows are contiguous and start on 16 bytes."""
    *row_strides, column_stride = logits.stride()
    steps = (stride * logits.dtype.itemsize for stride in row_strides)
    return column_stride == 1 and math.gcd(logits.data_ptr(), *steps) % 16 == 0


@functools.cache
def variant(dtype: torch.dtype, aligned: bool, tiles: Tiles, device_index: int | None) -> Variant:
    """A loaded kernel belongs to one device."""
    floats = ("summaries", "logprobs", "entropy", "softmaxes", "by_logprob", "by_entropy")
    arguments = {
        **dict.fromkeys(
            ("logits", "gradient"), Argument(LOGIT_POINTERS[dtype], 16 if aligned else 1)
        ),
        **dict.fromkeys(("offsets", "targets"), Argument("*i64")),
        **dict.fromkeys(floats, Argument("*fp32")),
        **dict.fromkeys(("column_stride", "vocab_size"), Argument("i64")),
        "tiles": Argument("i32"),
        "scale": Argument("fp32"),
    }
    sizes = {
        "ALIGNMENT": 16 // dtype.itemsize if aligned else 1,
        "LOGITS": tiles.logits,
        "SUMMARIES": tiles.summaries,
    }
    return Variant(
        Kernel(weigh, arguments, {**sizes, "NATS": True}, warps=4),
        Kernel(conclude, arguments, {**sizes, "NATS": True}, warps=1),
        Kernel(weigh, arguments, {**sizes, "NATS": False}, warps=4),
        Kernel(conclude, arguments, {**sizes, "NATS": False}, warps=1),
        Kernel(differentiate, arguments, sizes, warps=8),
    )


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
def weigh(
    logits: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    summaries: tl.tensor,
    column_stride: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    vocab_size: tl.tensor,
    ALIGNMENT: tl.constexpr,
    LOGITS: tl.constexpr,
    NATS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per tile of [LOGITS] logits.

    `offsets` and `targets` point to int64 [rows], and `summaries` to float32 [rows, tiles, 3].
    """
    follow_previous_launch(OVERLAP)
    program = tl.program_id(0)
    row, first = program // tiles, (program % tiles).to(tl.int64) * LOGITS
    if tl.load(targets + row) >= 0:
        scores = load_tile(
            logits, offsets + row, first, column_stride, vocab_size, ALIGNMENT, LOGITS
        )
        summary = summaries + SUMMARY * program.to(tl.int64)
        summarize_tile(summary, scores, tl.max(scores), scale, False, not NATS)


@triton.jit
def conclude(
    logits: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    summaries: tl.tensor,
    column_stride: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    softmaxes: tl.tensor,
    SUMMARIES: tl.constexpr,
    NATS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row, [SUMMARIES] tiles at a time.

    `logprobs` and `entropy` point to float32 [rows], and `softmaxes` to float32 [rows, 3]. With
    NATS it writes only `logprobs`, negated.
    """
    follow_previous_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    # An ignored row counts as a certain token, which makes both results 0.
    top, total, mean_gap, gap = 0.0, 1.0, 0.0, 0.0
    if target >= 0:
        own = summaries + SUMMARY * row * tiles
        top, total, mean_gap = combine_tiles(own, tiles, scale, SUMMARIES, False, not NATS)
        chosen = tl.load(logits + tl.load(offsets + row) + target * column_stride).to(tl.float32)
        # The gap comes first: added to a huge logit, the logarithm would be rounded away.
        gap = chosen - top if NATS else (chosen - top) * (scale * LN_2)
    if NATS:
        tl.store(logprobs + row, tl.log(total) - gap)
    else:
        tl.store(logprobs + row, gap - tl.log(total))
        tl.store(entropy + row, tl.log(total) - mean_gap)
        tl.store(softmaxes + 3 * row, top)
        tl.store(softmaxes + 3 * row + 1, total)
        tl.store(softmaxes + 3 * row + 2, mean_gap)


@triton.jit
def differentiate(
    logits: tl.tensor,
    gradient: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    softmaxes: tl.tensor,
    by_logprob: tl.tensor,
    by_entropy: tl.tensor,
    column_stride: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    vocab_size: tl.tensor,
    ALIGNMENT: tl.constexpr,
    LOGITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per tile of [LOGITS] logits.

    `gradient` points to [rows, vocab_size], and `by_logprob` and `by_entropy` to float32 [rows].
    """
    follow_previous_launch(OVERLAP)
    program = tl.program_id(0)
    row, first = (program // tiles).to(tl.int64), (program % tiles).to(tl.int64) * LOGITS
    target = tl.load(targets + row)
    lanes = tl.arange(0, LOGITS)
    values = tl.zeros((LOGITS,), tl.float32)
    if target >= 0:
        softmax = softmaxes + 3 * row
        top, total, mean_gap = tl.load(softmax), tl.load(softmax + 1), tl.load(softmax + 2)
        of_logprob, of_entropy = tl.load(by_logprob + row), tl.load(by_entropy + row)
        constant = tl.div_rn(of_entropy * mean_gap - of_logprob, total)
        per_power = tl.div_rn(of_entropy * -LN_2, total)
        scores = load_tile(
            logits, offsets + row, first, column_stride, vocab_size, ALIGNMENT, LOGITS
        )
        powers = tl.maximum((scores - top) * scale, LEAST_POWER)
        values = tl.exp2(powers) * (per_power * powers + constant)
        values = tl.where(lanes == target - first, values + of_logprob, values)
        # Last, as a tiny temperature would make the terms infinite where their sum is 0.
        values *= scale * LN_2
    places = gradient + tl.multiple_of(row * vocab_size + first, ALIGNMENT) + lanes
    # A mask would split the wide stores, so only a row's last tile has one.
    if first + LOGITS <= vocab_size:
        tl.store(places, values)
    else:
        tl.store(places, values, mask=lanes < vocab_size - first)
