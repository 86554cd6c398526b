"""What a sampler's row looks like in memory: the contract between its backends.

csrc/sampling/rows.h mirrors this file.
"""

import enum

import numpy as np

WORD = 32  # Tokens in a bitmask word, which is also the unit of the two-level draw.


class Failure(enum.IntEnum):
    """The codes in `Sampler.status`. Users see and store them, so the numbers stay."""

    NONE = 0
    NO_ALLOWED_TOKEN = 1
    NOT_FINITE = 2
    HISTORY_FULL = 3
    BAD_TOKEN = 4
    REPEATED_SLOT = 5
    BAD_SLOT = 6


# A row's header. Every field is 8 bytes wide, so a table of headers is an int64 tensor too.
# Parameters are float32 values widened; a stage that is off holds the value noted.
HEADER = np.dtype(
    [
        ("length", "i8"),  # tokens in the history
        ("step", "i8"),
        ("seed", "u8"),
        ("stream", "i8"),
        ("repetition_penalty", "f8"),
        ("frequency_penalty", "f8"),
        ("presence_penalty", "f8"),
        ("penalty_window", "i8"),  # history tokens that the penalties see; off: 0
        ("ban_window", "i8"),
        ("no_repeat_ngram", "i8"),
        ("min_tokens", "i8"),
        ("has_permitted", "i8"),  # whether the row's fixed mask forbids anything
        ("top_k", "i8"),  # off: 0; a greedy row has 1
        ("scale", "f8"),  # a token's weight is 2 ** ((score - best) * scale)
        ("nucleus", "f8"),  # top_p less its slack; off: 1
        ("min_gap", "f8"),  # min_p keeps score >= best + min_gap, added in double; off: -inf
        # A row's entries are int32 pairs in four runs, which end at these indices.
        ("bias_end", "i8"),  # (token, the bits of a finite float32 bias), by token
        ("forced_end", "i8"),  # (step, token), by step
        ("stop_end", "i8"),  # (token, 0)
        ("bad_words_end", "i8"),  # (token, the word's length on its last token and else 0)
        ("longest_bad_word", "i8"),
    ]
)
FIELD = {name: index for index, name in enumerate(HEADER.names or ())}


def words_for(vocab_size: int) -> int:
    return -(-vocab_size // WORD)
