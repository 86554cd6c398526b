"""Files that take their names only once they are whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

UNFINISHED_SUFFIX = ".tmp"


@contextlib.contextmanager
def whole_file(path: Path, scratch: Path | None = None, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Writes beside `path`, or in the folder `scratch` on the same file system, and then renames.

    A link is followed, and a file that is replaced keeps its permissions. With `sync`, the bytes
    are on the disk before the rename. Errors name `path`.
    """
    target = path.resolve()
    # Unique, as another machine may be writing the same file, and short enough for any file system.
    name = f"{target.name[:40]}.{uuid.uuid4().hex}{UNFINISHED_SUFFIX}"
    unfinished = (scratch or target.parent) / name
    try:
        with unfinished.open("wb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        unfinished.replace(target)
    except OSError as error:
        if error.filename == str(unfinished):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):  # It must not hide the error that led here.
            unfinished.unlink()
