"""Merging and counting 100 phrases in GPT-2's ids of English, beside Python and NumPy."""

import functools
import re
from collections import Counter

import numpy as np
import pytest

from atom_fast import count_phrases, merge_phrases
from benchmarks import texts
from benchmarks.gpt2 import gpt2_encoding
from benchmarks.harness import at_least, measure

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=3)

MILLION = 1_000_000
NEW_IDS = list(range(50_257, 50_357))
SCAN_BLOCK = 2**18


@functools.cache
def english() -> tuple[str, np.ndarray]:
    text = texts.text("english", 6 * MILLION).decode(errors="ignore")
    return text, np.array(gpt2_encoding().encode_ordinary(text), np.uint16)


@functools.cache
def commonest(kind: str) -> list[list[int]]:
    """Words of several pieces, as one would add to a vocabulary, or pairs, which match far more."""
    text, ids = english()
    if kind == "pairs":
        pairs = Counter(zip(ids[:-1].tolist(), ids[1:].tolist(), strict=True))
        return [list(pair) for pair, _ in pairs.most_common(100)]
    words = Counter(re.findall(r" [A-Za-z]+", text)).most_common()
    pieces = (gpt2_encoding().encode_ordinary(word) for word, _ in words)
    return [each for each in pieces if len(each) > 1][:100]


def by_first_id(phrases: list[list[int]]) -> dict[int, list[tuple[list[int], int, int]]]:
    table = {}
    for phrase, new_id in sorted(zip(phrases, NEW_IDS, strict=True), key=lambda r: -len(r[0])):
        table.setdefault(phrase[0], []).append((phrase, len(phrase), new_id))
    return table


def python_merge(ids: list[int], table: dict[int, list[tuple[list[int], int, int]]]) -> list[int]:
    """Copies the stretches between matches as slices, so most ids cost one look-up."""
    merged, done = [], 0
    for position, first in enumerate(ids):
        if first in table and position >= done:
            for phrase, length, new_id in table[first]:
                if ids[position : position + length] == phrase:
                    merged += ids[done:position]
                    merged.append(new_id)
                    done = position + length
                    break
    merged += ids[done:]
    return merged


def numpy_count(ids: np.ndarray, phrases: list[list[int]]) -> list[int]:
    """Narrows the places of each phrase's first id. Blocks keep the comparison in the cache."""
    counts = []
    for first, *rest in phrases:
        count, heads = 0, ids[: len(ids) - len(rest)]
        for start in range(0, len(heads), SCAN_BLOCK):
            places = np.flatnonzero(heads[start : start + SCAN_BLOCK] == first)
            for offset, wanted in enumerate(rest, start + 1):
                places = places[ids[offset:][places] == wanted]
            count += len(places)
        counts.append(count)
    return counts


@pytest.mark.parametrize("role", ["ours", "peer"])
@pytest.mark.parametrize(
    ("kind", "size", "form", "speedup"),
    [
        ("words", MILLION, "an array", 10),
        ("words", MILLION, "a list", None),
        ("words", 1000, "a list", None),
        ("pairs", MILLION, "an array", None),
    ],
)
def test_merge(benchmark, kind, size, form, speedup, role):
    """The loop always gets lists and a ready dict. Ours prepares the phrases in every call."""
    phrases, is_ours = commonest(kind), role == "ours"
    arrays = list(english()[1][:MILLION].reshape(-1, size))
    lists = [each.tolist() for each in arrays]
    ours = functools.partial(merge_phrases, phrases=phrases, new_ids=NEW_IDS)
    loop = functools.partial(python_merge, table=by_first_id(phrases))
    assert ours(arrays[0]).tolist() == loop(lists[0])
    measure(
        benchmark,
        ours if is_ours else loop,
        arrays if is_ours and form == "an array" else lists,
        table="merge_phrases",
        case=f"merge_phrases: 100 {kind}, {size:,} ids in {form}",
        role=role,
        label="atom_fast" if is_ours else "a Python loop",
        work=1,
        unit="calls",
        target=at_least(speedup, "a Python loop") if is_ours and speedup else None,
    )


@pytest.mark.parametrize("role", ["ours", "peer"])
@pytest.mark.parametrize(
    ("kind", "millions", "dtype", "speedup"),
    [("words", 100, "uint16", 15), ("words", 10, "int64", None), ("pairs", 10, "uint16", None)],
)
def test_count(benchmark, kind, millions, dtype, speedup, role):
    """The text's ids are repeated to make up the size."""
    phrases, is_ours = commonest(kind), role == "ours"
    once = english()[1].astype(dtype)
    counts = count_phrases(once, phrases).tolist()
    assert counts == numpy_count(once, phrases)
    assert min(counts) > 0
    measure(
        benchmark,
        functools.partial(count_phrases if is_ours else numpy_count, phrases=phrases),
        [np.resize(once, millions * MILLION)],
        table="count_phrases",
        case=f"count_phrases: 100 {kind}, {millions} million {dtype} ids",
        role=role,
        label="atom_fast" if is_ours else "NumPy scans",
        work=1,
        unit="calls",
        target=at_least(speedup, "NumPy scans") if is_ours and speedup else None,
    )
