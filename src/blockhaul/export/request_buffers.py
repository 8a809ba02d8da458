"""The memory of requests and replies in flight."""

import threading

from blockhaul.runtime.buffers import KIB, allocate, part_of


class Buffers:
    """Buffers of any size, kept for reuse up to `keep` bytes.

    Taking never waits, so that a stalled connection starves no other. Each bounds what it holds.
    """

    def __init__(self, keep: int) -> None:
        self._room = keep
        self._free: dict[int, list[memoryview]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def cost(size: int) -> int:
        """The memory behind a buffer of that size."""
        return max(4 * KIB, 1 << (size - 1).bit_length())

    def take(self, size: int) -> memoryview:
        """Exactly `size` bytes, which may hold what another connection left there."""
        whole_size = self.cost(size)
        whole = None
        with self._lock:
            if free := self._free.get(whole_size):
                whole = free.pop()
                self._room += whole_size
        return part_of(whole or allocate(whole_size), 0, size)

    def give(self, buffer: memoryview) -> None:
        whole = memoryview(buffer.obj)
        with self._lock:
            if len(whole) <= self._room:
                self._room -= len(whole)
                self._free.setdefault(len(whole), []).append(whole)
