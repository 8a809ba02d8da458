"""A connection's socket. No wait on it is endless, and small messages share system calls."""

import socket
import threading
import time
from collections.abc import Generator, Iterable
from typing import TypeVar

from blockhaul.export import sockets
from blockhaul.runtime.buffers import KIB, Bytes

_INBOX_SIZE = 64 * KIB
_MOST_HELD = 64  # pieces

_T = TypeVar("_T")


class Link:
    """One thread receives. Any may send, while it holds `turn`."""

    def __init__(self, client: socket.socket, timeout: float) -> None:
        self._socket = client
        self.timeout = timeout
        self.turn = threading.Lock()
        self.is_closed = False
        self.failure: Exception | None = None
        """Why it was closed. The receiving thread only sees that the connection has ended."""
        self._inbox = memoryview(bytearray(_INBOX_SIZE))
        self._start = self._end = 0
        self._deadline = 0.0
        self._unsent: list[Bytes] = []
        self._is_holding = False
        sockets.limit_waits(client, timeout)

    def close(self, failure: Exception | None = None) -> None:
        if not self.is_closed:
            self.failure = failure
        self.is_closed = True
        sockets.shut_down(self._socket)

    def wait(self) -> bool:
        """Whether there is something to receive. It gives up after a moment."""
        if self.is_closed:
            raise ConnectionAbortedError
        if self._start == self._end:
            self._start, self._end = 0, self._receive(self._inbox)
        return self._start < self._end

    def peek(self) -> memoryview:
        """What has been received. It is good until the next `wait`."""
        return self._inbox[self._start : self._end]

    def skip(self, count: int) -> None:
        self._start += count

    def run(self, steps: Generator[memoryview, None, _T]) -> _T:
        """Receive one message, into the buffers that its decoder yields."""
        self._deadline = 0.0
        try:
            while True:
                buffer = next(steps)
                if (end := self._start + len(buffer)) <= self._end:
                    buffer[:] = self._inbox[self._start : end]
                    self._start = end
                else:
                    self._fill(buffer)
        except StopIteration as stop:
            message: _T = stop.value
            return message

    def hold(self, pieces: Iterable[Bytes]) -> None:
        """For the receiving thread: `send`, at the latest when it runs out of messages."""
        if self._start == self._end or len(self._unsent) >= _MOST_HELD:
            self._is_holding = False
            self.send(pieces)
        else:
            self._is_holding = True
            self._unsent += pieces

    def send(self, pieces: Iterable[Bytes]) -> None:
        unsent, self._unsent = [*self._unsent, *pieces], []
        if unsent and not sockets.send_all(self._socket, unsent, time.monotonic() + self.timeout):
            text = f"it did not take its data within {self.timeout:g} s"
            self.close(TimeoutError(text))  # nothing may follow half a message
            raise TimeoutError(text)

    def _fill(self, buffer: memoryview) -> None:
        self._deadline = self._deadline or time.monotonic() + self.timeout
        while True:
            count = min(len(buffer), self._end - self._start)
            buffer[:count] = self._inbox[self._start : self._start + count]
            self._start += count
            if len(buffer := buffer[count:]) >= _INBOX_SIZE:
                buffer = buffer[self._receive(buffer, socket.MSG_WAITALL) :]
            elif buffer:
                self.wait()
            if not buffer:
                return
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"it did not finish a message within {self.timeout:g} s")

    def _receive(self, buffer: memoryview, flags: int = 0) -> int:
        if self._is_holding:
            self._is_holding = False
            with self.turn:
                self.send(())
        return sockets.receive(self._socket, buffer, flags)
