"""What can be wrong with a corpus or its inputs, and the count of what a build left out."""

import dataclasses
from typing import NamedTuple

from atom_fast._base.pickles import PickledError
from atom_fast._base.printable import printable

_MAX_EXAMPLES = 100
_MAX_UNREAD = 20


class CorpusError(PickledError):
    """An input, a setting or a corpus cannot be used. The message says which, and why."""


class Broken(Exception):
    """A document or a file that `skip_bad` may leave out. `cause` is its key in the manifest."""

    def __init__(self, cause: str, message: str, lines_in: int = 0) -> None:
        super().__init__(cause, message, lines_in)
        self.cause, self.message, self.lines_in = cause, message, lines_in


class Problem(NamedTuple):
    cause: str
    path: str
    line: int | None
    message: str
    unit: str = "line"

    def __str__(self) -> str:
        place = "" if self.line is None else f", {self.unit} {self.line}"
        return printable(f"{self.path}{place}: {self.message}")


@dataclasses.dataclass
class Tally:
    """What reading found, and what it left out."""

    documents: int = 0
    empty: int = 0
    too_short: int = 0
    lines: int = 0  # In the last piece read. A later piece of its file counts on from there.
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    examples: list[Problem] = dataclasses.field(default_factory=list)

    # The rest is for warnings.
    remarks: list[str] = dataclasses.field(default_factory=list)
    unread: list[str] = dataclasses.field(default_factory=list)  # Of chats.
    # How many records had their fields joined, and how many of those lacked each field.
    joined: int = 0
    lacking: dict[str, int] = dataclasses.field(default_factory=dict)

    def note_unread(self, what: str) -> None:
        if what not in self.unread and len(self.unread) < _MAX_UNREAD:
            self.unread.append(what)

    def note(self, problem: Problem, count: int = 1) -> None:
        self.skipped[problem.cause] = self.skipped.get(problem.cause, 0) + count
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(problem)

    def add(self, later: "Tally", *, same_file: bool = False) -> None:
        lines_before = self.lines if same_file else 0
        self.documents += later.documents
        self.empty += later.empty
        self.too_short += later.too_short
        self.lines = lines_before + later.lines
        for cause, count in later.skipped.items():
            self.skipped[cause] = self.skipped.get(cause, 0) + count
        self.remarks += later.remarks
        for what in later.unread:
            self.note_unread(what)
        self.joined += later.joined
        for field, count in later.lacking.items():
            self.lacking[field] = self.lacking.get(field, 0) + count
        for problem in later.examples[: _MAX_EXAMPLES - len(self.examples)]:
            line = None if problem.line is None else lines_before + problem.line
            self.examples.append(problem._replace(line=line))
