"""Merging and counting phrases of ids, by trying every phrase at every position."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def merge_phrases(
    ids: Iterable[int], phrases: Iterable[Iterable[int]], new_ids: Iterable[int]
) -> NDArray[np.int64]:
    """From left to right, the longest phrase at a position gives way to its new id."""
    text = _integers(ids)
    rules = list(zip(_phrases(phrases), _integers(new_ids), strict=True))
    rules.sort(key=lambda rule: -len(rule[0]))  # Stable, so the first listed wins among equals.
    merged, position = [], 0
    while position < len(text):
        for phrase, new_id in rules:
            if text[position : position + len(phrase)] == phrase:
                merged.append(new_id)
                position += len(phrase)
                break
        else:
            merged.append(text[position])
            position += 1
    return np.array(merged, np.int64)


def count_phrases(ids: Iterable[int], phrases: Iterable[Iterable[int]]) -> NDArray[np.int64]:
    """For each phrase, the number of positions at which it starts."""
    text = _integers(ids)
    counts = [
        sum(text[start : start + len(phrase)] == phrase for start in range(len(text)))
        for phrase in _phrases(phrases)
    ]
    return np.array(counts, np.int64)


def _integers(ids: Iterable[int]) -> list[int]:
    return [int(each) for each in ids]


def _phrases(phrases: Iterable[Iterable[int]]) -> list[list[int]]:
    lists = [_integers(phrase) for phrase in phrases]
    if [] in lists:
        raise ValueError(f"phrases[{lists.index([])}] is empty")
    return lists
