"""The scratch memory through which the launches of one step talk, and how scores are read.

Each row of logits has:

    plan                      the row's header and what `prepare` adds, then the later launches'
                              findings, all 8 bytes wide
    allowed, edited, rank     for each word: two bit sets, and the edits before the word
    best, mass                for each word: its best score, and its weight relative to that
    listed                    words that a program is going to read again
    scores                    for each edited token, in order of id
    lists                     counts and scores in `prepare`, then keys: see `sizes.scratch_sizes`

An edited token has a bias, is in the window of a penalty or of DRY, or lies in a last word that the
vocabulary does not fill. Its score is in the short list, as -inf if it is masked, so the logits are
only ever read in whole words.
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
PLAN_FIELDS = tl.constexpr(64)

_PLAN = (*FIELD, "state_row", "verdict", "forced", "edits", "is_short")
if len(_PLAN) > PLAN_FIELDS.value:
    raise ImportError(f"a plan has {len(_PLAN)} fields: raise PLAN_FIELDS to a power of two")
# No launch stores to a field that it loads, which would take a barrier.
_FINDINGS = (
    *("outcome", "token", "top", "edge", "total", "floor", "ceiling", "target", "whole"),
    *("pivot", "top_lift", "rest_lift"),
)
_FIELD = {
    **{name: index for index, name in enumerate(_PLAN)},
    **{name: index for index, name in enumerate(_FINDINGS, PLAN_FIELDS.value)},
}
HEAD_SIZE = tl.constexpr(4 * PLAN_FIELDS.value)  # in int32 units
BY_WORD = tl.constexpr(6)

# A verdict or an outcome is one of these, or the code of a failure.
DRAW = tl.constexpr(0)
SKIP = tl.constexpr(-1)
FORCED = tl.constexpr(-2)
WIDE = tl.constexpr(-3)  # Left to `split` and `finish_wide`.


class RowScratch(NamedTuple):
    """Scalars, and pointers to one row's logits and to its parts of the scratch memory."""

    logits: tl.tensor
    column_stride: tl.tensor
    vocab_size: tl.tensor
    words: tl.tensor
    word_room: tl.tensor  # words, padded so that the summaries load as whole vectors
    plan: tl.tensor  # int64
    has_edits: tl.tensor
    allowed: tl.tensor  # This and the next five are [word_room].
    edited: tl.tensor
    rank: tl.tensor
    best: tl.tensor
    mass: tl.tensor
    listed: tl.tensor
    edit_room: tl.tensor
    scores: tl.tensor  # [edit_room]
    lists: tl.tensor  # int64


@triton.constexpr_function
def field(name: str) -> int:
    return _FIELD[name]


@triton.constexpr_function
def failure(name: str) -> int:
    return int(Status[name])


@triton.jit
def open_row(
    batch: tl.tuple, index: tl.tensor, ALIGNED: tl.constexpr, PLANNED: tl.constexpr = True
) -> RowScratch:
    """The scalars and pointers of one row. `batch` is the first argument of every kernel."""
    logits, row_stride, column_stride, vocab_size, workspace, row_size, word_room, edit_room = batch
    wide_index = index.to(tl.int64)
    start = workspace + wide_index * row_size
    plan = start.to(tl.pointer_type(tl.int64))
    by_word = start + HEAD_SIZE
    by_edit = by_word + BY_WORD * word_room
    return RowScratch(
        logits + wide_index * row_stride,
        1 if ALIGNED else column_stride.to(tl.int64),
        vocab_size,
        (vocab_size + WORD - 1) // WORD,
        word_room,
        plan,
        int_field(plan, "edits") > 0 if PLANNED else False,
        by_word,
        by_word + word_room,
        by_word + 2 * word_room,
        (by_word + 3 * word_room).to(tl.pointer_type(tl.float32)),
        (by_word + 4 * word_room).to(tl.pointer_type(tl.float32)),
        by_word + 5 * word_room,
        edit_room,
        by_edit.to(tl.pointer_type(tl.float32)),
        (by_edit + edit_room).to(tl.pointer_type(tl.int64)),
    )


@triton.jit
def long_field(plan: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One field of a plan or a header, as an int64 scalar."""
    return tl.load(plan + field(NAME))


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
    allowed = tl.load(row.allowed + words, mask=live, other=0)
    edited = tl.load(row.edited + words, mask=live & row.has_edits, other=0)[:, None]
    rank = tl.load(row.rank + words, mask=live & row.has_edits, other=0)[:, None]
    scores = masked_logits(row, words, live, allowed)
    if row.has_edits:
        lanes = tl.arange(0, WORD)[None, :]
        places = rank + bits_below(edited, lanes)
        scores = tl.load(row.scores + places, mask=has_bit(edited, lanes), other=scores)
    return scores


@triton.jit
def token_scores(row: RowScratch, tokens: tl.tensor) -> tl.tensor:
    """[n] tokens -> their float32 [n] scores, with -inf for masked ones and past the vocabulary."""
    live, words, lanes = tokens < row.vocab_size, tokens >> 5, tokens & 31
    logits = load_logits(row, tokens, live)
    scores = tl.where(
        has_bit(tl.load(row.allowed + words, mask=live, other=0), lanes), logits, -INF
    )
    if row.has_edits:
        edited = tl.load(row.edited + words, mask=live, other=0)
        places = tl.load(row.rank + words, mask=live, other=0) + bits_below(edited, lanes)
        scores = tl.load(row.scores + places, mask=has_bit(edited, lanes), other=scores)
    return scores


@triton.jit
def edit_places(row: RowScratch, tokens: tl.tensor, live: tl.tensor) -> tl.tuple:
    """For `prepare`: [n] tokens -> their places in the lists, and which are allowed and edited."""
    words, lanes = tokens >> 5, tokens & 31
    allowed = tl.load(row.allowed + words, mask=live, other=0, cache_modifier=".cg")
    edited = tl.load(row.edited + words, mask=live, other=0, cache_modifier=".cg")
    rank = tl.load(row.rank + words, mask=live, other=0)
    return rank + bits_below(edited, lanes), has_bit(allowed, lanes), has_bit(edited, lanes)


@triton.jit
def best_scores(row: RowScratch, words: tl.tensor) -> tl.tensor:
    """Words of any shape -> their best scores, in that shape."""
    return tl.load(row.best + words, mask=words < row.word_room, other=-INF)


@triton.jit
def listed_words(
    row: RowScratch, count: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[BLOCK] of the `count` listed words, from `start` on, and their [BLOCK, 32] scores."""
    places = start + tl.arange(0, BLOCK)
    words = tl.load(row.listed + places, mask=places < count, other=0)
    return words, word_scores(row, words, places < count)


@triton.jit
def dealt_words(row: RowScratch, start: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """The words from `start` on as [cards, hands], a hand for each thread.

    Dealing parts neighbours, which matters because real vocabularies put likely tokens together.
    """
    HANDS: tl.constexpr = TILES.short_list
    # This adds 0. Knowing the alignment, the compiler would spread each hand over several threads.
    start += tl.minimum(row.words, 0)
    return (
        start + tl.arange(0, TILES.words // HANDS)[:, None] * HANDS + tl.arange(0, HANDS)[None, :]
    )


@triton.jit
def list_words(row: RowScratch, count: tl.tensor, start: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Adds the words dealt from `start` whose [cards, hands] flags are set to `row.listed`.

    Returns its new length. Few are chosen, so each thread takes its own in turn.
    """
    HANDS: tl.constexpr = chosen.shape[1]
    bits = tl.sum(chosen.to(tl.int32) << tl.arange(0, chosen.shape[0])[:, None], 0)
    sizes = count_bits(bits)
    places = count + tl.cumsum(sizes, 0) - sizes
    for turn in range(tl.max(sizes)):
        lowest = bits & -bits
        words = start + count_bits(lowest - 1) * HANDS + tl.arange(0, HANDS)
        tl.store(row.listed + places + turn, words, mask=bits != 0)
        bits ^= lowest
    return count + tl.sum(sizes)
