"""Prints benchmark results beside their targets, or rewrites the docs' figures and chart.

python -m benchmarks.report [--write | --tables] RESULTS...
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import pages
from benchmarks.results import Run, read_run

ROOT = Path(__file__).parents[1]
README, PERFORMANCE = "README.md", "docs/performance.md"
CHARTED = "sampler by filter"


def print_results(run: Run, tables: bool = False) -> None:
    """A whole CPU run has too many tables for a terminal, so they are shown only on request."""
    for title, rows in run.tables().items() if tables or run.kind == "gpu" else ():
        print_table(f"{title} ({run.hardware})", rows)
    rows = [["Work", "Target", "Measured", ""]]
    for case in run.cases:
        for target, measured, met in filter(None, map(case.verdict, case.targets)):
            rows.append(
                [f"{case.table}: {case.name}", target, measured, "met" if met else "MISSED"]
            )
    if rows[1:]:
        print_table(f"{run.hardware}; {run.versions}", rows)


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}")
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def write_docs(run: Run) -> None:
    old = (ROOT / PERFORMANCE).read_text("utf-8")
    page, measured = pages.with_run(old, run), pages.measured_tables(old, run)
    readme = pages.with_headlines((ROOT / README).read_text("utf-8"), page)
    if CHARTED in measured:
        from benchmarks.chart import save_chart  # Only this needs matplotlib.

        save_chart(run, CHARTED, ROOT / "docs" / "sampler.svg")
    (ROOT / PERFORMANCE).write_text(page, "utf-8")
    (ROOT / README).write_text(readme, "utf-8")
    for title in filter(run.tables().__contains__, pages.tables_in(old)):
        print(f"{title}: {'rewritten' if title in measured else 'kept, as the run lacks a row'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--write", action="store_true", help=f"rewrite {README}, {PERFORMANCE} and the chart"
    )
    parser.add_argument("--tables", action="store_true", help="print a CPU run's tables too")
    options = parser.parse_args()
    report = write_docs if options.write else partial(print_results, tables=options.tables)
    for run in map(read_run, options.results):
        if options.write and run.flaw:
            parser.exit(1, f"{run.flaw}, so none of its figures were written\n")
        report(run)


if __name__ == "__main__":
    main()
