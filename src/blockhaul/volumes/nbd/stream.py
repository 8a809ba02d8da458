"""A socket, with or without TLS, that one thread can read while another writes.

No call blocks for more than a tick without asking `on_idle`, which raises to end the wait.
"""

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from blockhaul.runtime.buffers import KIB, MIB, Bytes

if TYPE_CHECKING:
    import ssl

Address = str | tuple[str, int]
"""A unix socket's path, or a host and a port."""

_TICK = 0.2
_LONGEST_CONNECT = 20.0


class Stream:
    def __init__(self, address: Address, timeout: float, check: Callable[[], None]) -> None:
        self.timeout = timeout
        self.on_idle: Callable[[], None] = self.give_up_if_late
        self.last_active = time.monotonic()
        self._check = check
        self._socket = _connect(address, min(timeout, _LONGEST_CONNECT))
        self._tls_lock = threading.Lock()  # OpenSSL allows one call at a time on a connection
        self._receive: Callable[[memoryview], int] = self._receive_plain
        self._send: Callable[[memoryview], int] = self._socket.send

    def give_up_if_late(self, patience: float = 1) -> None:
        self._check()
        if time.monotonic() - self.last_active > self.timeout * patience:
            raise TimeoutError(f"it was silent for {self.timeout * patience:g} s")

    def fill(self, view: memoryview) -> None:
        self._move(self._receive, view)

    def take(self, length: int) -> bytearray:
        self.fill(memoryview(data := bytearray(length)))
        return data

    def send(self, data: Bytes) -> None:
        self._move(self._send, memoryview(data))

    def start_tls(self, context: "ssl.SSLContext", hostname: str) -> None:
        self._socket.setblocking(False)
        self._socket = tls = context.wrap_socket(
            self._socket, server_hostname=hostname, do_handshake_on_connect=False
        )

        def shake(_: memoryview) -> int:
            tls.do_handshake()
            return 1

        self._move(self._with_tls(shake), memoryview(b"."))
        self._receive, self._send = self._with_tls(tls.recv_into), self._with_tls(tls.send)

    def shut_down(self) -> None:
        """Ends the calls of other threads."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # leaves the TLS state to them

    def close(self) -> None:
        self._socket.close()

    def _move(self, call: Callable[[memoryview], int], view: memoryview) -> None:
        while view:
            try:
                count = call(view)
            except BlockingIOError:
                self.on_idle()
                continue
            if not count:
                raise ConnectionError("it closed the connection")
            self.last_active = time.monotonic()
            view = view[count:]

    def _receive_plain(self, view: memoryview) -> int:
        return self._socket.recv_into(view, 0, socket.MSG_WAITALL)

    def _with_tls(self, call: Callable[[memoryview], int]) -> Callable[[memoryview], int]:
        import ssl  # slow to import

        def attempt(view: memoryview) -> int:
            while True:
                try:
                    with self._tls_lock:
                        return call(view[: 256 * KIB])
                except ssl.SSLWantReadError:
                    event = select.POLLIN
                except ssl.SSLWantWriteError:
                    event = select.POLLOUT
                poll = select.poll()
                poll.register(self._socket, event)
                if not poll.poll(_TICK * 1000):
                    raise BlockingIOError

        return attempt


def _connect(address: Address, timeout: float) -> socket.socket:
    with contextlib.ExitStack() as stack:
        if isinstance(address, str):
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            sock.settimeout(timeout)
            sock.connect(address)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        else:
            sock = stack.enter_context(socket.create_connection(address, timeout))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # With Python's own time-outs, a large transfer would take the GIL for every few packets.
        sock.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_TICK * 1e6)))
        stack.pop_all()
    return sock
