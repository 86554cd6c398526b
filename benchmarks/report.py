"""Prints the targets that benchmark results answer, and can rewrite the docs' tables and charts.

python -m benchmarks.report [--write] RESULTS.json...
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.results import Case, Run, read_run

DOCS = Path(__file__).parents[1] / "docs"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def target_rows(run: Run) -> list[list[str]]:
    rows = [["Work", "Target", "Measured", ""]]
    for case in run.cases:
        for target, measured, met in filter(None, map(case.verdict, case.targets)):
            name = case.name if "targets" in case.table else f"{case.table}: {case.name}"
            rows.append([name, target, measured, "met" if met else "MISSED"])
    return rows


def case_rows(cases: Sequence[Case]) -> list[list[str]]:
    labels = list(dict.fromkeys(label for case in cases for label in case.others))
    limits = {label for case in cases for label in case.limits}
    headings = [
        f"time / {label}" if label in limits else f"speed-up on {label}" for label in labels
    ]
    body = [[case.name, case.speed, *map(case.versus, labels)] for case in cases]
    return [["Case", "atom_fast", *headings], *body]


def section(run: Run) -> str:
    parts = [f"Measured on {run.hardware}, with {run.versions}.", markdown_table(target_rows(run))]
    parts.append(f"![One sampling step, beside its peers]({run.kind}.svg)")
    for table in dict.fromkeys(case.table for case in run.cases):
        cases = [case for case in run.cases if case.table == table]
        parts += [f"### {table}", markdown_table(case_rows(cases))]
    return "\n\n".join(parts)


def with_section(page: str, run: Run) -> str:
    between = rf"(?s)(<!-- {run.kind} results -->\n).*?(<!-- end of {run.kind} results -->)"
    page, found = re.subn(between, lambda marks: f"{marks[1]}{section(run)}\n{marks[2]}", page)
    if found != 1:
        raise ValueError(f"the page needs one pair of '{run.kind} results' comments")
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    options = parser.parse_args()
    for run in map(read_run, options.results):
        if options.write:
            from benchmarks.chart import draw_chart

            page = DOCS / "performance.md"
            page.write_text(with_section(page.read_text("utf-8"), run), "utf-8")
            draw_chart(run, DOCS / f"{run.kind}.svg")
        rows = target_rows(run)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print(f"\n{run.hardware}; {run.versions}")
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


if __name__ == "__main__":
    main()
