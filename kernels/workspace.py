"""The scratch memory through which the launches of one step talk, and how scores are read.

Each row of logits has, in int32 units:

    plan                      the row's header, then the fields below, all 8 bytes wide
    allowed, edited, rank     for each word: two bit sets, and the edits before the word
    best, mass                for each word: its best score, and its weight relative to that
    scores                    for each edited token, in order of id
    lists                     what a launch keeps for itself

An edited token has a bias or a penalty, or lies in a last word that the vocabulary does not fill.
Its score is in the short list, as -inf if it is masked, so the logits are only ever read in whole
words.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast._base import bitmask
from atom_fast._base.errors import Status
from atom_fast._contract.layout import FIELD

WORD = tl.constexpr(bitmask.WORD)
INF = tl.constexpr(float("inf"))
HEADER_FIELDS = tl.constexpr(len(FIELD))
PLAN_FIELDS = tl.constexpr(32)

_PLAN_ONLY = ("state_row", "verdict", "token", "edits", "edge", "top", "total")
_FIELD = {name: index for index, name in enumerate((*FIELD, *_PLAN_ONLY))}
if len(_FIELD) > PLAN_FIELDS.value:
    raise ImportError(f"a plan has {len(_FIELD)} fields: raise PLAN_FIELDS to a power of two")

# A verdict is one of these, or the code of a failure.
DRAW = tl.constexpr(0)
SKIP = tl.constexpr(-1)
FORCED = tl.constexpr(-2)


class RowScratch(NamedTuple):
    """Scalars, and pointers to one row's logits and to its parts of the scratch memory."""

    logits: tl.tensor
    column_stride: tl.tensor
    vocab_size: tl.tensor
    words: tl.tensor
    word_room: tl.tensor  # words, padded so that the summaries load as whole vectors
    plan: tl.tensor  # int64 [PLAN_FIELDS]
    allowed: tl.tensor  # This and the next four are [word_room].
    edited: tl.tensor
    rank: tl.tensor
    best: tl.tensor
    mass: tl.tensor
    edit_room: tl.tensor
    scores: tl.tensor  # [edit_room]
    lists: tl.tensor


@triton.constexpr_function
def field(name: str) -> int:
    return _FIELD[name]


@triton.constexpr_function
def failure(name: str) -> int:
    return int(Status[name])


def row_size(word_room: int, edit_room: int) -> int:
    return 2 * int(PLAN_FIELDS.value) + 5 * word_room + 3 * edit_room


@triton.jit
def open_row(batch: tl.tuple, index: tl.tensor, ALIGNED: tl.constexpr) -> RowScratch:
    """The scalars and pointers of one row. `batch` is the first argument of every kernel."""
    logits, row_stride, column_stride, vocab_size, workspace, word_room, edit_room = batch
    wide_index = index.to(tl.int64)
    start = workspace + wide_index * (5 * word_room + 3 * edit_room + 2 * PLAN_FIELDS)
    by_word = start + 2 * PLAN_FIELDS
    by_edit = by_word + 5 * word_room
    return RowScratch(
        logits + wide_index * row_stride,
        1 if ALIGNED else column_stride.to(tl.int64),
        vocab_size,
        (vocab_size + WORD - 1) // WORD,
        word_room,
        start.to(tl.pointer_type(tl.int64)),
        by_word,
        by_word + word_room,
        by_word + 2 * word_room,
        (by_word + 3 * word_room).to(tl.pointer_type(tl.float32)),
        (by_word + 4 * word_room).to(tl.pointer_type(tl.float32)),
        edit_room,
        by_edit.to(tl.pointer_type(tl.float32)),
        (by_edit + edit_room).to(tl.pointer_type(tl.int64)),
    )


@triton.jit
def int_field(plan: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One field of a plan or a header, as an int32 scalar."""
    return tl.load(plan + field(NAME)).to(tl.int32)


@triton.jit
def double_field(plan: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One field of a plan or a header, as a float64 scalar."""
    return tl.load(plan + field(NAME)).to(tl.float64, bitcast=True)


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    """int32 words of any shape -> their set bits.

    Written out for the interpreter. The compiler knows the idiom and emits one instruction.
    """
    bits = word.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return ((bits * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def bits_below(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """How many bits of `word` lie below bit `lane`. The two are broadcast to one shape."""
    return count_bits(word << 1 << (~lane & 28) << (~lane & 3))


@triton.jit
def has_bit(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Whether bit `lane` of `word` is set. The two are broadcast to one shape."""
    # A thread's lanes come in fours, so the second shift is a constant and costs no register.
    return ((word >> (lane & 28)) & (1 << (lane & 3))) != 0


@triton.jit
def load_logits(row: RowScratch, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Tokens of any shape -> their float32 logits, and 0 where `live` is false."""
    raw = tl.load(row.logits + tokens * row.column_stride, mask=live, other=0.0)
    if raw.dtype == tl.bfloat16:
        # The interpreter's own conversion mistakes subnormals.
        bits = raw.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        raw = bits.to(tl.float32, bitcast=True)
    return raw.to(tl.float32)


@triton.jit
def masked_logits(row: RowScratch, words: tl.tensor, live: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """[n] words and their [n] bit sets -> float32 [n, 32] logits, -inf where a bit is not set."""
    lanes = tl.arange(0, WORD)[None, :]
    whole = live & (words < row.vocab_size // WORD)
    logits = load_logits(row, words[:, None] * WORD + lanes, whole[:, None])
    return tl.where(has_bit(bits[:, None], lanes), logits, -INF)


@triton.jit
def word_scores(row: RowScratch, words: tl.tensor, live: tl.tensor) -> tl.tensor:
    """[n] words -> their float32 [n, 32] scores, with -inf for masked tokens and idle words."""
    edits = int_field(row.plan, "edits")
    allowed = tl.load(row.allowed + words, mask=live, other=0)
    edited = tl.load(row.edited + words, mask=live, other=0)[:, None]
    rank = tl.load(row.rank + words, mask=live & (edits > 0), other=0)[:, None]
    scores = masked_logits(row, words, live, allowed)
    if edits > 0:
        lanes = tl.arange(0, WORD)[None, :]
        places = rank + bits_below(edited, lanes)
        scores = tl.load(row.scores + places, mask=has_bit(edited, lanes), other=scores)
    return scores
