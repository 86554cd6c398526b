"""Files that are known by their bytes, so that a touch is told from an edit."""

import hashlib
import os
import time

_BLOCK = 1 << 20
_CLOCK_TICK_NS = 10_000_000


def stamp_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """While this stays the same, so do the bytes. No tool can set the ctime back."""
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class KnownFile:
    """A file that must keep its size and SHA-256. With no `digest`, the first check learns it.

    `stamp` is one that the file had while it held those bytes.
    """

    def __init__(
        self, path: str, size: int, digest: str = "", stamp: tuple[int, ...] | None = None
    ) -> None:
        self.path, self.size, self.digest, self.stamp = path, size, digest, stamp

    def is_unchanged(self) -> bool:
        """Reads the file only if its stamp has changed."""
        status = os.stat(self.path)
        if (stamp := stamp_of(status)) == self.stamp:
            return True
        if status.st_size != self.size:
            return False
        # A second write within one tick of the clock that stamps files would leave the same stamp.
        if 0 < (wait := status.st_ctime_ns + _CLOCK_TICK_NS - time.time_ns()) <= _CLOCK_TICK_NS:
            time.sleep(wait / 1e9)
        digest = hashlib.sha256()
        for offset in range(0, self.size, _BLOCK):
            digest.update(self.read(offset, _BLOCK))
        if self.digest and self.digest != digest.hexdigest():
            return False
        self.digest, self.stamp = digest.hexdigest(), stamp
        return True

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes, unchecked. No file stays open, so a reader needs no closing."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(descriptor, min(size, self.size - offset), offset)
        finally:
            os.close(descriptor)
