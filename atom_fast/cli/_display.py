"""How spans and the results of checks are shown to a person."""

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


def heading(title: str, detail: str = "") -> None:
    click.echo(f"\n{click.style(title, bold=True)}  {detail}".rstrip())


def line(label: str, text: str) -> None:
    click.echo(f"  {label:<22}{text}")


def failure(label: str, text: str) -> None:
    line(label, f"{click.style('FAILED', fg='red')}: {text}")


def agreement(label: str, same: int, total: int, things: str) -> bool:
    tally = f"{same:,} of {total:,} {things} match the reference"
    if same == total:
        line(label, f"{click.style('ok', fg='green')}: {tally}")
    else:
        failure(label, tally)
    return same == total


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
    r"""Text that cannot move the cursor or reorder the line.

    `\xNN` is a raw byte, and `\uNNNN` an invisible character.
    """
    return "".join(map(_escape_character, payload.decode(errors="surrogateescape")))


def span_line(packet: "AtomPacket", *, colour: bool = True) -> str:
    """The packet's start, label and text. `click.echo` drops the colour away from a terminal."""
    shown = f'{packet.boundary:<16}  "{escape(packet.payload)}"'
    if colour:
        shown = click.style(shown, fg=_COLOURS.get(packet.boundary))
    return f"{packet.start:>8}  {shown}"
