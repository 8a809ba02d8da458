"""A TCP relay on loopback that holds back the start of every reply.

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

_PIPE_SIZE = 1 << 20


@contextlib.contextmanager
def relay(server_port: int, delay: float) -> Iterator[int]:
    """Yields the port to connect to."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        acceptor = _start(_accept, listener, server_port, delay)
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _accept(listener: socket.socket, server_port: int, delay: float) -> None:
    with contextlib.suppress(OSError):
        while True:
            _start(_connect, listener.accept()[0], server_port, delay)


def _connect(client: socket.socket, server_port: int, delay: float) -> None:
    asked = threading.Event()

    def hold_back() -> None:
        if asked.is_set():
            asked.clear()
            time.sleep(delay)

    with client, socket.create_connection(("127.0.0.1", server_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = _start(_pump, client, server, asked.set)
        _pump(server, client, hold_back)
        requests.join()


def _pump(source: socket.socket, sink: socket.socket, on_data: Callable[[], None]) -> None:
    read_end, write_end = os.pipe()
    with contextlib.suppress(PermissionError):  # past the user's quota, the default size will do
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    with contextlib.suppress(ConnectionError):
        while count := os.splice(source.fileno(), write_end, _PIPE_SIZE):
            on_data()
            while count:
                count -= os.splice(read_end, sink.fileno(), count)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
    os.close(read_end)
    os.close(write_end)
