"""Buffers that child processes see too, so that only offsets pass between them."""

import mmap
import os
import threading

from blockhaul.runtime.buffers import address_of


class SharedRegion:
    """It takes memory only where it is touched, and has no name by which others could open it."""

    def __init__(self, size: int) -> None:
        self.fd = os.memfd_create("blockhaul")
        os.ftruncate(self.fd, size)
        self._view = map_region(self.fd)
        self._start = address_of(self._view)
        self._lock = threading.Lock()
        self._used = 0

    def allocate(self, size: int) -> memoryview:
        """`size` is a whole number of pages."""
        with self._lock:
            self._used += size
            return self._view[self._used - size : self._used]

    def offset_of(self, buffer: memoryview) -> int:
        return address_of(buffer) - self._start

    def close(self) -> None:
        """Its buffers stay valid for as long as they are held."""
        os.close(self.fd)


def map_region(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0))
