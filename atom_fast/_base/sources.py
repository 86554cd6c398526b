"""The files that paths, folders and globs stand for, in the same order on every machine."""

import glob
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from atom_fast._base.printable import printable

# Not every name with a leading underscore: _index.md and _posts/ hold text.
_LEFT_BY_TOOLS = re.compile(
    r"_SUCCESS|_temporary|_(common_|spark_)?metadata|_(started|committed)_\w*\d+|.*_\$folder\$"
    r"|__MACOSX|Icon\r|Thumbs\.db|[Dd]esktop\.ini|~\$.*|__pycache__"
    r"|dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}(_\w+)?\.arrow|.*_(builder|info)\.lock"
)
# Whole names only, as notice.pdf may be data. So may `authors`: everyday words count in capitals.
_PAPERWORK = re.compile(
    r"(?i:readme|(un)?licen[cs]e|changelog)|COPYING|COPYRIGHT|NOTICE|CITATION|CHANGES|CONTRIBUTING"
    r"|AUTHORS|CONTRIBUTORS|PATENTS|(LICEN[CS]E|COPYING)[-_][A-Za-z]+[-\d.]*|[A-Z]+-LICEN[CS]E"
    r"|(LICEN[CS]E|COPYING)\.(LESSER|LIB|MIT|BSD|APACHE|L?GPL)[-\d.]*|CITATION\.(cff|bib)"
)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def source_names(names: Paths, error: type[Exception] | None = None) -> list[str]:
    try:
        listed = [names] if isinstance(names, str | bytes | os.PathLike) else list(names)
        paths = [os.fsdecode(name) for name in listed]
    except TypeError:
        raise (error or TypeError)(
            f"sources must be a path or several, not {names!r:.60}"
        ) from None
    if not paths:
        raise (error or ValueError)("there are no sources")
    return paths


def _matches(name: str, error: type[Exception]) -> list[str]:
    if os.path.lexists(name):
        return [os.path.abspath(name)]
    found = glob.glob(os.path.expanduser(name), recursive=True)
    if not found:
        raise error(f"no file or folder matches {name!r}")
    paths = set(map(os.path.abspath, found))
    # A folder's files come with it.
    return sorted((path for path in paths if os.path.dirname(path) not in paths), key=_order)


def _order(path: str) -> tuple[list[str], str]:
    # File systems disagree on whether an accent is a character of its own.
    return unicodedata.normalize("NFC", path).split(os.sep), path


def walk(
    name: str, is_left_out: Callable[[str, str | None], bool], error: type[Exception]
) -> Iterator[tuple[str, os.stat_result]]:
    """Depth first, through links, and into each folder once. Raises `error` if nothing matches."""
    folders: set[int] = set()
    waiting = [path for path in reversed(_matches(name, error)) if not is_left_out(path, name)]
    while waiting:
        path = waiting.pop()
        status = os.stat(path) if os.path.exists(path) else os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield path, status
        elif identity(status) not in folders:
            folders.add(identity(status))
            names = sorted(os.listdir(path), key=_order, reverse=True)
            inside = (os.path.join(path, each) for each in names)
            waiting += (each for each in inside if not is_left_out(each, None))


def clutter_of(path: str, pattern: str | None) -> str | None:
    """The file or folder, if any, for which a path in a folder or a glob's match is passed over."""
    if pattern is None:
        is_hidden = os.path.basename(path).startswith(".")
        return path if is_hidden or _is_left_by_a_tool(path) else None
    # A glob finds a hidden name only by asking for it.
    spelled = os.path.abspath(os.path.expanduser(pattern)).split(os.sep)
    parts = path.split(os.sep)
    found = (os.sep.join(parts[:end]) for end, part in enumerate(parts, 1) if part not in spelled)
    return next(filter(_is_left_by_a_tool, found), None)


def _is_left_by_a_tool(path: str) -> bool:
    folder, _, name = path.rpartition(os.sep)
    if name == "state.json":
        return os.path.exists(os.path.join(folder, "dataset_info.json"))
    return bool(_LEFT_BY_TOOLS.fullmatch(name))


def is_paperwork(path: str) -> bool:
    return bool(_PAPERWORK.fullmatch(os.path.basename(path))) and os.path.isfile(path)


def identity(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino


def no_files_in(name: str, *, passed_over: bool) -> str:
    but = " but those that are passed over, such as hidden ones, which are read only if named"
    return f"{printable(name)} holds no files{but * passed_over}"
