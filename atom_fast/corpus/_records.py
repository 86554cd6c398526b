"""Finds the text in one record, whichever format it came from."""

import codecs
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from atom_fast.corpus import _settings
from atom_fast.corpus._chats import PREAMBLE, Chats, PlainMessage, plain_chat
from atom_fast.corpus._problems import Broken, Tally
from atom_fast.corpus._streams import bad_encoding

_USUAL_FIELDS = ("text", "content", "messages")
_OTHER_FIELDS = ("conversations", "conversation")
# A record that is not plain is built whole, so it must fit in memory that way.
_MOST_VALUES_TO_BUILD, _MOST_BYTES_FOR_PYTHON = 1_000_000, 16 << 20
_ARRAY_HINT = " (if the file is one array, use --format json)"
_decode_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def over_limit() -> Broken:
    limit = f"{_settings.MAX_RECORD_BYTES / 2**20:g} MiB"
    return Broken("over_limit", f"the record is over the limit of {limit} for one document")


def _folded(name: str) -> str:
    return name.strip().casefold()


class Records:
    """`named` fields are joined. Without any, a record's text is in one of the usual fields."""

    def __init__(self, named: tuple[str, ...], tally: Tally, encoding: str = "utf-8") -> None:
        self.fields = named or _USUAL_FIELDS
        self.joins = len(named) > 1
        self._folded = set(map(_folded, named or _USUAL_FIELDS + _OTHER_FIELDS))
        self._tally, self._encoding, self._chats = tally, encoding, Chats(tally)
        self._chat_only = () if named else _OTHER_FIELDS
        self.is_named = bool(named)
        self.preamble = [name for name in PREAMBLE if not self.may_hold_text(name)]
        # Until a chat comes, no time is spent on the fields that go with one.
        self._decode_plain, self._has_chats = _plain_decoder(self.fields, ()), False

    def may_hold_text(self, name: str) -> bool:
        return _folded(name) in self._folded

    def may_hold_string(self, name: str) -> bool:
        """A string under `conversation` is mostly an id."""
        return self.may_hold_text(name) and _folded(name) not in self._chat_only

    def no_text(self, present: Iterable[str]) -> Broken:
        wanted = " or ".join(map(repr, self.fields))
        message = f"no text field {wanted} among {list(present)!r:.200}"
        return Broken("no_text", f"{message}: name each field that holds text with --field")

    def from_json(self, record: bytes | bytearray) -> bytes:
        if not record.isascii():
            try:
                record.decode()
            except UnicodeDecodeError as error:
                raise bad_encoding(self._encoding, record, error.start) from None
        try:
            found = self._decode_plain(record)
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError:
            return self.from_value(self._parse(record))
        if type(found) is str:
            return found.encode()
        values = msgspec.structs.astuple(found)
        texts = [value for value in values[: len(self.fields)] if value is not None]
        if self.joins:
            if len(texts) == len(self.fields) and all(type(text) is str for text in texts):
                self._tally.joined += 1
                return b"\n".join(map(str.encode, filter(None, texts)))
        elif len(texts) == 1:
            if type(texts[0]) is str:
                if texts[0] or not self._has_other_fields(record):
                    return texts[0].encode()
            elif not self._has_chats:
                self._decode_plain = _plain_decoder(self.fields, tuple(self.preamble))
                self._has_chats = True
                del found, values, texts
                return self.from_json(record)
            elif values.count(None) == len(values) - 1:
                chat = plain_chat(texts[0])
                if chat or not self._has_other_fields(record):
                    return chat
        del found, values, texts  # They may be large.
        return self.from_value(self._parse(record))

    def _has_other_fields(self, record: bytes | bytearray) -> bool:
        names = () if self.is_named else _decode_names(record)
        return any(name not in self.fields and self.may_hold_text(name) for name in names)

    def from_value(self, record: Any) -> bytes:
        if not isinstance(record, str | dict):
            message = f"no text: a record must be an object or a string, not {record!r:.40}"
            raise Broken("no_text", message + _ARRAY_HINT * isinstance(record, list))
        try:
            if isinstance(record, str):
                return record.encode()
            return self._joined(record) if self.joins else self._one_of(record)
        except RecursionError:
            raise _too_deep() from None
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            raise Broken("lone_surrogate", f"the text has a lone surrogate, {half}") from None

    def _one_of(self, record: dict[str, Any]) -> bytes:
        names = [name for name in self.fields if record.get(name) is not None]
        if names and ((text := self._one_text(record, names)) or self.is_named):
            return text
        others = [name for name in record if name not in names and self._offers_text(record, name)]
        if names:  # The record is a valid empty one, unless there is text elsewhere.
            others = [name for name in others if _is_text(record[name])]
        elif not others:
            raise self.no_text(record)
        return self._one_text(record, others) if others else b""

    def _offers_text(self, record: dict[str, Any], name: str) -> bool:
        if (folded := _folded(name)) not in self._chat_only:
            return folded in self._folded
        value = record[name]
        if isinstance(value, list):
            return not value or isinstance(value[0], dict) or _is_text(value)
        return value is None

    def _one_text(self, record: dict[str, Any], names: list[str]) -> bytes:
        if len(names) == 1:
            return self._text(record, names[0], self.preamble)
        return _only({name: self._text(record, name, self.preamble) for name in names})

    def _joined(self, record: dict[str, Any]) -> bytes:
        texts, lacking, preamble = [], [], self.preamble
        for field in self.fields:
            alike = (name for name in record if _folded(name) == _folded(field))
            if not (names := [field] if field in record else list(alike)):
                lacking.append(field)
                continue
            texts.append(_only({name: self._text(record, name, preamble) for name in names}))
            if _is_chat(record[names[0]]):
                preamble = []
        if not texts:
            raise self.no_text(record)
        self._tally.joined += 1
        for field in lacking:
            self._tally.lacking[field] = self._tally.lacking.get(field, 0) + 1
        return b"\n".join(filter(None, texts))

    def _text(self, record: dict[str, Any], name: str, preamble: list[str]) -> bytes:
        value = record[name]
        if value is None or type(value) is str:
            return (value or "").encode()
        try:
            if not isinstance(value, list):
                raise Broken("no_text", f"it holds {value!r:.60} (--field chooses another)")
            if PREAMBLE.keys().isdisjoint(record):
                return self._chats.text(value, {})
            given = {each: record[each] for each in filter(record.get, preamble)}
            return self._chats.text(value, given if given and _is_chat(value) else {})
        except Broken as problem:
            raise Broken("no_text", f"no text in the field {name!r}: {problem.message}") from None

    def _parse(self, record: bytes | bytearray) -> Any:
        most = _MOST_VALUES_TO_BUILD
        is_crowded = len(record) > most and sum(map(record.count, b",[{")) > most
        try:
            if not is_crowded:
                return msgspec.json.decode(record)
            msgspec.json.decode(record, type=msgspec.Raw)
        except RecursionError:
            raise _too_deep() from None
        except msgspec.DecodeError as error:
            if is_crowded or len(record) > _MOST_BYTES_FOR_PYTHON:
                raise Broken("bad_json", f"bad JSON: {error}") from None
            return self._parse_slowly(record)
        message = f"the record is over the limit of {most:,} values: name its text with --field"
        raise Broken("over_limit", message)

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


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return _is_chat(value) or any(isinstance(item, str) for item in items)


def _only(texts: dict[str, bytes]) -> bytes:
    if len(set(texts.values()) - {b""}) > 1:
        names = " and ".join(repr(name) for name, text in texts.items() if text)
        message = f"{names} each hold a text: name one, or each to join them, with --field"
        raise Broken("ambiguous_text", message)
    return max(texts.values())


@functools.lru_cache(8)
def _plain_decoder(fields: tuple[str, ...], preamble: tuple[str, ...]) -> Callable[[Any], Any]:
    """Other fields are passed over, not built: they can take thirty times their size."""
    names = {f"field_{number}": name for number, name in enumerate(fields + preamble)}
    kinds: list[Any] = [str | list[PlainMessage] | None] * len(fields) + [msgspec.Raw] * len(
        preamble
    )
    members = [(name, kind, None) for name, kind in zip(names, kinds, strict=True)]
    shape: Any = msgspec.defstruct("Record", members, rename=names, gc=False)
    return msgspec.json.Decoder(shape | str).decode
