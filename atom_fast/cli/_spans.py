"""Shows spans to a person. Nothing in a payload can move the cursor or reorder the line."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from atom_fast.atoms import AtomPacket

_COLOURS = {
    "whitespace": "green",
    "punctuation": "yellow",
    "newline": "blue",
    "class_transition": "cyan",
    "max_span": "magenta",
    "eos": "red",
}
_SHORT_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\", '"': r"\""}


def _escape_character(character: str) -> str:
    if character in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[character]
    if character.isprintable():
        return character
    code = ord(character)
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:  # The latter stand for bytes that are not UTF-8.
        return rf"\x{code & 0xFF:02x}"
    return rf"\u{code:04x}" if code <= 0xFFFF else rf"\U{code:08x}"


def escape(payload: bytes) -> str:
    r"""Printable text: `\xNN` is a raw byte, `\uNNNN` an invisible character."""
    return "".join(map(_escape_character, payload.decode(errors="surrogateescape")))


def span_line(packet: "AtomPacket", *, colour: bool = True) -> str:
    """The packet's start, label and text. `click.echo` drops the colour away from a terminal."""
    line = f'{packet.boundary:<16}  "{escape(packet.payload)}"'
    if colour:
        line = click.style(line, fg=_COLOURS.get(packet.boundary))
    return f"{packet.start:>8}  {line}"
