"""Finds the header and the delimiter in the first lines of a CSV or TSV file."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from atom_fast.corpus._problems import Broken

NO_DELIMITER = "\ud800"  # Decoding never gives it.
_MOST_CHARACTERS = 1 << 20  # Of a line, for finding the header.
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class HeadRow(NamedTuple):
    """A row that is not empty, as one delimiter divides it."""

    cells: list[str]
    delimiter: str
    start: int  # The number of lines above it,
    end: int  # and up to its end.
    above: list[list[str]]
    below: list[list[str]]

    def fits(self, cells: list[str]) -> bool:
        named = max(n for n, name in enumerate(self.cells, 1) if name.strip())
        return len(cells) >= named and not _width(cells[named:])

    def heads_a_table(self) -> bool:
        # The first lines may end inside the last row.
        whole = self.below[:-1] or self.below
        return len(self.cells) > 1 and bool(whole) and all(map(self.fits, whole))


def rows_of(head: list[str], delimiters: str, first_line: int) -> list[HeadRow]:
    """Under every delimiter, from the top."""
    start = first_line - 1
    if head and (declared := _DECLARED.fullmatch(head[0])):
        delimiters, start = declared[1], max(1, start)
    head = [line[:_MOST_CHARACTERS] for line in head]  # Each delimiter makes a copy of it.
    rows = [row for delimiter in delimiters for row in _divided(head, start, delimiter)]
    return sorted(rows, key=lambda row: (row.start, not row.heads_a_table(), -_width(row.cells)))


def _divided(head: list[str], start: int, delimiter: str) -> Iterator[HeadRow]:
    reader, places, rows = csv.reader(head[start:], delimiter=delimiter), [], []
    end = start
    for cells in reader:
        before, end = end, start + reader.line_num
        if _width(cells):
            places.append((before, end))
            rows.append(cells)
    for n, place in enumerate(places):
        yield HeadRow(rows[n], delimiter, *place, rows[:n], rows[n + 1 :])


def find_header(
    head: list[str], rows: list[HeadRow], names_text: Callable[[str], bool], line: int | None
) -> HeadRow | None:
    """The row on `line`, or else the first, if it names a text column. Raises if in doubt."""
    found = [row for row in rows if any(map(names_text, row.cells))]
    if line:
        found = [row for row in found if row.start == line - 1]
    elif any(row.heads_a_table() for row in rows if not row.above):
        found = [row for row in found if not row.above]
    else:
        found = [row for row in found if not row.above or _may_follow_a_title(row, head)]
    if not found:
        return None
    header = found[0] if line else _beyond_doubt(found[0], head, rows, names_text)
    if len(header.cells) == 1:  # Then nothing but quotes divides a line.
        return header._replace(delimiter=NO_DELIMITER)
    return header


def _beyond_doubt(
    header: HeadRow, head: list[str], rows: list[HeadRow], names_text: Callable[[str], bool]
) -> HeadRow:
    """A title may name a text column too, as "Messages, 2024" does, and so may a row of data."""

    def could_be_header(row: HeadRow) -> bool:
        names = [(n, cell) for n, cell in enumerate(row.cells) if names_text(cell)]
        # A word that comes again in its column, as `text` does under `type`, is a value.
        is_new = any(all(cells[n : n + 1] != [name] for cells in row.below) for n, name in names)
        return is_new and row.heads_a_table() and not _number_in(row) and row.cells != header.cells

    fits_next_row = any(map(header.fits, header.below[:1]))
    rivals = (row for row in rows if row.start >= header.end and could_be_header(row))
    if len(header.cells) > 1 and fits_next_row:
        rivals = (row for row in rivals if row.cells == header.below[0])
    else:
        rivals = (row for row in rivals if _may_follow_a_title(row, head))
    if rival := next(rivals, None):
        if len(header.cells) > 1 and not fits_next_row:
            return rival
        other = f"a title above the header on line {rival.start + 1}"
        raise _in_doubt(header, other, f"or --header-line {rival.start + 1}")
    if number := _number_in(header):
        other = f"a row of data, as it holds the number {number:.40}"
        raise _in_doubt(header, other, "or add a first row that names the columns")
    return header


def _in_doubt(header: HeadRow, other: str, advice: str) -> Broken:
    message = f"this is either the header, or {other}: give --header-line {header.start + 1}"
    return Broken("ambiguous_table", f"{message}, {advice}", header.start)


def _may_follow_a_title(row: HeadRow, head: list[str]) -> bool:
    is_in_quotes = "".join(head[: row.start]).count('"') % 2 or '"' in "".join(row.cells)
    width, widest = _width(row.cells), max(map(_width, row.above))
    # With one column, only an empty line tells a title from another header.
    is_set_off = not head[row.start - 1].replace(row.delimiter, "").strip()
    return not is_in_quotes and (width > widest or (width == widest == 1 and is_set_off))


def _number_in(row: HeadRow) -> str | None:
    return next(filter(_NUMBER.fullmatch, map(str.strip, row.cells)), None)


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
