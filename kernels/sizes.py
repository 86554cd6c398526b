"""How much the sampler's programs handle at once, and the scratch memory that this takes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton

from atom_fast._base.bitmask import WORD, words_for
from atom_fast.kernels.split import STRETCH, TALLIES
from atom_fast.kernels.workspace import BY_WORD, HEAD_SIZE

ROOM_MULTIPLE = 32


@dataclass(frozen=True)
class Tiles:
    """Powers of two, but for `part_keys` and `deviations`. No result depends on these."""

    history: int = 1024  # prepare: tokens of the history, or entries
    bit_words: int = 4096  # prepare: words of the bit sets
    scan_words: int = 128  # scan: words of logits
    words: int = 4096  # summaries of words, and the most tokens in a bracket's sample
    runners: int = 1024  # words in the race of a row with no filter, or tokens of that sample
    visit: int = 64  # words whose logits are read again
    short_list: int = 256  # hands, and keys that are all compared with each other
    rivals: int = 16  # of those keys, how many at a time
    parts: int = 16  # split: programs per row
    part_words: int = 256  # split: summaries of words
    part_keys: int = 960  # room in a part's list, while the sample has a token of every word
    columns: int = 8  # finish_wide: keys from each part's list that are measured against pivots
    deviations: float = 4.0  # a bracket's margin
    prepare_warps: int = 8
    scan_warps: int = 4
    finish_warps: int = 8
    split_warps: int = 8

    def __post_init__(self) -> None:
        if not WORD <= self.short_list <= min(self.words, 512):
            raise ValueError(f"short_list must be {WORD} to 512, and no more than words")
        if self.words > WORD * self.short_list:
            raise ValueError(f"words must be at most {WORD} times short_list")

    @property
    def short_top_k(self) -> int:
        """The largest k that `finish` handles. Shortening a list then drops a quarter of it."""
        return self.short_list * 3 // 4

    @property
    def candidates(self) -> int:
        """Room in the shortlist of a top-k row: a tile of words may come on top of a full one."""
        return self.short_list + self.visit * WORD


class Sizes(NamedTuple):
    row: int  # all of one row's scratch, in int32 units
    word_room: int
    edit_room: int
    part_room: int  # keys


@functools.lru_cache(maxsize=64)
def scratch_sizes(vocab_size: int, mentions: int, tiles: Tiles) -> Sizes:
    """`mentions` is the room in a row's history and entries together."""
    words = words_for(vocab_size)
    word_room = _round_up(words)
    edit_room = _round_up(min(mentions + WORD, vocab_size))
    # A bracket's width goes with the sample's spacing. Twice a part's tokens leaves a spare half.
    spacing = triton.next_power_of_2(triton.cdiv(words, tiles.words))
    part_words = triton.cdiv(words, STRETCH.value * tiles.parts) * STRETCH.value
    part_room = min(tiles.part_keys * spacing, 2 * part_words * WORD)
    # In int64 units, `lists` takes one of these at a time.
    lists = max(
        edit_room * 3 // 2,  # prepare: a count, a score and a repeat for each edit
        2 * tiles.candidates,  # finish: a shortlist
        2 * tiles.short_list + min(word_room, tiles.words) // 2,  # a bracket's pivots and sample
        2 * tiles.short_list + tiles.parts * (TALLIES.value + part_room),  # a wide row's parts
    )
    row = HEAD_SIZE.value + BY_WORD.value * word_room + edit_room + _round_up(2 * lists)
    return Sizes(row, word_room, edit_room, part_room)


def _round_up(value: int) -> int:
    return -(-value // ROOM_MULTIPLE) * ROOM_MULTIPLE
