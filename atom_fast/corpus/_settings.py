"""What a build is held to: the options that decide a corpus's bytes, and fixed sizes and limits."""

import codecs
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from atom_fast._base.arguments import MAX_SEED, integer
from atom_fast.atoms import AtomTokenizer
from atom_fast.corpus._problems import CorpusError

COLUMN_FORMATS = ("parquet", "arrow")
FORMATS = ("text", "jsonl", "json", "csv", "tsv", *COLUMN_FORMATS)
_CHOICES = {"format": FORMATS, "split_by": ("names", "share"), "quotes": ("spreadsheet", "text")}
VAL_SHARE = 0.01
_MAX_COUNT = 2**62  # Sums with it still fit in an int64.

# These bound memory and divide the work. Only the limits can change what a build gives.
BLOCK_BYTES = 1 << 20  # Small enough that each pass over a block finds it in the cache.
TASK_BYTES = 64 << 20
TASK_FILES = 2000
IN_PLACE_BYTES = 1 << 20  # Smaller files are quicker to copy than to open again.
DOCUMENTS_AT_ONCE = 1 << 16

HEAD_LINES = 30  # Where a table's header is looked for.
MAX_RECORD_BYTES = 32 << 20
MAX_PENDING_BYTES = 8 << 20
MAX_SPAN_BYTES = 1 << 20
MAX_NAME_BYTES = 1 << 10  # Of a separator or a field.


@dataclasses.dataclass
class Settings:
    """Checked, and in plain types, so that equal settings have equal JSON."""

    format: str | None
    separator: str | None
    field: str | list[str] | None  # A list only of several.
    encoding: str
    keep_bytes: bool
    skip_bad: bool
    min_bytes: int
    dedupe: bool
    shuffle: bool
    seed: int
    val_share: float
    shard_ids: int
    max_span_bytes: int
    pack_mode: str
    split_by: str | None = None
    header_line: int | None = None
    quotes: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise CorpusError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.header_line is not None:
            line = self.header_line
            self.header_line = integer("header_line", line, 1, HEAD_LINES, error=CorpusError)
        _check_text(self.separator, "separator")
        self.field = _fields(self.field)
        self.encoding = _encoding(self.encoding)
        for flag in ("keep_bytes", "skip_bad", "dedupe", "shuffle"):
            setattr(self, flag, bool(getattr(self, flag)))
        for name, low, high in (
            ("min_bytes", 0, _MAX_COUNT),
            ("seed", 0, MAX_SEED),
            ("shard_ids", 1, _MAX_COUNT),
            ("max_span_bytes", 1, MAX_SPAN_BYTES),
        ):
            setattr(self, name, integer(name, getattr(self, name), low, high, error=CorpusError))
        if not (isinstance(self.val_share, int | float | numbers.Real) and 0 <= self.val_share < 1):
            raise CorpusError(f"val_share must be at least 0 and below 1, not {self.val_share!r}")
        self.val_share = float(self.val_share)
        try:
            self.pack_mode = AtomTokenizer(pack_mode=self.pack_mode).pack_mode
        except ValueError as error:
            raise CorpusError(str(error)) from None

    def as_json(self) -> dict[str, Any]:
        """The options that only settle a doubt are there if they are given."""
        optional = {each.name for each in dataclasses.fields(self) if each.default is None}
        items = dataclasses.asdict(self).items()
        return {name: value for name, value in items if value or name not in optional}

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if isinstance(self.field, str) else tuple(self.field or ())

    def check_applies(self, formats: set[str]) -> None:
        """Refuses an option that no input of these formats would heed."""
        text, records = formats & {"text"}, formats - {"text"}
        decoded = (records if self.keep_bytes else formats) - set(COLUMN_FORMATS)
        for option, is_given, heeding, kind in (
            ("--separator", self.separator, text, "text files"),
            ("--keep-bytes", self.keep_bytes, text, "text files"),
            ("--field", self.field, records, "records and tables"),
            ("--header-line", self.header_line, formats & {"csv", "tsv"}, "CSV and TSV files"),
            ("--quotes", self.quotes, formats & {"csv", "tsv"}, "CSV and TSV files"),
            ("--encoding", self.encoding != "utf-8", decoded, "files that are decoded"),
        ):
            if is_given and formats and not heeding:
                found = " or ".join(sorted(formats)) + " with --keep-bytes" * (
                    option == "--encoding" and self.keep_bytes
                )
                message = f"{option} applies only to {kind}, and every input is read as {found}"
                raise CorpusError(f"{message}. Leave it out, or give the right --format")

    @property
    def separator_bytes(self) -> bytes:
        """As it stands in the text once that is cleaned. Empty if there is none."""
        separator = (self.separator or "").encode()
        return separator if self.keep_bytes else separator.replace(b"\r\n", b"\n")


def _fields(given: Any) -> str | list[str] | None:
    if given is None or isinstance(given, str | bytes) or not isinstance(given, Sequence):
        _check_text(given, "field")
        return None if given is None else str(given)
    for name in given:
        _check_text("" if name is None else name, "field")
    names = list(dict.fromkeys(given))  # A field that is named twice is read once.
    return names if len(names) > 1 else next(iter(names), None)


def _check_text(value: Any, name: str) -> None:
    if value is None:
        return
    try:
        size = len(value.encode()) if isinstance(value, str) else 0
    except UnicodeEncodeError:
        size = 0
    if not 0 < size <= MAX_NAME_BYTES:
        limit = f"1 to {MAX_NAME_BYTES:,} bytes"
        raise CorpusError(f"{name} must be a text of {limit}, not {value!r:.60}")


def _encoding(name: Any) -> str:
    try:
        "".encode(name)  # Refuses codecs such as base64, which lookup knows too.
        known = codecs.lookup(name).name
    except (LookupError, TypeError, ValueError):
        raise CorpusError(f"{name!r} is not an encoding that Python knows") from None
    # These three name a byte-order mark, which is looked for anyway.
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(known, known)
