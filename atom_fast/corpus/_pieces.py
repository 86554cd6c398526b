"""Divides the inputs into tasks. The number of workers plays no part, so a build can resume."""

from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from atom_fast.corpus import _sizes
from atom_fast.corpus._parquet import row_group_cuts
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._sources import Source
from atom_fast.corpus._streams import is_plain


class Piece(NamedTuple):
    """Bytes [start, end) of a file. In Parquet they stand for the row groups that begin there."""

    source: Source
    start: int
    end: int
    store: int | None  # The file's number among those that may be read again in place.


def divide(sources: list[Source], settings: Settings) -> tuple[list[list[Piece]], list[Source]]:
    """The tasks, each one part of a file or several whole ones, and the possible stores."""
    tasks: list[list[Piece]] = []
    stores: list[Source] = []
    room = 0
    for source in sources:
        store = None
        if source.format == "text" and source.size >= _sizes.IN_PLACE_BYTES:
            store = len(stores)
            stores.append(source)
        if source.size > _sizes.TASK_BYTES:
            edges = [0, *_cuts(source, settings), source.size]
            tasks += ([Piece(source, start, end, store)] for start, end in pairwise(edges))
            room = 0
            continue
        if source.size >= room or len(tasks[-1]) == _sizes.TASK_FILES:
            tasks.append([])
            room = _sizes.TASK_BYTES
        tasks[-1].append(Piece(source, 0, source.size, store))
        room -= source.size
    return tasks, stores


def _cuts(source: Source, settings: Settings) -> Iterator[int]:
    if source.format == "parquet":
        yield from row_group_cuts(source)
        return
    mark = {"jsonl": b"\n", "text": _sure_separator(settings)}.get(source.format)
    with open(source.path, "rb") as file:
        if not mark or not is_plain(file, source, settings):
            return
        cut: int | None = 0
        while cut is not None:
            cut = _end_of_next(mark, file, cut + _sizes.TASK_BYTES)
            if cut is not None and cut < source.size:
                yield cut


def _sure_separator(settings: Settings) -> bytes:
    """The separator, if each place where a file has its bytes is sure to end a document."""
    separator = settings.separator_bytes
    overlaps = any(separator.endswith(separator[:size]) for size in range(1, len(separator)))
    return b"" if overlaps or b"\n" in separator or b"\r" in separator else separator


def _end_of_next(mark: bytes, file: BinaryIO, start: int) -> int | None:
    while True:
        file.seek(start)
        window = file.read(_sizes.BLOCK_BYTES + len(mark))
        if (found := window.find(mark)) >= 0:
            return start + found + len(mark)
        if len(window) <= len(mark):
            return None
        start += _sizes.BLOCK_BYTES
