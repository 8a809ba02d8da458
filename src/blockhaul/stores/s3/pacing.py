"""A socket for one request and its reply, which waits for as long as bytes keep moving.

Python's own time-out will not do. To `sendall` it is a total, and to `recv` it starts while the
kernel still holds megabytes of the upload; and a server can trickle under it for ever.
"""

import fcntl
import io
import socket
import sys
import termios
import threading
import time
from collections.abc import Callable
from typing import Any

from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import CancelledError
from blockhaul.stores.throttled import portions

MIN_RATE = KIB  # bytes a second
_SLACK = 4  # how many time-outs a transfer may fall behind that rate


class PacedSocket(io.RawIOBase):
    """Raises TimeoutError on silence or a trickle. Closing it leaves the socket open."""

    def __init__(self, sock: socket.socket, timeout: float, abandoned: threading.Event) -> None:
        self.answered = False
        self._socket = sock
        self._timeout = timeout
        self._abandoned = abandoned
        self._moved_at = time.monotonic()
        self._too_slow_at = self._moved_at + _SLACK * timeout
        sock.settimeout(min(timeout / 4, 0.5))  # how often a wait looks up

    def send_all(self, data: Bytes) -> None:
        asked = time.monotonic()
        for view in portions(data, 256):
            held_back = time.monotonic() - asked  # by our own limit, which is no fault of the link
            self._moved_at += held_back
            self._too_slow_at += held_back
            while view:
                view = view[self._transfer(self._socket.send, view) :]
            asked = time.monotonic()

    def makefile(self, mode: str) -> io.BufferedReader:
        """For HTTPResponse. Large reads bypass the reader's buffer."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._transfer(self._socket.recv_into, buffer)
        self.answered |= count > 0
        return count

    def _transfer(self, move: Callable[[memoryview], int], view: memoryview) -> int:
        queued = 0
        while not self._abandoned.is_set():
            try:
                count = move(view)
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up
                    raise
                before, queued = queued, self._unacknowledged()
                self._account(max(0, before - queued))
            else:
                if count:
                    self._account(count)
                return count
        raise CancelledError("the store was closed during a request")

    def _account(self, moved: int) -> None:
        now = time.monotonic()
        if moved:
            self._moved_at = now
            earned = self._too_slow_at + moved / MIN_RATE
            self._too_slow_at = min(earned, now + _SLACK * self._timeout)
        if now - self._moved_at >= self._timeout:
            raise TimeoutError(f"it was silent for {self._timeout:g} s")
        if now >= self._too_slow_at:
            raise TimeoutError(f"it moved less than {MIN_RATE // KIB} KiB/s")

    def _unacknowledged(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
