"""Finds the text in one record, whichever format it came from."""

import codecs
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from atom_fast.corpus import _settings
from atom_fast.corpus._chats import (
    MOST_VALUES,
    PREAMBLE,
    Chats,
    PlainMessage,
    is_label,
    is_message,
    parsed,
    plain_chat,
    texts_in,
)
from atom_fast.corpus._problems import Broken, Tally
from atom_fast.corpus._streams import bad_encoding

_USUAL_FIELDS = ("text", "content", "messages")
_OTHER_FIELDS = ("conversations", "conversation")
_CHAT_FIELDS = ("messages", *_OTHER_FIELDS)
_MOST_BYTES_FOR_PYTHON = 16 << 20  # Its parser takes several times the room.
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_LIST_OR_OBJECT = re.compile(r"\s*[\[{]")
_ARRAY_HINT = " (if the file is one array, use --format json)"
_decode_names = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class NeedsOtherFields(Exception):
    """A chat has come, in a record that was read without the fields beside its text."""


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
        self.has_whole_records = True
        self._decode_plain = _plain_decoder(self.fields, self._chat_only)

    def may_hold_text(self, name: str) -> bool:
        return _folded(name) in self._folded

    def may_hold_string(self, name: str) -> bool:
        """A string under `conversation` is an id, unless it spells a chat."""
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
        text = self._plain_text(record, msgspec.structs.astuple(found))
        del found  # It may be large.
        return self.from_value(self._parse(record)) if text is None else text

    def _plain_text(self, record: bytes | bytearray, values: tuple[Any, ...]) -> bytes | None:
        """None unless it is a string or a plain chat, and nothing else has to be read with it."""
        count = len(self.fields)
        places = [place for place in range(count) if values[place] is not None]
        if len(places) != (count if self.joins else 1) or any(values[count:]):
            return None
        if self.joins:
            if not all(map(_is_plain_string, self.fields, values)):
                return None
            self._tally.joined += 1
            return b"\n".join(map(str.encode, filter(None, values)))
        name, value = self.fields[places[0]], values[places[0]]
        if value and type(value) is str:
            return value.encode() if _is_plain_string(name, value) else None
        others = _decode_names(record)
        del others[name]
        if any(each in PREAMBLE or self.may_hold_text(each) for each in others):
            return None
        chat = plain_chat(value or [])
        if chat and not self.is_named:
            _check_beside(name, chat, {key: self._parse(bytes(raw)) for key, raw in others.items()})
        return chat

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
        names += (name for name in self._chat_only if _is_chat(_value(name, record.get(name))))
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
        value = _value(name, record[name])  # Any other string is an id.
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
            if _is_chat(_value(names[0], record[names[0]])):
                preamble = []
        if not texts:
            raise self.no_text(record)
        self._tally.joined += 1
        for field in lacking:
            self._tally.lacking[field] = self._tally.lacking.get(field, 0) + 1
        return b"\n".join(filter(None, texts))

    def _text(self, record: dict[str, Any], name: str, preamble: list[str]) -> bytes:
        value = _value(name, record[name])
        if value is None or type(value) is str:
            return (value or "").encode()
        if isinstance(value, dict) and _is_chat(value.get("messages")):
            record = {
                **record,
                **{str(key): each for key, each in value.items() if key != "messages"},
            }
            value = value["messages"]
        is_chat = _is_chat(value)
        if is_chat and not self.has_whole_records:
            raise NeedsOtherFields
        try:
            if not isinstance(value, list):
                raise Broken("no_text", f"it holds {value!r:.60} (--field chooses another)")
            has_preamble = is_chat and not PREAMBLE.keys().isdisjoint(record)
            given = filter(record.get, preamble) if has_preamble else ()
            text = self._chats.text(value, {each: record[each] for each in given})
        except Broken as problem:
            raise Broken("no_text", f"no text in the field {name!r}: {problem.message}") from None
        if is_chat and not self.is_named:
            others = (key for key in record if key not in PREAMBLE and key != name)
            _check_beside(name, text, {key: record[key] for key in others})
        return text

    def _parse(self, record: bytes | bytearray) -> Any:
        most = MOST_VALUES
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


def _is_plain_string(name: str, value: Any) -> bool:
    return type(value) is str and _value(name, value) is value


def _value(name: str, value: Any) -> Any:
    """With a chat that is stored as a string parsed. Any other string stays as it is."""
    if type(value) is not str or not _LIST_OR_OBJECT.match(value):
        return value
    if _folded(name) not in _CHAT_FIELDS:
        may_be_chat = _LIST_OF_OBJECTS.match(value) or value.startswith('{"messages"')
        with contextlib.suppress(Broken):
            if may_be_chat and (spelled := parsed(value)):
                items = spelled.get("messages") if isinstance(spelled, dict) else spelled
                if isinstance(items, list) and items and is_message(items[0]):
                    return spelled
    elif isinstance(spelled := parsed(value), list | dict):
        return spelled
    elif _LIST_OF_OBJECTS.match(value):
        raise Broken("bad_json", f"the chat in {name!r} is not valid JSON: {value!r:.60}")
    return value


def _check_beside(name: str, chat: bytes, others: dict[str, Any]) -> None:
    """Raises if another field of a chat's record has text that the chat lacks."""
    for other, value in others.items():
        for text in texts_in(other, value, is_beside=True):
            raw = text.strip().encode(errors="surrogatepass")
            # An answer such as "B" is part of most questions, so it must be a whole message.
            if not (b": %b\n" % raw in chat + b"\n" if is_label(text) else raw in chat):
                field = f"--field {name}"
                adds = f"{field} --field {other:.60} adds it"
                if not _may_be_read(_value(other, value)):
                    adds += " once it is stored as a string"
                advice = f"{field} leaves it out, and {adds}"
                message = f"{other!r:.60} holds text that the chat in {name!r} lacks, {text[:40]!r}"
                raise Broken("ambiguous_text", f"{message}: {advice}")


def _may_be_read(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_chat(value.get("messages"))
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | None) or is_message(item) for item in items)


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
def _plain_decoder(fields: tuple[str, ...], raw: tuple[str, ...]) -> Callable[[Any], Any]:
    """Other fields are passed over, not built: they can take thirty times their size."""
    names = {f"field_{number}": name for number, name in enumerate(fields + raw)}
    kinds: list[Any] = [str | list[PlainMessage] | None] * len(fields) + [msgspec.Raw] * len(raw)
    members = [(name, kind, None) for name, kind in zip(names, kinds, strict=True)]
    shape: Any = msgspec.defstruct("Record", members, rename=names, gc=False)
    return msgspec.json.Decoder(shape | str).decode
