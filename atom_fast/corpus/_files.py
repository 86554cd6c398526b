"""Files that take their names only once they are whole and on the disk."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

UNFINISHED_SUFFIX = ".tmp"


@contextlib.contextmanager
def whole_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    # A task that is run again may still be running elsewhere. Both write the same bytes.
    unfinished = (scratch or path.parent) / f"{uuid.uuid4().hex}{UNFINISHED_SUFFIX}"
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, value: Any, scratch: Path | None = None) -> None:
    with whole_file(path, scratch) as file:
        file.write(f"{json.dumps(value, indent=2)}\n".encode())


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
