"""Puts a run's figures into the text of docs/performance.md, and that page's into the README.

The page chooses what it shows. A comment `<!-- table: TITLE -->` marks each table, and the first
cell of a row names its case. To show another case, add a row with only that cell.
"""

import re
from collections.abc import Sequence

from benchmarks.results import Run

Rows = list[list[str]]

_TABLE = re.compile(r"(<!-- table: (?P<title>.+) -->\n)(?:Measured .*\n\n)?(?P<rows>(?:\|.*\n)+)")
_MACHINE = "Unless a table says otherwise, it was measured at commit {} on {}, with {}."

# The README's name for the work, its table and case, and the entries to show beside it.
HEADLINES = [
    (
        "`generate` under `invariant`, SmolLM2 in float32, per token",
        "invariant",
        "one row, float32",
        ["transformers", "llama.cpp"],
    ),
    ("The same in bfloat16", "invariant", "one row, bfloat16", ["transformers"]),
    (
        "Reading a long prompt in float32, where it gains nothing, per token",
        "invariant",
        "reading a prompt of 512 tokens, float32",
        ["transformers"],
    ),
    (
        "Drop-in `encode` of English, with all features read",
        "encode_bytes, features read",
        "english, 4 MB, span 32, linguistic",
        ["reference"],
    ),
    (
        "`Sampler.step` on 131,072 logits, with top-k and top-p",
        "sampler by filter",
        "top-k 50, top-p 0.9; 1 x 131,072 real float32",
        ["transformers", "llama.cpp"],
    ),
    (
        "200 masks of a JSON grammar that has been used before",
        "grammar, later walks",
        "JSON, 50k tokens",
        ["xgrammar", "llguidance"],
    ),
]


def tables_in(page: str) -> dict[str, Rows]:
    """By title. The first row holds the headings."""
    return {
        table["title"]: [
            [cell.strip() for cell in line.split("|")[1:-1]]
            for line in table["rows"].splitlines()
            if not line.startswith("|---")
        ]
        for table in _TABLE.finditer(page)
    }


def measured_tables(page: str, run: Run) -> dict[str, Rows]:
    """The page's tables of which the run has every row, so that no table mixes two runs."""
    fresh, found = run.tables(), {}
    for title, shown in tables_in(page).items():
        by_case = {row[0]: row for row in fresh.get(title, ())}
        if all(row[0] in by_case for row in shown):
            columns = zip(*(by_case[row[0]] for row in shown), strict=True)
            filled = (column for column in columns if any(column[1:]))
            found[title] = list(map(list, zip(*filled, strict=True)))
    return found


def with_run(page: str, run: Run) -> str:
    """The page names a new machine only when all its tables of that kind are from this run."""
    fresh, block = measured_tables(page, run), f"{run.kind} machine"
    if all(title in fresh for title in tables_in(page) if _kind_of(title) == run.kind):
        page = _with_block(page, block, _MACHINE.format(run.commit, run.hardware, run.versions))
    usual = re.search(f"<!-- {block} -->\n" + _MACHINE.format(*["(.+)"] * 3), page)
    if usual is None:
        raise ValueError(f"the page's '{block}' block must read: {_MACHINE}")
    differences = f" at commit {run.commit}" * (run.commit != usual[1])
    differences += f" on {run.hardware}" * (run.hardware != usual[2])
    caption = f"Measured{differences}:\n\n" if differences else ""

    def rewritten(table: re.Match[str]) -> str:
        rows = fresh.get(table["title"])
        return f"{table[1]}{caption}{_markdown(rows)}\n" if rows else table[0]

    return _TABLE.sub(rewritten, page)


def with_headlines(readme: str, page: str) -> str:
    tables, rows = tables_in(page), [["Work", "atom_fast", "Speed-up"]]
    for work, title, case, labels in HEADLINES:
        headings, *body = tables[title]
        cells = dict(zip(headings, {row[0]: row for row in body}[case], strict=True))
        gains = [
            f"{gain} on {'our Python reference' if label == 'reference' else label}"
            for label in labels
            if (gain := cells.get(f"speed-up on {label}"))
        ]
        rows.append([work, cells["atom_fast"], ", ".join(gains)])
    return _with_block(readme, "headlines", _markdown(rows))


def _kind_of(title: str) -> str:
    return "gpu" if title.startswith("GPU") else "cpu"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def _with_block(page: str, name: str, text: str) -> str:
    between = rf"(?s)(<!-- {name} -->\n).*?(<!-- end of {name} -->)"
    page, found = re.subn(between, lambda marks: f"{marks[1]}{text}\n{marks[2]}", page)
    if found != 1:
        raise ValueError(f"the page needs one pair of '{name}' comments")
    return page
