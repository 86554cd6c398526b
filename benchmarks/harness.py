"""Times one entry of a benchmark case, and labels it so that one report can read every result.

A case is a group of entries timed in the same run: ours, and what ours is measured against.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

Role = Literal["ours", "reference", "limit", "peer"]
Target = dict[str, str | float]


def at_most(ratio: float, versus: str) -> Target:
    """Ours may take up to `ratio` times as long as the entry labelled `versus`."""
    return {"versus": versus, "at_most": ratio}


def at_least(speedup: float, versus: str) -> Target:
    """Ours should be `speedup` times as fast as the entry labelled `versus`."""
    return {"versus": versus, "at_least": speedup}


def within_microseconds(limit: float) -> Target:
    """Ours may take this long for each unit of work. That holds only for the named hardware."""
    return {"microseconds": limit}


def measure(
    benchmark: Any,
    function: Callable[[Any], object],
    inputs: Sequence[Any],
    *,
    table: str,
    case: str,
    role: Role,
    label: str,
    work: float,
    unit: str = "bytes",
    target: Target | list[Target] | None = None,
) -> None:
    """Times `function` on each of `inputs` in turn, so that no branch predictor learns one.

    `work` is how many `unit`s one call handles. Entries are compared by time over work, so a slow
    one may be given smaller inputs.
    """
    benchmark.group = case
    benchmark.extra_info.update(table=table, role=role, label=label, work=work, unit=unit)
    if target is not None:
        benchmark.extra_info["target"] = target
    upcoming = itertools.cycle(inputs).__next__

    def call() -> None:
        function(upcoming())

    benchmark(call)


def record(
    benchmark: Any,
    seconds: float,
    *,
    table: str,
    case: str,
    role: Role,
    label: str,
    work: float,
    unit: str,
    target: Target | list[Target] | None = None,
) -> None:
    """As `measure`, for a time that the test took itself, of work too slow to repeat."""
    entry = {"table": table, "case": case, "role": role, "label": label, "target": target}
    entry |= {"seconds": seconds, "work": work, "unit": unit}
    benchmark.extra_info.setdefault("times", []).append(entry)
