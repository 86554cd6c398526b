"""Finds the header and the delimiter in the first lines of a CSV or TSV file."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

NO_DELIMITER = "\ud800"  # Decoding never gives it.
_MOST_CHARACTERS = 1 << 20  # Of a line, for finding the header.
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_YEAR = re.compile(r"(1[89]|20)\d\d")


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


def rows_of(head: list[str], delimiters: str) -> list[HeadRow]:
    """Under every delimiter, from the top."""
    start = 0
    if head and (declared := _DECLARED.fullmatch(head[0])):
        delimiters, start = declared[1], 1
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
    head: list[str], rows: list[HeadRow], names_text: Callable[[str], bool]
) -> tuple[HeadRow, list[str]] | None:
    """The first row that names a text column, and what the user should be told about it."""
    is_whole_table = any(row.heads_a_table() for row in rows if not row.above)
    found = [
        row
        for row in rows
        if any(map(names_text, row.cells))
        and (not row.above or (not is_whole_table and _may_follow_a_title(row, head)))
    ]
    if not found:
        return None
    header, remarks = found[0], []
    later = (row for row in found if row.start >= header.end and row.heads_a_table())
    if rival := next(later, None):
        if len(header.cells) == 1:
            remarks.append(
                f"line {header.end} is read as the header of one column. If it is a title "
                f"above the header on line {rival.end}, remove it"
            )
        elif not any(map(header.fits, header.below[:1])):
            header = rival  # The first was a title, such as "Messages, 2024".
    if header.above:
        remarks.append(f"what stands above the header on line {header.end} is left out")
    if number := _number_among_names(header):
        remarks.append(
            f"line {header.end} is read as the header, though it holds the number {number:.40}. "
            "If it is data, add a first row that names the columns"
        )
    if len(header.cells) == 1:  # Then nothing but quotes divides a line.
        header = header._replace(delimiter=NO_DELIMITER)
    return header, remarks


def _may_follow_a_title(row: HeadRow, head: list[str]) -> bool:
    is_in_quotes = "".join(head[: row.start]).count('"') % 2 or '"' in "".join(row.cells)
    width, widest = _width(row.cells), max(map(_width, row.above))
    # With one column, only an empty line tells a title from another header.
    is_set_off = not head[row.start - 1].replace(row.delimiter, "").strip()
    return not is_in_quotes and (width > widest or (width == widest == 1 and is_set_off))


def _number_among_names(header: HeadRow) -> str | None:
    """A sign that the row is data. Years may name columns, and pandas numbers them."""
    has_index = not header.cells[0].strip()
    for place, name in enumerate(map(str.strip, header.cells)):
        if _YEAR.fullmatch(name):
            column = [row[place].strip() for row in header.below if place < len(row)]
            if column and all(map(_YEAR.fullmatch, column)):
                return name
        elif _NUMBER.fullmatch(name) and not (has_index and name in map(str, range(place))):
            return name
    return None


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
