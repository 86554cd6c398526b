"""`atom-fast atomize`: a file's spans, for a person or for a program."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from atom_fast.cli._display import span_line
from atom_fast.cli._options import span_options

if TYPE_CHECKING:
    from atom_fast.atoms import AtomPacket

_FORMAT_OF_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".npz": "npz"}


class _Input(click.File):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and sys.stdin is None:
            self.fail("standard input is closed", param, ctx)
        return super().convert(value, param, ctx)


@click.command()
@click.argument("file", type=_Input("rb"), default="-")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write to this file instead of standard output.",
)
@click.option(
    "-f",
    "--format",
    "format_name",
    type=click.Choice(["spans", "jsonl", "npz"], case_sensitive=False),
    help="npz has the features too.  [default: by the output's suffix, else spans]",
)
@span_options
@click.option("--phase-period", type=float, default=256.0, show_default=True)
@click.option("--color/--no-color", default=None, help="[default: on a terminal, unless NO_COLOR]")
def atomize(
    file: io.BufferedReader,
    output: Path | None,
    format_name: str | None,
    max_span_bytes: int,
    pack_mode: str,
    phase_period: float,
    color: bool | None,
) -> None:
    """Cut FILE, or standard input, into spans. Its bytes are taken exactly as they are."""
    from atom_fast.atoms import Atomizer
    from atom_fast.cli._output import opened_output, write_npz

    atomizer = Atomizer(max_span_bytes, phase_period, pack_mode)
    if output == Path("-"):
        output = None
    format_name = format_name or _format_of(output)

    with opened_output(output, file) as sink:
        if format_name == "npz":
            if sink.isatty():
                raise click.ClickException("npz is binary: name a file with --output")
            write_npz(atomizer, _chunks(file, sink), sink)
            return
        colour = sink.isatty() and not os.environ.get("NO_COLOR") if color is None else color
        encoding = "utf-8" if output else sys.stdout.encoding
        for packet in atomizer.stream(_chunks(file, sink)):
            line = (
                _json_line(packet) if format_name == "jsonl" else span_line(packet, colour=colour)
            )
            sink.write(f"{line}\n".encode(encoding, errors="namereplace"))


def _format_of(output: Path | None) -> str:
    suffix = output.suffix.lower() if output else ""
    if suffix in (".json", ".npy"):
        raise click.ClickException(f"there is no {suffix} format: use .jsonl, .npz or --format")
    return _FORMAT_OF_SUFFIX.get(suffix, "spans")


def _json_line(packet: "AtomPacket") -> str:
    fields = {
        name: getattr(packet, name) for name in ("start", "end", "boundary", "level", "phase")
    }
    return json.dumps({**fields, "text": packet.text, "hex": packet.payload.hex()})


def _chunks(file: io.BufferedReader, sink: IO[bytes]) -> Iterator[bytes]:
    """Whatever has arrived. The sink is flushed before each wait, so that a pipeline keeps up."""
    chunk = file.read1(65536)
    if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        click.echo("Warning: the input looks like UTF-16, but spans are made for UTF-8.", err=True)
    while chunk:
        yield chunk
        sink.flush()
        chunk = file.read1(65536)
