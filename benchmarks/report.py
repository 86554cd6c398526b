"""Prints benchmark results beside their targets, or rewrites the docs' figures and charts.

python -m benchmarks.report [--write | --tables] RESULTS...
"""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import summary
from benchmarks.results import SWEEP, Case, MissingCase, Run, read_run

ROOT = Path(__file__).parents[1]
README, PERFORMANCE = "README.md", "docs/performance.md"


def print_results(run: Run, tables: bool = False) -> None:
    """A whole CPU run has too many tables for a terminal, so they are shown only on request."""
    for title, rows in tables_of(run).items() if tables or run.kind == "gpu" else ():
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


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def case_rows(cases: Sequence[Case]) -> list[list[str]]:
    labels = list(dict.fromkeys(label for case in cases for label in case.others))
    limits = {label for case in cases for label in case.limits}
    headings = [
        f"time / {label}" if label in limits else f"speed-up on {label}" for label in labels
    ]
    body = [[case.name, case.speed, *map(case.versus, labels)] for case in cases]
    return [["Case", "atom_fast", *headings], *body]


def tables_of(run: Run) -> dict[str, list[list[str]]]:
    tables = {
        title: case_rows([case for case in run.cases if case.table == title])
        for title in dict.fromkeys(case.table for case in run.cases)
    }
    for title, grid in run.grids.items():
        columns = list(dict.fromkeys(column for cells in grid.values() for column in cells))
        body = [[row, *(cells.get(each, "") for each in columns)] for row, cells in grid.items()]
        tables[title] = [["Case", *columns], *body]
    return tables


def all_tables(run: Run) -> list[str]:
    parts = [f"Measured on {run.hardware}, with {run.versions}."]
    for title, rows in tables_of(run).items():
        if title != SWEEP:
            parts += [f"### {title}", f"On {run.hardware}:", markdown_table(rows)]
    return parts


def blocks_of(run: Run) -> dict[str, dict[str, list[str]]]:
    """The paragraphs of each generated block, by page and by the name in the block's comments."""

    def table(highlights: list[summary.Highlight]) -> str:
        return markdown_table(summary.highlight_rows(run, highlights))

    if run.kind == "gpu":
        headlines = [summary.gpu_headline(run)]
        overview = [f"On an {run.hardware}, in a CUDA graph:", table(summary.GPU_SUMMARY)]
    else:
        where = f"On a CPU ({run.hardware}), with one thread unless stated"
        headlines = [f"{where}:", table(summary.HEADLINES), summary.beside_atom(run)]
        overview = [f"{where}:", table(summary.CPU_SUMMARY), summary.beside_atom(run)]
    return {
        README: {f"{run.kind} headlines": headlines},
        PERFORMANCE: {f"{run.kind} summary": overview, f"{run.kind} results": all_tables(run)},
    }


def with_block(page: str, name: str, paragraphs: list[str]) -> str:
    between = rf"(?s)(<!-- {name} -->\n).*?(<!-- end of {name} -->)"
    body = "\n\n".join(paragraphs)
    page, found = re.subn(between, lambda marks: f"{marks[1]}{body}\n{marks[2]}", page)
    if found != 1:
        raise ValueError(f"the page needs one pair of '{name}' comments")
    return page


def write_docs(run: Run) -> None:
    """Makes everything before it writes anything, so that the docs never mix two runs."""
    from benchmarks.chart import charts_of, save_chart  # Only this needs matplotlib.

    pages = {}
    for file, blocks in blocks_of(run).items():
        pages[file] = (ROOT / file).read_text("utf-8")
        for name, paragraphs in blocks.items():
            pages[file] = with_block(pages[file], name, paragraphs)
    for file, chart in charts_of(run).items():
        save_chart(chart, ROOT / "docs" / file)
    for file, page in pages.items():
        (ROOT / file).write_text(page, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--write", action="store_true", help=f"rewrite {README}, {PERFORMANCE} and the charts"
    )
    parser.add_argument("--tables", action="store_true", help="print a CPU run's tables too")
    options = parser.parse_args()
    report = write_docs if options.write else partial(print_results, tables=options.tables)
    try:
        for run in map(read_run, options.results):
            if options.write and run.flaw:
                parser.exit(1, f"{run.flaw}, so none of its figures were written\n")
            report(run)
    except MissingCase as error:
        parser.exit(1, f"{error}, so none of them were written: run all the benchmarks\n")


if __name__ == "__main__":
    main()
