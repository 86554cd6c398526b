"""Options that several commands share, and the small text files that options name."""

import codecs
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from atom_fast._contract.params import DECLARATIONS

TEXT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_MOST_BYTES = 64 << 20


def span_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--pack-mode",
        type=click.Choice(["linguistic", "eager"], case_sensitive=False),
        default="linguistic",
        show_default=True,
    )(command)
    return click.option(
        "-k", "--max-span-bytes", type=click.IntRange(min=1), default=32, show_default=True
    )(command)


def sampling_options(command: Callable[..., None]) -> Callable[..., None]:
    """An option for each sampling parameter that declares one."""
    for name, declared in reversed(DECLARATIONS.items()):
        if (option := declared.option) is not None:
            is_list = declared.default == ()
            command = click.option(
                option.flag or f"--{name.replace('_', '-')}",
                name,
                type=option.type,
                multiple=is_list,
                help=option.help,
                **({} if is_list else {"default": declared.default}),
            )(command)
    return command


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and CRLF becomes LF."""
    with path.open("rb") as file:
        raw = file.read(_MOST_BYTES + 1)
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES >> 20} MiB")
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "UTF-16" if is_wide else "UTF-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding).count("\n") + 1
        raise ValueError(f"{path}, line {line}: not {encoding}. Save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL, as in UTF-16. Save the file as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before any complaint about its text."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


@contextlib.contextmanager
def text_of(path: Path) -> Iterator[str]:
    text = read_text(path)
    with naming(path):
        yield text
