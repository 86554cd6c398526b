"""Well-formed UTF-8 as an automaton over bytes, for a sampler that writes it a byte at a time."""

import numpy as np
from numpy.typing import NDArray

# States 0 to 3 are the number of bytes that the character lacks. The others follow the four leads
# whose second byte has a narrower range, to rule out overlong forms, surrogates and U+110000 on.
_AFTER_E0, _AFTER_ED, _AFTER_F0, _AFTER_F4 = 4, 5, 6, 7
MISSING_BYTES = (0, 1, 2, 3, 2, 2, 3, 3)

# State, first byte, last byte, next state. A state's rules come before those that lead to it.
_RULES = (
    (1, 0x80, 0xBF, 0),
    (2, 0x80, 0xBF, 1),
    (3, 0x80, 0xBF, 2),
    (_AFTER_E0, 0xA0, 0xBF, 1),
    (_AFTER_ED, 0x80, 0x9F, 1),
    (_AFTER_F0, 0x90, 0xBF, 2),
    (_AFTER_F4, 0x80, 0x8F, 2),
    (0, 0x00, 0x7F, 0),
    (0, 0xC2, 0xDF, 1),
    (0, 0xE0, 0xE0, _AFTER_E0),
    (0, 0xE1, 0xEC, 2),
    (0, 0xED, 0xED, _AFTER_ED),
    (0, 0xEE, 0xEF, 2),
    (0, 0xF0, 0xF0, _AFTER_F0),
    (0, 0xF1, 0xF3, 3),
    (0, 0xF4, 0xF4, _AFTER_F4),
)
_NEXT = [
    {
        byte: to
        for source, first, last, to in _RULES
        if source == state
        for byte in range(first, last + 1)
    }
    for state in range(len(MISSING_BYTES))
]


def automaton(permitted: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
    """By state and byte: whether the byte may come, and the state after it.

    A byte may not come if `permitted` bytes cannot complete its character.
    """
    allowed = np.zeros((len(_NEXT), 256), np.bool_)
    moves = np.zeros(allowed.shape, np.uint8)
    for state, first, last, to in _RULES:
        span = slice(first, last + 1)
        allowed[state, span] = permitted[span] & (to == 0 or allowed[to].any())
        moves[state, span] = to
    return allowed, moves


def unfinished_character(data: bytes) -> tuple[bytes, int]:
    """The end of `data` that starts a character and does not complete it, and the state there."""
    state = size = 0
    if data and data[-1] >= 0x80:
        for byte in data[-3:]:
            if state and byte in _NEXT[state]:
                state, size = _NEXT[state][byte], size + 1
            else:
                state, size = _NEXT[0].get(byte, 0), 1
    return (data[-size:], state) if state else (b"", 0)
