"""Knows the inputs by their bytes, so that a touch is no change and an edit always is one."""

import concurrent.futures
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from atom_fast._base.printable import printable
from atom_fast._base.progress import progress_bar
from atom_fast.corpus import _settings
from atom_fast.corpus._inputs import Source, stamp_of
from atom_fast.corpus._problems import CorpusError

Result = TypeVar("Result")
Known = dict[str, tuple[str, str]]  # For each path, a stamp and the digest of its bytes then.
_Part = tuple[str, int, int]  # A path, a start and an end.

_PART_BYTES = 64 << 20  # Workers share a file by these. Every fingerprint depends on the size.


class Digests:
    """The bytes of `sources` as they are now. A file with a known stamp is not read for that."""

    def __init__(
        self,
        sources: list[Source],
        known: Known,
        executor: concurrent.futures.Executor,
        progress: bool | None,
    ) -> None:
        self._sources, self._executor, self._progress = sources, executor, progress
        fresh = self._hashed(
            [each for each in sources if known.get(each.path, [""])[0] != each.stamp]
        )
        self.known = {each.path: fresh.get(each.path) or known[each.path] for each in sources}

    def undisturbed(self, run: Callable[[list[Source]], Result]) -> Result:
        """What `run` makes of the sources. Raises if their bytes have changed meanwhile.

        A file with a new stamp and the same bytes may have had others in between, as while `cp`
        writes it. So the tasks that met it keep no result, and run until two results agree.
        """
        earlier = None
        while True:
            try:
                result = run(self._sources)
            except CorpusError:
                self._refresh()  # An edit would be the real cause.
                raise
            if not self._refresh() or result == earlier:
                return result
            earlier = result

    def _refresh(self) -> bool:
        """Whether any file has a new stamp."""
        touched = {}
        for source in self._sources:
            with open(source.path, "rb", buffering=0) as file:  # NFS may answer a stat from memory.
                status = os.fstat(file.fileno())
            if stamp_of(status) != source.stamp:
                touched[source.path] = source._replace(size=status.st_size, stamp=stamp_of(status))
        for path, (_, digest) in self._hashed(list(touched.values())).items():
            if digest != self.known[path][1]:
                advice = "Restore it to resume, or start again with --overwrite"
                raise CorpusError(f"{printable(path)} changed during the build. {advice}")
        self._sources = [touched.get(source.path, source) for source in self._sources]
        return bool(touched)

    def _hashed(self, sources: list[Source]) -> Known:
        if not sources:
            return {}
        batches = list(_batches(sources))
        digests: dict[str, bytes] = {}
        with progress_bar("hashing", sum(each.size for each in sources), self._progress) as bar:
            for batch, results in zip(batches, self._executor.map(_hash, batches), strict=True):
                for (path, start, end), digest in zip(batch, results, strict=True):
                    digests[path] = hashlib.sha256(digests.get(path, b"") + digest).digest()
                    bar.update(end - start)
        return {each.path: (each.stamp, digests[each.path].hex()) for each in sources}


def _batches(sources: list[Source]) -> Iterator[list[_Part]]:
    batch: list[_Part] = []
    size = 0
    for source in sources:
        for start in range(0, max(1, source.size), _PART_BYTES):
            if size >= _PART_BYTES or len(batch) == _settings.TASK_FILES:
                yield batch
                batch, size = [], 0
            end = min(start + _PART_BYTES, source.size)
            batch.append((source.path, start, end))
            size += end - start
    yield batch


def _hash(parts: list[_Part]) -> list[bytes]:
    return [digest_of(*part) for part in parts]


def digest_of(path: str | os.PathLike[str], start: int, end: int) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for offset in range(start, end, _settings.BLOCK_BYTES):
            digest.update(os.pread(file.fileno(), min(_settings.BLOCK_BYTES, end - offset), offset))
    return digest.digest()
