"""The scratch memory through which the launches of one step talk, and how scores are read.

Each row of logits has, in int32 units:

    plan                      the row's header, then the fields below, all 8 bytes wide
    allowed, edited, rank     for each word: two bit sets, and the edits before the word
    best, mass                for each word: its best score, and its weight relative to that
    tokens, scores,           for each edited token, in order of id
    counts, biases

An edited token has a bias or a penalty, or lies in a last word that the vocabulary does not fill.
Its score is in the short list, as -inf if it is masked, so the logits are only ever read in whole
words. A row with no edits leaves `edited` and `rank` unwritten.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast import _rows

WORD = tl.constexpr(_rows.WORD)
INF = tl.constexpr(float("inf"))
HEADER_FIELDS = tl.constexpr(len(_rows.FIELD))
PLAN_FIELDS = tl.constexpr(32)

_PLAN_ONLY = ("state_row", "verdict", "token", "edits", "edge", "top", "total")
_FIELD = {name: index for index, name in enumerate((*_rows.FIELD, *_PLAN_ONLY))}

# A verdict is one of these, or the code of a failure.
DRAW = tl.constexpr(0)
SKIP = tl.constexpr(-1)
FORCED = tl.constexpr(-2)


class Row(NamedTuple):
    logits: tl.tensor
    column_stride: tl.tensor  # int1 on aligned rows: a `noinline` function sees types, not values
    vocab_size: tl.tensor
    words: tl.tensor
    word_room: tl.tensor  # words, padded so that the summaries load as whole vectors
    plan: tl.tensor
    allowed: tl.tensor
    edited: tl.tensor
    rank: tl.tensor
    best: tl.tensor
    mass: tl.tensor
    tokens: tl.tensor
    scores: tl.tensor
    counts: tl.tensor
    biases: tl.tensor


@triton.constexpr_function
def field(name: str) -> int:
    return _FIELD[name]


@triton.constexpr_function
def failure(name: str) -> int:
    return int(_rows.Failure[name])


def row_size(word_room: int, edit_room: int) -> int:
    return 2 * int(PLAN_FIELDS.value) + 5 * word_room + 4 * edit_room


@triton.jit
def open_row(batch: tl.tuple, index: tl.tensor, ALIGNED: tl.constexpr) -> Row:
    """`batch` is the first argument of every kernel."""
    logits, row_stride, column_stride, vocab_size, workspace, word_room, edit_room = batch
    wide_index = index.to(tl.int64)
    start = workspace + wide_index * (5 * word_room + 4 * edit_room + 2 * PLAN_FIELDS)
    by_word = start + 2 * PLAN_FIELDS
    # Off by one on purpose: aligned, these lists would be loaded as vectors, in a layout that
    # every gather and atomic operation beside them would then have to convert.
    by_edit = by_word + 5 * word_room + 1
    return Row(
        logits + wide_index * row_stride,
        tl.full((), 1, tl.int1) if ALIGNED else column_stride.to(tl.int64),
        vocab_size,
        (vocab_size + WORD - 1) // WORD,
        word_room,
        start.to(tl.pointer_type(tl.int64)),
        by_word,
        by_word + word_room,
        by_word + 2 * word_room,
        (by_word + 3 * word_room).to(tl.pointer_type(tl.float32)),
        (by_word + 4 * word_room).to(tl.pointer_type(tl.float32)),
        by_edit,
        (by_edit + edit_room).to(tl.pointer_type(tl.float32)),
        by_edit + 2 * edit_room,
        (by_edit + 3 * edit_room).to(tl.pointer_type(tl.float32)),
    )


@triton.jit
def int_field(plan: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(plan + field(NAME)).to(tl.int32)


@triton.jit
def double_field(plan: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(plan + field(NAME)).to(tl.float64, bitcast=True)


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    """Written out for the interpreter. The compiler knows the idiom and emits one instruction."""
    bits = word.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return ((bits * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def bits_below(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return count_bits(word & ~(-1 << lane))


@triton.jit
def has_bit(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    # A thread's lanes come in fours, so the second shift is a constant and costs no register.
    return ((word >> (lane & 28)) & (1 << (lane & 3))) != 0


@triton.jit
def load_logits(row: Row, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    offsets = tokens if row.column_stride.dtype == tl.int1 else tokens * row.column_stride
    raw = tl.load(row.logits + offsets, mask=live, other=0.0)
    if raw.dtype == tl.bfloat16:
        # The interpreter's own conversion mistakes subnormals.
        bits = raw.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        raw = bits.to(tl.float32, bitcast=True)
    return raw.to(tl.float32)


@triton.jit
def masked_logits(
    row: Row, words: tl.tensor, live: tl.tensor, bits: tl.tensor, PIECE: tl.constexpr
) -> tl.tensor:
    """The float32 [n, 32] logits of n words, with -inf where a word's bit is not set."""
    whole = live & (words < row.vocab_size // WORD)
    logits = _load_runs(row, words * WORD, whole, WORD, PIECE)
    return tl.where(has_bit(bits[:, None], tl.arange(0, WORD)[None, :]), logits, -INF)


@triton.jit
def _load_runs(
    row: Row, firsts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """Pieces of 16 bytes, joined, leave each run in one thread, so that its sums need no other."""
    if WIDTH * row.logits.dtype.element_ty.primitive_bitwidth <= PIECE * 8:
        runs = load_logits(row, firsts[:, None] + tl.arange(0, WIDTH)[None, :], live[:, None])
    else:
        left = _load_runs(row, firsts, live, WIDTH // 2, PIECE)
        right = _load_runs(row, firsts + WIDTH // 2, live, WIDTH // 2, PIECE)
        runs = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (firsts.shape[0], WIDTH))
    return runs


@triton.jit
def token_scores(row: Row, tokens: tl.tensor) -> tl.tensor:
    """The scores of any tokens, with -inf for those that are masked or past the vocabulary."""
    words, lanes, live = tokens >> 5, tokens & 31, tokens < row.vocab_size
    allowed = tl.load(row.allowed + words, mask=live, other=0)
    has_edits = int_field(row.plan, "edits") > 0
    edited = tl.load(row.edited + words, mask=live & has_edits, other=0)
    rank = tl.load(row.rank + words, mask=live & has_edits, other=0)
    scores = tl.where(has_bit(allowed, lanes), load_logits(row, tokens, live), -INF)
    return tl.load(row.scores + rank + bits_below(edited, lanes), has_bit(edited, lanes), scores)
