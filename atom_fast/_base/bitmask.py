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


def unpack_bits(words: Words, count: int | None = None) -> NDArray[np.bool_]:
    """One flag per token. With `count`, tokens past the words' end are False."""
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(np.bool_)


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
