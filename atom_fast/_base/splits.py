"""Which split of a data set the name of a file or folder states."""

import os
import re

from atom_fast._base.printable import printable

_WORDS_OF_SPLIT = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|dev|eval|evaluation|trainval",
    "test": "test|testing",
}
_HELD_OUT = "h[eo]ld ?out"


def _word(pattern: str) -> str:
    return rf"\b({pattern})(set|data)?\b"


def words_of(name: str) -> str:
    """`wikiText_09.TXT` gives `wiki text txt`."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def splits_in(path: str) -> set[str]:
    """Each of "train", "val" and "test" that a whole word of the path states."""
    words = words_of(path)
    found = {
        split for split, pattern in _WORDS_OF_SPLIT.items() if re.search(_word(pattern), words)
    }
    # `train_heldout` was held out of the training data, and `heldout_test` is a test set.
    if re.search(_word(_HELD_OUT), words):
        return {"test"} if "test" in found else {"val"}
    return found


def split_of(path: str, error: type[Exception] = ValueError) -> str | None:
    """The one split that a path states, if any. Raises `error` if it states several.

    Give the path from the data set's folder on, as the folders above it say nothing of the data.
    """
    splits = splits_in(path)
    if len(splits) > 1:
        both = " and ".join(sorted(splits))
        raise error(f"{printable(path)} is named for {both}: rename it for one split")
    return splits.pop() if splits else None


def held_out_among(paths: list[str]) -> list[str]:
    """The paths that state "val" or "test", but not titles such as `the_turing_test.txt`.

    The word is taken for a split beside a path that states "train", where it is a whole name
    (`val_0.txt`, `test/a.txt`), and where it alone sets a path apart (`a_val.txt` beside `a.txt`).
    """
    splits = {path: splits_in(path) for path in paths}
    stated = [path for path in paths if splits[path] and "train" not in splits[path]]
    if not stated or any("train" in each for each in splits.values()):
        return stated
    plain = {words_of(path) for path in paths if not splits[path]}
    return [
        path
        for path in stated
        if _other_words(path) in plain
        or any(
            splits_in(part) and not _other_words(part.partition(".")[0])
            for part in path.split(os.sep)
        )
    ]


def _other_words(path: str) -> str:
    any_split = _word("|".join((*_WORDS_OF_SPLIT.values(), _HELD_OUT)))
    return " ".join(re.sub(any_split, "", words_of(path)).split())
