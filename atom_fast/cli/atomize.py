"""`atom-fast atomize`: a file's spans, for a person or for a program."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from atom_fast.cli._spans import span_line

if TYPE_CHECKING:
    from atom_fast.atoms import AtomPacket

_FORMAT_OF_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".npz": "npz"}


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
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
@click.option("-k", "--max-span-bytes", type=click.IntRange(min=1), default=32, show_default=True)
@click.option(
    "--pack-mode",
    type=click.Choice(["linguistic", "eager"], case_sensitive=False),
    default="linguistic",
    show_default=True,
)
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
    from atom_fast.cli._npz import write_npz

    atomizer = Atomizer(max_span_bytes, phase_period, pack_mode)
    if format_name is None:
        format_name = _FORMAT_OF_SUFFIX.get(output.suffix.lower(), "spans") if output else "spans"
    if output and output.is_file() and os.path.samestat(output.stat(), os.fstat(file.fileno())):
        raise click.ClickException(f"{output} is the input: choose another output file")

    with _opened(output) as sink:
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


@contextmanager
def _opened(path: Path | None) -> Iterator[IO[bytes]]:
    """Standard output, or a file that takes its name only once it is whole."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif path.exists() and not path.is_file():  # A device or a named pipe.
        with path.open("wb") as sink:
            yield sink
    else:
        target = path.resolve()
        unfinished = target.with_name(f"{target.name}.{os.getpid()}.part")
        try:
            with unfinished.open("wb") as sink:
                yield sink
            unfinished.replace(target)
        except OSError as error:
            if error.filename == str(unfinished):
                error.filename = str(path)
            raise
        finally:
            unfinished.unlink(missing_ok=True)
