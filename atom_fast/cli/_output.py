"""Where a command writes: standard output, or a file that takes its name only once it is whole."""

import io
import os
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import click


@contextmanager
def opened_output(path: Path | None, source: IO[bytes]) -> Iterator[IO[bytes]]:
    """Refuses to write to the file that `source` reads."""
    if path is None and sys.stdout is None:
        raise click.ClickException("standard output is closed")
    destination = _identity(sys.stdout if path is None else path)
    is_regular = destination is not None and stat.S_ISREG(destination.st_mode)
    if is_regular and _same(destination, source):
        raise click.ClickException(f"{path or 'standard output'} is the input: choose another file")

    # Replacing the file behind /dev/stdout would lose what the shell had appended to it.
    standard = [each for each in (sys.stdout, sys.stderr) if _same(destination, each)]
    if path is None or standard:
        with _standard_stream(standard[0] if standard else sys.stdout) as sink:
            yield sink
    elif destination is not None and not is_regular:  # A device or a named pipe.
        with path.open("wb") as sink:
            yield sink
    else:
        with _exit_on_sigterm(), _whole_file(path) as sink:
            yield sink


def _identity(file: Any) -> os.stat_result | None:
    with suppress(OSError, AttributeError):
        return file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    return None


def _same(identity: os.stat_result | None, stream: Any) -> bool:
    other = _identity(stream)
    return identity is not None and other is not None and os.path.samestat(identity, other)


class _Forward(io.RawIOBase):
    """Hides seeking: in append mode, a seek seems to work and does nothing."""

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink = sink

    def write(self, data: Any) -> int:
        return self._sink.write(data)

    def flush(self) -> None:
        self._sink.flush()

    def isatty(self) -> bool:
        return self._sink.isatty()

    def close(self) -> None:
        """The stream is the process's, and stays open."""


@contextmanager
def _standard_stream(stream: Any) -> Iterator[IO[bytes]]:
    try:
        yield cast(IO[bytes], _Forward(stream.buffer))
        stream.buffer.flush()
    except OSError:
        try:
            stream.buffer.flush()
        except OSError:  # Python would try the same bytes again at exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


@contextmanager
def _whole_file(path: Path) -> Iterator[IO[bytes]]:
    target = path.resolve()
    unfinished = target.with_name(f"{target.name}.{os.getpid()}.part")
    try:
        with unfinished.open("wb") as sink:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield sink
        unfinished.replace(target)
    except OSError as error:
        if error.filename == str(unfinished):
            error.filename = str(path)
        raise
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """An exit unwinds, and so removes the unfinished file."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
