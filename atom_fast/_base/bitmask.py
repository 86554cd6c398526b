"""Sets of tokens as int32 words: token t is bit t % 32 of word t // 32."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

WORD = 32  # Also the unit of the sampler's two-level draw.

Words = NDArray[np.int32]


def words_for(vocab_size: int) -> int:
    return -(-vocab_size // WORD)


def pack_bits(flags: ArrayLike) -> Words:
    """One flag per token, as words. Spare bits of the last word are 0."""
    packed = np.packbits(np.asarray(flags, np.bool_), bitorder="little")
    words = np.zeros(words_for(8 * len(packed)), np.int32)
    words.view(np.uint8)[: len(packed)] = packed
    return words


def pack_ranges(ranges: NDArray[np.int64], vocab_size: int) -> Words:
    """The tokens of inclusive `[n, 2]` ranges, which may overlap. It never expands them."""
    firsts, ends = np.sort(ranges[:, 0]), np.sort(ranges[:, 1]) + 1
    # Sorted apart, the two still cover the same tokens. Then trim each range to follow the last.
    firsts[1:] = np.maximum(firsts[1:], ends[:-1])
    edges = np.concatenate([firsts, ends])
    # An edge flips every bit from its own on: the rest of its word, then all later words.
    words = np.zeros(words_for(vocab_size) + 1, np.int32)
    np.bitwise_xor.at(words, edges // WORD, (-1 << edges % WORD).astype(np.int32))
    words[1:] ^= np.bitwise_xor.accumulate(words[:-1] >> WORD - 1)
    return words[:-1]


def unpack_bits(words: Words, count: int | None = None) -> NDArray[np.bool_]:
    """One flag per token. With `count`, tokens past the words' end are False."""
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(np.bool_)


def set_places(words: Words) -> NDArray[np.intp]:
    """The tokens whose bits are set, in order. Only the words that have any are unpacked."""
    used = np.flatnonzero(words)
    places = np.flatnonzero(unpack_bits(words[used]))
    return used[places // WORD] * WORD + places % WORD


def set_bits(words: Words, tokens: Iterable[int]) -> None:
    unsigned = words.view(np.uint32)
    for token in tokens:
        unsigned[token // WORD] |= 1 << token % WORD


def clear_bits(words: Words, tokens: Iterable[int]) -> None:
    """Tokens outside the words have no bit to clear."""
    unsigned = words.view(np.uint32)
    for token in tokens:
        if 0 <= token < WORD * len(words):
            unsigned[token // WORD] &= 0xFFFFFFFF ^ 1 << token % WORD
