"""`token_logprobs` in two launches that read the logits once, and its gradient in one more.

`scale` is log2(e) / temperature. Against a best logit b, a token's power is u = (logit - b) * scale
and its weight is 2^u. `weigh` leaves each tile's b, its mass m = sum of 2^u, and its moment
s = sum of u * 2^u. With B the largest b of a row, and d = (b - B) * scale, `conclude` then finds

    total    = sum of m * 2^d
    mean gap = ln 2 * (sum of (s + m * d) * 2^d) / total
    logprob  = ln 2 * the target's power - log(total)
    entropy  = log(total) - mean gap

It keeps B, the total and the mean gap. From those, `differentiate` reads each logit and writes

    (by_logprob * [it is the target's] + p * (by_entropy * (mean gap - ln 2 * u) - by_logprob)) / T

where p = 2^u / total and T is the temperature. A row that is no distribution has a total of NaN.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from atom_fast.kernels.launch import Argument, Kernel, address, follow_previous_launch
from atom_fast.kernels.nats import (
    Tiles,
    best_of_tiles,
    is_aligned,
    load_tile,
    signature,
    stream_of,
)
from atom_fast.kernels.workspace import INF

_LN_2 = tl.constexpr(math.log(2))
# A weight is 0 from here down. Powers stop here in products, or 0 * -inf would make a NaN.
_LEAST_POWER = tl.constexpr(-256.0)


class Variant(NamedTuple):
    weigh: Kernel
    conclude: Kernel
    differentiate: Kernel


TILES = Tiles()


def write_logprobs(logits: torch.Tensor, scale: float, *by_row: torch.Tensor) -> None:
    """`logits` is `[..., V]`, and not empty. `by_row` is contiguous tensors.

    They are the offsets and targets, as for `write_nats`, and then the outputs: the
    log-probabilities, the entropies and the softmaxes.
    """
    offsets, targets, *outputs = by_row
    rows, vocab_size = len(targets), logits.shape[-1]
    kernels = variant(logits.dtype, is_aligned(logits), TILES, logits.device.index)
    tiles = triton.cdiv(vocab_size, TILES.logits)
    summaries = outputs[0].new_empty(rows, tiles, 3)
    pointers = map(address, (logits, offsets, targets, summaries))
    shared = (*pointers, logits.stride(-1), tiles, scale)
    with stream_of(logits.device) as stream:
        kernels.weigh.launch(rows * tiles, stream, *shared, vocab_size)
        kernels.conclude.launch(rows, stream, *shared, *map(address, outputs))


def write_gradient(
    logits: torch.Tensor, scale: float, gradient: torch.Tensor, *by_row: torch.Tensor
) -> None:
    """`gradient` is contiguous, in the shape and type of `logits`. `by_row` is contiguous too.

    It is the offsets, the targets, the softmaxes, and the loss's derivatives by the two results.
    """
    rows, vocab_size = len(by_row[0]), logits.shape[-1]
    aligned = is_aligned(logits) and is_aligned(gradient)
    kernel = variant(logits.dtype, aligned, TILES, logits.device.index).differentiate
    tiles = triton.cdiv(vocab_size, TILES.logits)
    pointers = map(address, (logits, gradient, *by_row))
    with stream_of(logits.device) as stream:
        kernel.launch(rows * tiles, stream, *pointers, logits.stride(-1), tiles, scale, vocab_size)


@functools.cache
def variant(dtype: torch.dtype, aligned: bool, tiles: Tiles, device_index: int | None) -> Variant:
    """A loaded kernel belongs to one device."""
    arguments, constants = signature(dtype, aligned, tiles)
    by_row = ("logprobs", "entropy", "softmaxes", "by_logprob", "by_entropy")
    arguments |= dict.fromkeys(by_row, Argument("*fp32"))
    arguments |= {"gradient": arguments["logits"], "scale": Argument("fp32")}
    return Variant(
        Kernel(weigh, arguments, constants, warps=4),
        Kernel(conclude, arguments, constants, warps=1),
        Kernel(differentiate, arguments, constants, warps=8),
    )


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
        best = tl.max(scores)
        powers = (scores - tl.where(best > -INF, best, 0.0)) * scale
        weights = tl.exp2(powers)
        summary = summaries + 3 * program.to(tl.int64)
        tl.store(summary, best)
        tl.store(summary + 1, tl.sum(weights))
        tl.store(summary + 2, tl.sum(weights * tl.maximum(powers, _LEAST_POWER)))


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
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row, [SUMMARIES] tiles at a time.

    `logprobs` and `entropy` point to float32 [rows], and `softmaxes` to float32 [rows, 3].
    """
    follow_previous_launch(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    # An ignored row counts as a certain token, which makes both results 0.
    top, total, mean_gap, gap = 0.0, 1.0, 0.0, 0.0
    if target >= 0:
        lanes = tl.arange(0, SUMMARIES)
        triples = summaries + 3 * (row * tiles + lanes)
        top = best_of_tiles(triples, tiles, 3, SUMMARIES)

        totals = tl.zeros((SUMMARIES,), tl.float32)
        moments = tl.zeros((SUMMARIES,), tl.float32)
        for first in range(0, tiles, SUMMARIES):
            live = first + lanes < tiles
            shift = (tl.load(triples + 3 * first, mask=live, other=-INF) - top) * scale
            mass = tl.load(triples + 3 * first + 1, mask=live, other=0.0)
            moment = tl.load(triples + 3 * first + 2, mask=live, other=0.0)
            totals += mass * tl.exp2(shift)
            moments += (moment + mass * tl.maximum(shift, _LEAST_POWER)) * tl.exp2(shift)
        total = tl.sum(totals)
        mean_gap = _LN_2 * tl.sum(moments) / total
        chosen = tl.load(logits + tl.load(offsets + row) + target * column_stride).to(tl.float32)
        gap = (chosen - top) * (scale * _LN_2)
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
        per_power = tl.div_rn(of_entropy * -_LN_2, total)
        scores = load_tile(
            logits, offsets + row, first, column_stride, vocab_size, ALIGNMENT, LOGITS
        )
        powers = tl.maximum((scores - top) * scale, _LEAST_POWER)
        values = tl.exp2(powers) * (per_power * powers + constant)
        values = tl.where(lanes == target - first, values + of_logprob, values)
        # Last, as a tiny temperature would make the terms infinite where their sum is 0.
        values *= scale * _LN_2
    places = gradient + tl.multiple_of(row * vocab_size + first, ALIGNMENT) + lanes
    # A mask would split the wide stores, so only a row's last tile has one.
    if first + LOGITS <= vocab_size:
        tl.store(places, values)
    else:
        tl.store(places, values, mask=lanes < vocab_size - first)
