"""A TCP relay on loopback that holds back the start of every reply, or acts as a slow link.

It parses nothing: in HTTP/1.1 a reply starts with the server's first bytes after the client's.
The bytes move by splice, so they never enter this process.
"""

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

_PIPE_SIZE = 1 << 20
_TICK = 0.01


@dataclass
class Line:
    """`rate` is in bytes a second each way, for all connections together."""

    delay: float = 0.0
    rate: float | None = None
    sent: list[tuple[float, int]] = field(default_factory=list)  # when, and how many bytes
    received: list[tuple[float, int]] = field(default_factory=list)


class _Direction:
    def __init__(self, line: Line, log: list[tuple[float, int]]) -> None:
        self._line = line
        self._log = log
        self._lock = threading.Lock()
        self._free_at = 0.0

    @property
    def chunk(self) -> int:
        return min(int(self._line.rate * _TICK), _PIPE_SIZE) if self._line.rate else _PIPE_SIZE

    def carry(self, count: int) -> None:
        if rate := self._line.rate:
            with self._lock:
                now = time.monotonic()
                # A thread that wakes late may make up for it, as a queue on a real link would.
                due = self._free_at = max(self._free_at, now - 2 * _TICK) + count / rate
            time.sleep(max(0.0, due - now))
        self._log.append((time.monotonic(), count))


@contextlib.contextmanager
def relay(server_port: int, line: Line) -> Iterator[int]:
    """Yields the port to connect to."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        acceptor = _start(_accept, listener, server_port, line)
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _accept(listener: socket.socket, server_port: int, line: Line) -> None:
    ways = _Direction(line, line.sent), _Direction(line, line.received)
    with contextlib.suppress(OSError):
        while True:
            _start(_connect, listener.accept()[0], server_port, line.delay, *ways)


def _connect(
    client: socket.socket, server_port: int, delay: float, up: _Direction, down: _Direction
) -> None:
    asked = threading.Event()

    def hold_back() -> None:
        if asked.is_set():
            asked.clear()
            time.sleep(delay)

    with client, socket.create_connection(("127.0.0.1", server_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = _start(_pump, client, server, asked.set, up)
        _pump(server, client, hold_back, down)
        requests.join()


def _pump(
    source: socket.socket, sink: socket.socket, on_data: Callable[[], None], way: _Direction
) -> None:
    read_end, write_end = os.pipe()
    with contextlib.suppress(PermissionError):  # past the user's quota, the default size will do
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    with contextlib.suppress(ConnectionError):
        while count := os.splice(source.fileno(), write_end, way.chunk):
            on_data()
            way.carry(count)
            while count:
                count -= os.splice(read_end, sink.fileno(), count)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
    os.close(read_end)
    os.close(write_end)
