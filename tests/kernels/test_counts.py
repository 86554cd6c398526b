"""The benchmark's counters give the known answers on toy kernels."""

import pytest
import torch
import triton
import triton.language as tl

from atom_fast.kernels.launch import INTERPRETED
from benchmarks.kernel_counts.trace import traced
from benchmarks.kernel_resources import programs_per_processor

interpreted = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter is traced")


@triton.jit
def toy(table, CASE: tl.constexpr):
    """The table holds ones, so a loaded value serves as an index, a condition or a bound."""
    lanes = tl.arange(0, 4)
    first = tl.load(table)
    last = 0
    if CASE == "independent":
        last = first + tl.load(table + 1)
    elif CASE == "address":
        last = tl.load(table + tl.load(table + first))
    elif CASE == "mask":
        last = tl.load(table, mask=first > 0)
    elif CASE == "wholly masked":
        last = tl.load(table, mask=first < 0, other=0)
    elif CASE == "default value":
        last = tl.load(table, mask=tl.program_id(0) == 0, other=first) + tl.load(table + 1)
    elif CASE == "reduction and scan":
        last = tl.load(table + tl.max(tl.cumsum((first + lanes[:, None] * 0).T, 1)))
    elif CASE == "branch":
        if first > 0:
            last = tl.load(table + 1)
    elif CASE == "loop":
        for turn in tl.range(first + 2):
            last += tl.load(table + turn)
    elif CASE == "barrier":
        tl.store(table + 1, first)
        tl.debug_barrier()
        last = tl.load(table + 1)
    elif CASE == "idle barrier":
        tl.debug_barrier()
        last = tl.load(table + 1)
    elif CASE == "unused atomic":
        tl.atomic_add(table + first, 1)
    elif CASE == "used atomic":
        last = tl.atomic_add(table + first, 1)
    tl.store(table + 7, last)


@interpreted
@pytest.mark.parametrize(
    ("case", "expected"),
    {
        "independent": (1, 0, 0),
        "address": (3, 0, 0),
        "mask": (2, 0, 0),
        "wholly masked": (1, 0, 0),
        "default value": (1, 0, 0),
        "reduction and scan": (2, 0, 2),
        "branch": (2, 0, 0),
        "loop": (2, 0, 0),
        "barrier": (2, 1, 0),
        "idle barrier": (1, 1, 0),
        "unused atomic": (1, 0, 0),
        "used atomic": (2, 0, 0),
    }.items(),
)
def test_dependent_loads_barriers_and_reductions(case, expected):
    with traced(torch.zeros(1)) as trace:
        toy[(2,)](torch.ones(8, dtype=torch.int32), case)
    found = [(each.dependent_loads, each.barriers, each.reductions) for each in trace.programs]
    assert found == [expected] * 2


@triton.jit
def read(logits, words, live):
    pointers = logits + words[:, None] * 32 + tl.arange(0, 32)[None, :]
    return tl.load(pointers, mask=live[:, None], other=-float("inf"))


@triton.jit
def race_loading(logits, words):
    return read(logits, words, words < 5)


@triton.jit
def race_given(words, scores):
    return scores


@triton.jit
def reader(logits, others):
    words = 4 * tl.program_id(0) + tl.arange(0, 4)
    read(others, words, words >= 0)
    read(logits, words, words >= 0)
    if tl.program_id(0) == 0:
        race_given(words, read(logits, words, words == 2))
    else:
        race_loading(logits, words)


@interpreted
def test_logits_read_and_words_raced():
    others, logits = torch.zeros(2, 256)
    with traced(logits) as trace:
        reader[(2,)](logits, others)
    assert [name for name, _ in trace.launches] == ["reader"]
    assert [each.tokens for each in trace.programs] == [set(range(128)), set(range(128, 256))]
    assert [each.logits_loaded for each in trace.programs] == [160, 160]
    assert trace.raced_words == {2, 4}


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "shared_bytes", "expected"),
    [
        (90, 8, 128, 0, 2),
        (90, 8, 129, 0, 1),
        (90, 4, 73, 0, 6),  # As 80 registers.
        (90, 1, 96, 0, 20),  # Five warps for each scheduler.
        (90, 16, 16, 0, 4),
        (90, 1, 16, 0, 32),
        (80, 4, 32, 82 * 1024, 1),
        (90, 4, 32, 82 * 1024, 2),
        (75, 4, 32, 0, None),
    ],
)
def test_programs_per_processor(arch, warps, registers, shared_bytes, expected):
    assert programs_per_processor(arch, warps, registers, shared_bytes) == expected
