"""Files in memory, and buffers that child processes see too, so that only offsets pass to them."""

import ctypes
import mmap
import os
import threading

from blockhaul.runtime.buffers import address_of

_CLOSE_ON_EXEC = 1


def memory_file() -> int:
    """Portable builds of Python, such as conda's, have no `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"blockhaul", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


class SharedRegion:
    """It takes memory only where it is touched, and has no name by which others could open it."""

    def __init__(self, size: int) -> None:
        self.fd = memory_file()
        os.ftruncate(self.fd, size)
        self._lock = threading.Lock()
        self._used = 0
        self._origins: dict[object, int] = {}  # for each mapping, where offset 0 would lie

    def allocate(self, size: int) -> memoryview:
        """`size` is a whole number of pages."""
        with self._lock:
            buffer = memoryview(mmap.mmap(self.fd, size, offset=self._used))
            self._origins[buffer.obj] = address_of(buffer) - self._used
            self._used += size
            return buffer

    def offset_of(self, buffer: memoryview) -> int:
        return address_of(buffer) - self._origins[buffer.obj]

    def close(self) -> None:
        """Its buffers stay valid for as long as they are held."""
        os.close(self.fd)


def map_region(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, 0))
