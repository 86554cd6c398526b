"""Prints counts of the sampler's kernels as Markdown, the release beside the working tree.

It needs no GPU. Rows have 131,072 bfloat16 logits unless they say otherwise. The groups are:

  resources  each kernel's threads, registers and spills, and the waves in which 132
             multiprocessors run its programs for 256 rows
  reads      on flat and adversarial rows: the most of a row that one program loads, how many
             times the row is read in all, and the mean number of words that the race weighs
  chains     with a bitmask, penalties, top-k and top-p: each launch's dependent loads (see
             trace.py), explicit barriers, and reductions (with scans, histograms and gathers)
  scratch    the memory that a step of 256 rows takes
  host       this CPU's time for an eager step of one row that launches nothing, at its best round
"""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence

import triton

from benchmarks import baseline
from benchmarks.kernel_counts import cases
from benchmarks.kernel_counts.sides import Side

GROUPS = ("resources", "reads", "chains", "scratch", "host")
TITLES = {"old": f"Release {baseline.COMMIT}", "new": "Working tree"}
_HOST_ROUNDS = 25

_top_k_inputs = functools.cache(cases.top_k_inputs)


def measure(group: str, sides: Sequence[Side], draws: int) -> list[dict[str, str]]:
    """For each side, its cells by the label of their line."""
    if group == "reads":
        return [side.call("interpreted", group, draws) for side in sides]
    if group == "chains":
        return [side.call("interpreted", group, _top_k_inputs(draws)) for side in sides]
    if group != "host":
        return [side.call("stubbed", group) for side in sides]
    # In turn, so that a busy spell of the machine falls on both.
    rounds = [
        [side.call("stubbed", "host_seconds", _top_k_inputs(draws)) for side in sides]
        for _ in range(_HOST_ROUNDS)
    ]
    label = "host time per step on this CPU, launches stubbed (no GPU time)"
    return [{label: f"{min(seconds) * 1e6:.1f} µs"} for seconds in zip(*rounds, strict=True)]


def lines(columns: Sequence[dict[str, str]]) -> Iterator[str]:
    for label in dict.fromkeys(label for column in reversed(columns) for label in column):
        yield _line(label, *(column.get(label, "none") for column in columns))


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.kernel_counts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--side", choices=TITLES, help="only the release, or only the working tree")
    parser.add_argument("--group", choices=GROUPS, nargs="+", default=GROUPS)
    parser.add_argument("--draws", type=int, default=4, help="seeded draws per case (default: 4)")
    options = parser.parse_args()
    if not 1 <= options.draws <= cases.HISTORY:
        parser.error(f"--draws must be from 1 to {cases.HISTORY}, not {options.draws}")
    names = [options.side] if options.side else list(TITLES)
    try:
        sides = [Side(baseline.tree() if name == "old" else baseline.ROOT) for name in names]
    except baseline.BaselineUnavailable as error:
        sys.exit(str(error))

    print(_line(f"Triton {triton.__version__}, draws: {options.draws}", *map(TITLES.get, names)))
    print("|---" * (1 + len(names)) + "|", flush=True)
    for group in options.group:
        print(*lines(measure(group, sides, options.draws)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
