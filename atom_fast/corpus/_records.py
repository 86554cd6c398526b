"""Finds the text in one record of JSON or Parquet."""

import codecs
import json
from collections.abc import Iterable
from typing import Any

import msgspec

from atom_fast.corpus import _sizes
from atom_fast.corpus._errors import Broken
from atom_fast.corpus._streams import bad_encoding

TEXT_FIELDS = ("text", "content", "messages")
# Python's parser builds everything, so it gets only records that fit in memory that way.
_MOST_VALUES_TO_BUILD, _MOST_BYTES_TO_BUILD = 1_000_000, 16 << 20
_NOTHING = (msgspec.Raw(), msgspec.Raw(b"null"))
_ARRAY_HINT = " (if the file is one array, use --format json)"


class _Part(msgspec.Struct):
    text: str


class _Message(msgspec.Struct):
    content: str | list[_Part]
    role: str | None = None


_Text = str | list[_Message]
_decode_text = msgspec.json.Decoder(_Text).decode


def over_limit() -> Broken:
    limit = f"{_sizes.MAX_RECORD_BYTES / 2**20:g} MiB"
    return Broken("over_limit", f"the record is over the limit of {limit} for one document")


def no_text(wanted: Iterable[str], present: Iterable[str]) -> Broken:
    message = f"no text field {' or '.join(map(repr, wanted))} among {list(present)!r:.200}"
    return Broken("no_text", f"{message}: name the field with --field")


class Records:
    def __init__(self, field: str | None, encoding: str = "utf-8") -> None:
        self.fields = TEXT_FIELDS if field is None else (field,)
        self._encoding = encoding
        # Other fields are passed over, not built: they can take thirty times their size.
        names = {f"field_{number}": name for number, name in enumerate(self.fields)}
        members = [(name, msgspec.Raw, msgspec.Raw()) for name in names]
        shape: Any = msgspec.defstruct("Record", members, rename=names)
        self._decode = msgspec.json.Decoder(shape | str).decode

    def from_json(self, record: bytes | bytearray) -> bytes:
        if not record.isascii():
            try:
                record.decode()
            except UnicodeDecodeError as error:
                raise bad_encoding(self._encoding, record, error.start) from None
        try:
            found = self._decode(record)
            if isinstance(found, str):
                return found.encode()
            values = [value for value in msgspec.structs.astuple(found) if value not in _NOTHING]
            if len(values) == 1:
                return _render(_decode_text(values[0]))
            cause = Broken("no_text", "the record needs exactly one text field: use --field")
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError as error:
            cause = Broken("bad_json", f"bad JSON: {error}")
        values_at_most = sum(map(record.count, b",[{"))
        if values_at_most > _MOST_VALUES_TO_BUILD or len(record) > _MOST_BYTES_TO_BUILD:
            raise cause
        return self.from_value(self._parse_slowly(record))

    def from_value(self, record: Any) -> bytes:
        if not isinstance(record, str | dict):
            message = f"no text: a record must be an object or a string, not {record!r:.40}"
            raise Broken("no_text", message + _ARRAY_HINT * isinstance(record, list))
        try:
            return record.encode() if isinstance(record, str) else self._text_of(record)
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            raise Broken("lone_surrogate", f"the text has a lone surrogate, {half}") from None

    def _text_of(self, record: dict[str, Any]) -> bytes:
        texts: dict[str, bytes] = {}
        for name in self.fields:
            if record.get(name) is None:
                continue
            try:
                texts[name] = _render(msgspec.convert(record[name], _Text))
            except msgspec.ValidationError as error:
                message = f"no text in the field {name!r}: {error} (--field chooses another)"
                raise Broken("no_text", message) from None
        if not texts:
            raise no_text(self.fields, (name for name in record if record[name] is not None))
        if len(set(texts.values()) - {b""}) > 1:
            names = " and ".join(map(repr, texts))
            raise Broken("ambiguous_text", f"{names} each hold a text: choose one with --field")
        return max(texts.values())

    def _parse_slowly(self, record: bytes | bytearray) -> Any:
        """Python's parser says where JSON is broken, and takes the NaN that Python writes."""
        try:
            # Files that were joined keep their marks.
            return json.loads(record.removeprefix(codecs.BOM_UTF8).decode())
        except RecursionError:
            raise _too_deep() from None
        except json.JSONDecodeError as error:
            if error.doc.startswith("\0", error.pos):
                raise bad_encoding(self._encoding, record, record.index(0)) from None
            place = error.doc[error.pos : error.pos + 30]
            message = f"bad JSON: {error.msg.removesuffix(' at')}"
            message += f" at {place!r}" if place else " at the end of the record"
            message += _ARRAY_HINT * record.startswith(b"[")
            raise Broken("bad_json", message, error.lineno - 1) from None
        except ValueError as error:
            raise Broken("bad_json", f"bad JSON: {error}") from None


def _too_deep() -> Broken:
    return Broken("over_limit", "the record is nested too deeply")


def _render(text: _Text) -> bytes:
    """Joins bytes, not strings: one emoji would make every copy of a string four times as large."""
    return text.encode() if isinstance(text, str) else b"\n".join(map(_line, text))


def _line(message: _Message) -> bytes:
    content = message.content
    parts = [content] if isinstance(content, str) else [part.text for part in content]
    text = b"\n".join(map(str.encode, parts))
    return text if message.role is None else b"%s: %s" % (message.role.encode(), text)
