"""The results of a GPU run, as JSON Lines: the machine, then each case and stage as it ends."""

import json
from pathlib import Path
from typing import Any

# How a job learns where to write, and under which stage's name.
JOURNAL_VARIABLE, STAGE_VARIABLE = "ATOM_FAST_GPU_JOURNAL", "ATOM_FAST_GPU_STAGE"

Record = dict[str, Any]


def append(journal: Path, record: Record) -> None:
    """One unbuffered write, so that jobs can share the file and a killed one loses nothing."""
    with journal.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(record)}\n".encode())


def read_records(journal: Path) -> list[Record]:
    *whole_lines, _ = journal.read_text("utf-8").split("\n")
    return list(map(json.loads, whole_lines))
