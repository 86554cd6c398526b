"""Writes a stream's packets as a NumPy archive, a chunk at a time."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO

import numpy as np

from atom_fast.atoms import AtomBatch, Atomizer

_SMALL_ARRAYS = {"starts": "<i8", "ends": "<i8", "boundaries": "|u1", "levels": "|u1"}
_CHUNK_BYTES = 16384  # At one byte a packet, 21 MB of features.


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
