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
_MOST_VALUES_TO_BUILD = 1_000_000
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
    return Broken("over_limit", f"the record is over the limit of {limit}: save it as a text file")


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

    def from_json(self, record: bytearray) -> bytes:
        if not record.isascii():
            try:
                record.decode()
            except UnicodeDecodeError as error:
                raise bad_encoding(self._encoding, record, error.start) from None
        try:
            found = self._decode(record)
            if isinstance(found, str):
                return found.encode()
            values = [value for value in msgspec.structs.astuple(found) if value]
            if len(values) == 1:
                return _render(_decode_text(values[0])).encode()
            cause = Broken("no_text", "the record needs exactly one text field: use --field")
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError as error:
            cause = Broken("bad_json", f"bad JSON: {error}")
        if sum(map(record.count, b",[{")) > _MOST_VALUES_TO_BUILD:
            raise cause
        return self.from_value(self._parse_slowly(record))

    def from_value(self, record: Any) -> bytes:
        if not isinstance(record, str | dict):
            message = f"no text: a record must be an object or a string, not {record!r:.40}"
            raise Broken("no_text", message + _ARRAY_HINT * isinstance(record, list))
        try:
            return (record if isinstance(record, str) else self._text_of(record)).encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            raise Broken("lone_surrogate", f"the text has a lone surrogate, {half}") from None

    def _text_of(self, record: dict[str, Any]) -> str:
        texts: dict[str, str] = {}
        failure = no_text(self.fields, record)
        for name in filter(record.__contains__, self.fields):
            try:
                texts[name] = _render(msgspec.convert(record[name], _Text))
            except msgspec.ValidationError as error:
                failure = Broken("no_text", f"no text in the field {name!r}: {error}")
        if not texts:
            raise failure
        if len(set(texts.values()) - {""}) > 1:
            names = " and ".join(map(repr, texts))
            raise Broken("ambiguous_text", f"{names} each hold a text: choose one with --field")
        return max(texts.values())

    def _parse_slowly(self, record: bytearray) -> Any:
        """Python's parser says where JSON is broken, and takes the NaN that Python writes."""
        try:
            # Files that were joined keep their marks.
            return json.loads(record.removeprefix(codecs.BOM_UTF8).decode())
        except RecursionError:
            raise _too_deep() from None
        except json.JSONDecodeError as error:
            if error.doc.startswith("\0", error.pos):
                raise bad_encoding(self._encoding, record, record.index(0)) from None
            message = f"bad JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
            message += _ARRAY_HINT * record.startswith(b"[")
            raise Broken("bad_json", message, error.lineno - 1) from None
        except ValueError as error:
            raise Broken("bad_json", f"bad JSON: {error}") from None


def _too_deep() -> Broken:
    return Broken("over_limit", "the record is nested too deeply")


def _render(text: _Text) -> str:
    return text if isinstance(text, str) else "\n".join(map(_line, text))


def _line(message: _Message) -> str:
    content = message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return text if message.role is None else f"{message.role}: {text}"
