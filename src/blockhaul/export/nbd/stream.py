"""A client's socket, which one thread reads while others take turns to send.

Between requests a client may be silent for ever. Every other wait has a deadline.
"""

import math
import socket
import threading
import time
from typing import TYPE_CHECKING, Protocol

from blockhaul.export import sockets
from blockhaul.runtime.buffers import KIB, MIB, Bytes

if TYPE_CHECKING:
    import ssl

_INBOX = 64 * KIB


class Transport(Protocol):
    def receive(self, view: memoryview, deadline: float, flags: int = 0) -> int:
        """At least one byte. MSG_WAITALL says that all of `view` is on its way."""

    def send(self, head: Bytes, body: Bytes, deadline: float) -> None: ...

    def finish(self, deadline: float) -> None:
        """Tell the client that nothing was cut off."""


class _Plain:
    def __init__(self, client: socket.socket, timeout: float) -> None:
        self._socket = client
        self._timeout = timeout
        sockets.limit_waits(client, timeout)
        if client.family == socket.AF_UNIX:  # TCP's grows by itself
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)

    def receive(self, view: memoryview, deadline: float, flags: int = 0) -> int:
        while time.monotonic() < deadline:
            if count := sockets.receive(self._socket, view, flags):
                return count
        raise TimeoutError(f"did not finish its handshake or a request in {self._timeout:g} s")

    def send(self, head: Bytes, body: Bytes, deadline: float) -> None:
        if not sockets.send_all(self._socket, [head, body], deadline):
            raise TimeoutError(f"did not take a reply in {self._timeout:g} s")

    def finish(self, deadline: float) -> None:
        pass


class Stream:
    """Only `wait` reads ahead. So nothing that was sent before TLS can pass for a part of it."""

    def __init__(self, client: socket.socket, timeout: float) -> None:
        self.sending = threading.RLock()
        """Held around several sends, it keeps them together."""
        self._socket = client
        self._timeout = timeout
        self._transport: Transport = _Plain(client, timeout)
        self._handshake_deadline: float | None = time.monotonic() + timeout
        self._inbox = memoryview(bytearray(_INBOX))
        self._unread = self._inbox[:0]

    def start_tls(self, context: "ssl.SSLContext") -> None:
        from blockhaul.export.nbd.tls import Tls  # slow to import

        self._transport = Tls(self._transport, context, self._deadline(), self._timeout)

    def end_handshake(self) -> None:
        self._handshake_deadline = None

    def has(self, length: int) -> bool:
        return len(self._unread) >= length

    def wait(self) -> None:
        """Until there is a byte to take, however long that is."""
        if not self._unread:
            self._unread = self._inbox[: self._transport.receive(self._inbox, math.inf)]

    def take(self, length: int) -> memoryview:
        """Good until the next `wait`."""
        unread = self._unread
        if len(unread) >= length:
            self._unread = unread[length:]
            return unread[:length]
        self.fill(data := memoryview(bytearray(length)))
        return data

    def fill(self, view: memoryview) -> None:
        done = min(len(view), len(self._unread))
        view[:done] = self.take(done)
        deadline = self._deadline()
        while done < len(view):
            done += self._transport.receive(view[done:], deadline, socket.MSG_WAITALL)

    def send(self, head: Bytes, body: Bytes = b"") -> None:
        with self.sending:
            try:
                self._transport.send(head, body, self._deadline())
            except BaseException:
                self.shut_down()  # no reply may follow half of one
                raise

    def finish(self) -> None:
        self._transport.finish(self._deadline())

    def shut_down(self) -> None:
        sockets.shut_down(self._socket)

    def _deadline(self) -> float:
        return self._handshake_deadline or time.monotonic() + self._timeout
