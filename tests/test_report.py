"""`make report` rewrites what was measured, and nothing else."""

from dataclasses import replace

import pytest

from benchmarks import pages
from benchmarks.report import PERFORMANCE, README, ROOT
from benchmarks.results import Case, Run

PAGE = """<!-- cpu machine -->
Unless a table says otherwise, it was measured at commit aaaaaaa on Old, 2 cores, with Python 3.
<!-- end of cpu machine -->

<!-- table: first -->
| Case | atom_fast |
|---|---|
| one | 7 ms |
| two | 8 ms |

<!-- table: second -->
| Case | atom_fast |
|---|---|
| three | 9 ms |

<!-- table: GPU third -->
| Case | atom_fast |
|---|---|
| four | 6 ms |
"""
ONE, TWO = Case("first", "one", "calls", 0.001), Case("first", "two", "calls", 0.002)
THREE = Case("second", "three", "calls", 0.003)
UNLISTED = Case("second", "unlisted", "calls", 0.004, others={"a peer": 1.0})
RUN = Run("cpu", "aaaaaaa", "Old, 2 cores", "Python 3", [ONE, THREE, UNLISTED])


@pytest.mark.parametrize(
    ("change", "caption"),
    [
        ({}, ""),
        ({"commit": "bbbbbbb"}, "Measured at commit bbbbbbb:\n\n"),
        ({"hardware": "New"}, "Measured on New:\n\n"),
    ],
)
def test_only_whole_tables_change_and_they_say_what_differs(change, caption):
    expected = PAGE.replace("9 ms", "3 ms").replace("second -->\n", f"second -->\n{caption}")
    assert pages.with_run(PAGE, replace(RUN, **change)) == expected


def test_a_whole_run_names_its_machine_once():
    part = replace(RUN, hardware="New")
    page = pages.with_run(pages.with_run(PAGE, part), replace(part, cases=[ONE, TWO, THREE]))
    figures = PAGE.replace("7 ms", "1 ms").replace("8 ms", "2 ms").replace("9 ms", "3 ms")
    assert page == figures.replace("Old, 2 cores", "New")


def test_the_readme_has_the_figures_of_the_manual():
    readme, page = ((ROOT / file).read_text("utf-8") for file in (README, PERFORMANCE))
    assert pages.with_headlines(readme, page) == readme
