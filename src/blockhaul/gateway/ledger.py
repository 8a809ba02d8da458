"""Numbers that the processes of one gateway share, so that limits hold for them together."""

import contextlib
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator

from blockhaul.runtime.shared_memory import memory_file

_ROW = struct.Struct("4d")


class Ledger:
    """Make it before forking. Its locks are a process's, so use it from one thread of each."""

    def __init__(self) -> None:
        self._fd = memory_file()

    @contextlib.contextmanager
    def row(self, name: str) -> Iterator[list[float]]:
        """Four numbers, at first zero, to change at will. Do not await while you hold them."""
        # The file is sparse, so a hash of 56 bits can be a place in it, and no table is needed.
        place = int.from_bytes(hashlib.blake2s(name.encode(), digest_size=7).digest()) * _ROW.size
        fcntl.lockf(self._fd, fcntl.LOCK_EX, _ROW.size, place)
        try:
            stored = os.pread(self._fd, _ROW.size, place).ljust(_ROW.size, b"\0")
            numbers = list(_ROW.unpack(stored))
            yield numbers
            os.pwrite(self._fd, _ROW.pack(*numbers), place)
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, _ROW.size, place)

    def close(self) -> None:
        os.close(self._fd)
