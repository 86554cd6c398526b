"""Turns a chat into lines of `role: content`, and notes whatever of it they leave out.

It joins bytes, not strings: one emoji would make every copy of a string four times as large.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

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

_ROLES = ("role", "from")
_CONTENTS = ("content", "value", "text", "parts")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
_MORE_TO_READ = {*_REASONING, *_CALLS, "refusal"}
_BOOKKEEPING = {
    "type",
    "id",
    "call_id",
    "tool_call_id",
    "tool_use_id",
    "signature",
    "cache_control",
}
_MOST_KEYS = 100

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


class Chats:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._unremarkable = set(_BOOKKEEPING)  # And the keys that were noted already.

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
            return message.encode()
        if not isinstance(message, dict):
            raise Broken("no_text", f"{message!r:.40} is neither a string nor a message")
        role, content = message.get("role"), message.get("content")
        if type(role) is type(content) is str and _MORE_TO_READ.isdisjoint(message):
            if len(message) > 2:
                self._leave_out(message, read=("role", "content"))
            return _line(role, content.encode())

        # Arrow gives each message the keys of all the others, with nulls.
        rest = {key: value for key, value in message.items() if value is not None}
        role = _take(rest, _ROLES)
        if role is None and "type" in rest and "content" not in rest:
            pieces = list(self._part(rest))
        else:
            pieces = list(self._pieces(rest))
            if not pieces and not any(key in message for key in _CONTENTS):
                raise Broken("no_text", f"a message has no content among {list(message)!r:.200}")
            self._leave_out(rest)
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
                    yield "tool call", self._call(call)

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
            yield "tool call", self._call(part)
            return
        elif kind.endswith(("tool_result", "function_call_output")):
            result = _take(part, ("content", "output"))
            for _, text in self._content("" if result is None else result):
                yield "tool result", text
        elif pieces := list(self._pieces(part)):
            yield from pieces
        elif kind != "text":
            self._tally.note_unread(f"parts of type {kind!r:.40}")
            return
        self._leave_out(part)

    def _call(self, call: Any) -> str:
        if not isinstance(call, dict):
            return _str(call)
        rest = dict(call)
        if isinstance(rest.get("function"), dict):
            rest.update(rest.pop("function"))
        if not isinstance(name := rest.pop("name", None), str):
            return _str(call)
        arguments = _take(rest, ("arguments", "input", "args", "parameters"))
        self._leave_out(rest)
        return f"{name}({'' if arguments is None else _str(arguments)})"

    def _leave_out(self, rest: dict[str, Any], read: tuple[str, ...] = ()) -> None:
        for key, value in rest.items():
            if key in read or key in self._unremarkable:
                continue
            if value and not isinstance(value, int | float):
                if len(self._unremarkable) < _MOST_KEYS:
                    self._unremarkable.add(key)
                self._tally.note_unread(f"the key {key!r:.40}")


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
