"""Hashes and writes a shard's ids while the next ones are being made."""

import contextlib
import errno
import fcntl
import hashlib
import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

_PAGE_IDS = 2048
_BUFFERS = 4
_WRITE_IDS = 4 << 20


class Sink(contextlib.ExitStack):
    """Ask for `room`, fill its start, say how much with `commit`, and at last `finish`.

    Writes bypass the page cache where the system allows. That saves a copy and the faults of
    gigabytes of fresh pages, and leaves the inputs cached. It takes whole, aligned pages.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self.ids = 0
        self._descriptor = file.fileno()
        self._hash = hashlib.sha256()
        self._hasher = self.enter_context(ThreadPoolExecutor(1))
        self._writer = self.enter_context(ThreadPoolExecutor(1))
        self._busy: deque[tuple[NDArray[np.int16], list[Future[None]]]] = deque()
        self._buffer, self._filled = np.empty(0, np.int16), 0
        self._bypass_cache(True)

    def room(self, ids: int) -> NDArray[np.int16]:
        if self._filled >= _WRITE_IDS or self._filled + ids > len(self._buffer):
            whole = self._filled - self._filled % _PAGE_IDS
            rest = self._buffer[whole : self._filled].copy()
            if whole:
                self._hand_over(self._buffer[:whole])
            self._buffer, self._filled = self._free_buffer(len(rest) + ids), len(rest)
            self._buffer[: len(rest)] = rest
        return self._buffer[self._filled :]

    def commit(self, ids: int) -> None:
        self._filled += ids
        self.ids += ids

    def finish(self) -> str:
        """The SHA-256 of all that was written."""
        self._hand_over(self._buffer[: self._filled])
        while self._busy:
            self._wait_for_oldest()
        return self._hash.hexdigest()

    def _hand_over(self, ids: NDArray[np.int16]) -> None:
        data = ids.view(np.uint8).data
        jobs = [
            self._hasher.submit(self._hash.update, data),
            self._writer.submit(self._write, data),
        ]
        self._busy.append((self._buffer, jobs))

    def _free_buffer(self, ids: int) -> NDArray[np.int16]:
        if len(self._busy) >= _BUFFERS and len(buffer := self._wait_for_oldest()) >= ids:
            return buffer
        memory = mmap.mmap(-1, 2 * (ids + _WRITE_IDS), mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.int16)

    def _wait_for_oldest(self) -> NDArray[np.int16]:
        buffer, jobs = self._busy.popleft()
        for job in wait(jobs).done:
            job.result()
        return buffer

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:  # As for a last page that is not whole.
                if error.errno != errno.EINVAL or not self._bypasses_cache:
                    raise
                self._bypass_cache(False)

    def _bypass_cache(self, wanted: bool) -> None:
        self._bypasses_cache = wanted
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
