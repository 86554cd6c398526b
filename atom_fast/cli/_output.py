"""Where `atomize` writes, and the NumPy archive that it can write there."""

import io
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import click
import numpy as np

from atom_fast._base.files import whole_file
from atom_fast.atoms import AtomBatch, Atomizer

_SMALL_ARRAYS = {"starts": "<i8", "ends": "<i8", "boundaries": "|u1", "levels": "|u1"}
_CHUNK_BYTES = 16384  # At one byte a packet, 21 MB of features.


@contextmanager
def opened_output(path: Path | None, source: IO[bytes]) -> Iterator[IO[bytes]]:
    """Standard output, or a file that takes its name once it is whole. Never `source`'s file."""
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
        with _exit_on_sigterm(), whole_file(path, sync=False) as sink:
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


@contextmanager
def _array(archive: zipfile.ZipFile, name: str, dtype: str, *shape: int) -> Iterator[IO[bytes]]:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        yield member


def _batches(atomizer: Atomizer, text: IO[bytes]) -> Iterator[AtomBatch]:
    atomizer.reset()
    text.seek(0)
    for chunk in iter(partial(text.read, _CHUNK_BYTES), b""):
        yield atomizer.atomize(chunk, reset=False, flush=False)
    yield atomizer.atomize(b"", reset=False)


def write_npz(atomizer: Atomizer, chunks: Iterable[bytes], output: IO[bytes]) -> None:
    """An array's header gives its length, so a first pass counts the packets and keeps the text.

    The features, which are nearly all of the archive, then go straight to `output`.
    """
    with ExitStack() as stack:
        spools = {
            name: stack.enter_context(tempfile.TemporaryFile()) for name in ["text", *_SMALL_ARRAYS]
        }
        for chunk in chunks:
            atomizer.advance(chunk)
            spools["text"].write(chunk)
        atomizer.encode_bytes(b"", reset=False)
        count, size = atomizer.packet_count, atomizer.position

        archive = stack.enter_context(zipfile.ZipFile(output, "w"))
        with _array(archive, "features", "<f4", count, atomizer.feature_dim) as features:
            for batch in _batches(atomizer, spools["text"]):
                features.write(batch.features.numpy().ravel().data)
                for name in _SMALL_ARRAYS:
                    spools[name].write(getattr(batch, name).numpy().data)
        for name, spool in spools.items():
            length = size if name == "text" else count
            with _array(archive, name, _SMALL_ARRAYS.get(name, "|u1"), length) as member:
                spool.seek(0)
                shutil.copyfileobj(spool, member)
