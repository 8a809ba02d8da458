"""Page-aligned buffers, reused so that memory stays bounded and pages are faulted in once."""

import contextlib
import ctypes
import gc
import mmap
import os
import threading
from collections.abc import Callable, Iterator

Bytes = bytes | bytearray | memoryview

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

TIDY_EVERY = 30
"""Seconds after which a service gives back the memory that a burst of work left it with."""

_ZEROS = bytes(4 * KIB)
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)
_memcmp = _libc.memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def allocate(size: int) -> memoryview:
    """A zeroed buffer that suits direct I/O and takes memory only where it is touched."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(region)


def limit_heaps() -> None:
    """For a service, before it starts threads.

    glibc would make eight heaps for each core. Each keeps megabytes that no trim takes.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (set_option := getattr(_libc, "mallopt", None)):
        set_option(_M_ARENA_MAX, 2)


def give_back_memory() -> None:
    """For a service. Neither Python nor glibc would do it while the service idles."""
    gc.collect()  # an error and its frames form a cycle, which holds the job's buffers
    if trim := getattr(_libc, "malloc_trim", None):  # musl keeps nothing back
        trim(0)


def give_back_pages(whole: memoryview, start: int, length: int) -> None:
    """That part of what `allocate` gave takes no memory until it is touched, and reads as zeros."""
    assert isinstance(whole.obj, mmap.mmap)
    whole.obj.madvise(mmap.MADV_DONTNEED, start, length)


def part_of(whole: memoryview, start: int, length: int) -> memoryview:
    """A slice of what `allocate` gave, for another thread.

    Plain slices share a counter that free-threaded Python does not lock (CPython gh-155606).
    """
    return memoryview(whole.obj)[start : start + length]


def address_of(view: memoryview) -> int:
    """Where a writable, non-empty buffer starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def is_zero(view: memoryview) -> bool:
    """Whether a writable buffer holds only zeros. Data is told apart in its first bytes."""
    head = len(_ZEROS)
    if not _ZEROS.startswith(view[:head]):
        return False
    if len(view) <= head:
        return True
    # Comparing the buffer with itself, shifted, reads it once and releases the GIL.
    start = address_of(view)
    return bool(_memcmp(start, start + head, len(view) - head) == 0)


def fill_zeros(view: memoryview) -> None:
    if view:
        ctypes.memset(address_of(view), 0, len(view))


class BufferPool:
    """At most `count` buffers of one size. `take` waits for one to be given back."""

    def __init__(self, size: int, count: int, make: Callable[[int], memoryview] = allocate) -> None:
        self.size = size
        self._make = make
        self._free: list[memoryview] = []
        self._permits = threading.Semaphore(count)

    def take(self) -> memoryview:
        self._permits.acquire()
        try:
            return self._free.pop()  # the last one used is the likeliest to be in a CPU cache
        except IndexError:
            return self._make(self.size)

    def give(self, buffer: memoryview) -> None:
        self._free.append(buffer)
        self._permits.release()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        buffer = self.take()
        try:
            yield buffer
        finally:
            self.give(buffer)


class Arena:
    """Buffers of any size out of one region: many small, or a few large. Takers wait in turn."""

    _GRAIN = 64 * KIB

    def __init__(self, size: int) -> None:
        self._taken = bytearray(self._grains(size))
        self._region = allocate(len(self._taken) * self._GRAIN)
        self._turn = threading.Lock()
        self._freed = threading.Condition()

    def _grains(self, size: int) -> int:
        return max(1, -(-size // self._GRAIN))

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[memoryview]:
        count = self._grains(size)
        if count > len(self._taken):
            raise ValueError(f"{size} bytes do not fit in the arena")
        with self._turn, self._freed:
            while (first := self._taken.find(bytes(count))) < 0:
                self._freed.wait()
            self._taken[first : first + count] = b"\1" * count
        try:
            yield part_of(self._region, first * self._GRAIN, size)
        finally:
            with self._freed:
                self._taken[first : first + count] = bytes(count)
                self._freed.notify()
