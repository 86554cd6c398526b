"""Turns a chat into lines of `role: content`, and notes whatever of it they leave out.

It joins bytes, not strings: one emoji would make every copy of a string four times as large.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from atom_fast._base.splits import words_of
from atom_fast.corpus._problems import Broken, Tally

# Fields beside a chat that belong to it, and the role that each is given.
_ROLE_OF_FIELD = {
    **dict.fromkeys(("system", "system_prompt", "system_message", "system_instruction"), "system"),
    **dict.fromkeys(("tools", "functions"), "tools"),
}
# Spelled out, as the fast decoder matches names exactly.
PREAMBLE = {
    spelling: role
    for name, role in _ROLE_OF_FIELD.items()
    for joined in [name.title().replace("_", "")]
    for spelling in (
        name,
        name.capitalize(),
        name.title(),
        name.upper(),
        joined,
        name[0] + joined[1:],
    )
}

_ROLES = ("role", "from", "speaker", "author", "sender")
_CONTENTS = ("content", "value", "text", "parts")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
_BOOKKEEPING = {
    "type",
    "id",
    "call_id",
    "tool_call_id",
    "tool_use_id",
    "signature",
    "cache_control",
}
_NO_TEXT = _BOOKKEEPING | set(_ROLES)
# A `type` that is none of these says who speaks, as in LangChain's messages.
_KIND_OF_PART = re.compile(
    r"message|.*(text|reasoning|thinking|refusal|_use|_result|_call|_output)"
)
_SPEAKERS = ("human", "ai", "user", "assistant", "system")
# A field so named holds text, however short: `answer`, `chosen`, `responseA`, `ground_truth`.
_NAME_OF_TEXT = re.compile(
    r"(.* )?(prompt|question|query|instruction|input|context|passage|document|response|reply"
    r"|replie|answer|completion|output|solution|target|truth|chosen|rejected|reasoning|summary"
    r"|text|content|message)s?( \w)?"
)
# Here `true` is what was said. Under `chosen` or `has_answer` it is a flag.
_NAME_OF_YES_OR_NO = re.compile(r"(final )?(answer|response|output|target)|ground truth")
_MOST_LABEL_WORDS, _MOST_LABEL_CHARACTERS = 3, 8
# Parsed, a text can take thirty times its size as JSON, and far more as Python.
MOST_VALUES, _MOST_PYTHON_VALUES = 1_000_000, 50_000

Pieces = Iterator[tuple[str, str]]  # A kind, which is empty for what is simply said, and a text.


class _PlainPart(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    text: str
    type: str | None = None


class PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The commonest kind, which has nothing to leave out."""

    content: str | list[_PlainPart]
    role: str | None = None
    weight: float | None = None


def plain_chat(messages: list[PlainMessage]) -> bytes:
    return b"\n".join(map(_plain_line, messages))


def _plain_line(message: PlainMessage) -> bytes:
    content = message.content
    if isinstance(content, str):
        return _line(message.role, content.encode())
    return _line(message.role, b"\n".join([part.text.encode() for part in content]))


def _line(label: str | None, text: bytes) -> bytes:
    return text if label is None else b"%s: %s" % (label.encode(), text)


def parsed(text: str) -> Any:
    """The value that a text spells in JSON, or in Python as pandas writes it. Otherwise None."""
    values = sum(map(text.count, ",[{"))
    if values > MOST_VALUES:
        raise Broken("over_limit", f"the text is JSON of over {MOST_VALUES:,} values")
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if values <= _MOST_PYTHON_VALUES and "'" in text[:100]:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text.strip())
    return None


def is_message(value: Any) -> bool:
    """Whether it says who speaks, which other JSON does not."""
    if not isinstance(value, dict):
        return False
    has_role = any(key in value for key in _ROLES[:3]) or value.get("type") in _SPEAKERS
    return has_role and any(key in value for key in (*_CONTENTS, "data"))


@functools.lru_cache(1024)
def names_text(name: str) -> bool:
    return bool(_NAME_OF_TEXT.fullmatch(words_of(name)))


def is_label(text: str) -> bool:
    """Such as an id, a source or a date. Not every script has spaces to count words by."""
    is_short = len(text.split(maxsplit=_MOST_LABEL_WORDS)) <= _MOST_LABEL_WORDS
    return is_short and (text.isascii() or len(text) <= _MOST_LABEL_CHARACTERS)


def texts_in(name: str, value: Any, *, is_beside: bool = False) -> Iterator[str]:
    """The texts in a field, at any depth, without its labels.

    Beside a chat, all that is inside a field such as `response` is text, whatever its own key.
    """
    if isinstance(value, dict):
        is_all_text = is_beside and names_text(name) and not is_message(value)
        for key, each in value.items():
            if key not in _NO_TEXT:
                inner = name if is_all_text or key in _CONTENTS else str(key)
                yield from texts_in(inner, each, is_beside=is_beside)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from texts_in(name, each, is_beside=is_beside)
    elif isinstance(value, str):
        if value.startswith(("[", "{")) and isinstance(spelled := parsed(value), list | dict):
            yield from texts_in(name, spelled, is_beside=is_beside)
        elif value.strip() and (names_text(name) or not is_label(value)):
            yield value
    elif isinstance(value, bool):
        if is_beside and _NAME_OF_YES_OR_NO.fullmatch(words_of(name)):
            yield _str(value)
    elif type(value) in (int, float, bytes) and value == value and names_text(name):  # Not NaN.
        yield _str(value)


class Chats:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def text(self, items: list[Any], preamble: dict[str, Any]) -> bytes:
        """Of a list of messages, or of strings."""
        lines = [self._message(item) for item in items if item is not None]
        for name, value in reversed(preamble.items()):
            role = PREAMBLE[name]
            line = self._message(
                {"role": role, "content": value if role == "system" else _str(value)}
            )
            if line not in lines[:2]:  # Some datasets have the system prompt in both places.
                lines.insert(0, line)
        return b"\n".join(lines)

    def _message(self, message: Any) -> bytes:
        if isinstance(message, str):
            if not (message.startswith("{") and is_message(spelled := parsed(message))):
                return message.encode()
            message = spelled
        if not isinstance(message, dict):
            raise Broken("no_text", f"{message!r:.40} is neither a string nor a message")
        role, content = message.get("role"), message.get("content")
        if type(role) is type(content) is str and len(message) == 2:
            return _line(role, content.encode())

        # Arrow gives each message the keys of all the others, with nulls.
        rest = {key: value for key, value in message.items() if value is not None}
        if isinstance(data := rest.get("data"), dict) and "content" in data:  # LangChain's.
            del rest["data"]
            rest, message = {**data, **rest}, data
        role, kind = _take(rest, _ROLES), rest.get("type")
        says = kind in _SPEAKERS or any(key in message for key in _CONTENTS)
        if role is None and says and isinstance(kind, str) and not _KIND_OF_PART.fullmatch(kind):
            role = kind
        if role is None and "type" in rest and "content" not in rest:
            pieces = list(self._part(rest))
        else:
            pieces = list(self._pieces(rest))
            if not pieces and not any(key in message for key in _CONTENTS):
                raise Broken("no_text", f"a message has no content among {list(message)!r:.200}")
            pieces += self._others(rest)
        return _lines(None if role is None else _str(role), pieces)

    def _pieces(self, message: dict[str, Any]) -> Pieces:
        """Takes what it reads out of `message`."""
        for key in _REASONING:
            if reasoning := message.pop(key, None):
                yield "reasoning", _str(reasoning)
        if (content := _take(message, _CONTENTS)) not in (None, ""):
            yield from self._content(content)
        if refusal := message.pop("refusal", None):
            yield "", _str(refusal)
        for key in _CALLS:
            if calls := message.pop(key, None):
                for call in calls if isinstance(calls, list) else [calls]:
                    yield from self._call(call)

    def _content(self, content: Any) -> Pieces:
        if not isinstance(content, list):
            yield "", _str(content)
            return
        for part in content:
            if isinstance(part, dict) and ("type" in part or "text" in part):
                yield from self._part({key: each for key, each in part.items() if each is not None})
            elif part is not None:
                yield "", _str(part)

    def _part(self, part: dict[str, Any]) -> Pieces:
        kind = _str(part.get("type", "text"))
        if "text" in part:
            yield "", _str(part.pop("text"))
        elif kind.endswith(("tool_use", "tool_call", "function_call")):
            yield from self._call(part)
            return
        elif kind.endswith(("tool_result", "function_call_output")):
            result = _take(part, ("content", "output"))
            for _, text in self._content("" if result is None else result):
                yield "tool result", text
        elif pieces := list(self._pieces(part)):
            yield from pieces
        elif kind != "text":
            if not (pieces := [(kind, text) for text in texts_in(kind, part)]):
                self._tally.note_unread(f"parts of type {kind!r:.40}")
            yield from pieces
            return
        yield from self._others(part)

    def _call(self, call: Any) -> Pieces:
        rest = dict(call) if isinstance(call, dict) else {}
        if isinstance(rest.get("function"), dict):
            rest.update(rest.pop("function"))
        if not isinstance(name := rest.pop("name", None), str):
            yield "tool call", _str(call)
            return
        arguments = _take(rest, ("arguments", "input", "args", "parameters"))
        yield "tool call", f"{name}({'' if arguments is None else _str(arguments)})"
        yield from self._others(rest)

    def _others(self, rest: dict[str, Any]) -> Pieces:
        """The texts under keys that no known style has."""
        for key, value in rest.items():
            if key in _BOOKKEEPING:
                continue
            texts = [] if key == "name" else list(texts_in(str(key), value))
            if value and not texts and not isinstance(value, int | float):
                self._tally.note_unread(f"the key {key!r:.40}")
            yield from ((str(key), text) for text in texts)


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields.pop(key)
    return None


def _str(value: Any) -> str:
    if isinstance(value, bytes):  # From a column that is not marked as text.
        return value.decode()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _lines(role: str | None, pieces: list[tuple[str, str]]) -> bytes:
    lines, before = [], None
    for kind, text in pieces or [("", "")]:
        label = (f"{role} ({kind})" if role else kind) if kind else role
        lines.append(_line(None if kind == before == "" else label, text.encode()))
        before = kind
    return b"\n".join(lines)
