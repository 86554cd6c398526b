"""Which split of a data set the name of a file or folder states."""

import re

from atom_fast._base.printable import printable

_WORDS_OF_SPLIT = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|dev|eval|evaluation|trainval",
    "test": "test|testing",
}


def words_of(name: str) -> str:
    """`wikiText_09.TXT` gives `wiki text txt`."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def splits_in(path: str) -> set[str]:
    """Each of "train", "val" and "test" that a whole word of the path states."""
    words = words_of(path)
    found = {
        split
        for split, pattern in _WORDS_OF_SPLIT.items()
        if re.search(rf"\b({pattern})(set|data)?\b", words)
    }
    # `train_heldout` was held out of the training data, and `heldout_test` is a test set.
    if re.search(r"\bh[eo]ld ?out(set|data)?\b", words):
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
