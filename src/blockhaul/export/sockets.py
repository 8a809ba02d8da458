"""A client's socket, on which no call waits for more than a moment, so that deadlines are kept."""

import contextlib
import socket
import struct
import time

from blockhaul.runtime.buffers import Bytes

_TICK = 0.25


def limit_waits(client: socket.socket, timeout: float) -> None:
    """With Python's own time-outs, each call would poll first, and take the GIL twice."""
    tick = struct.pack("ll", 0, max(1000, int(min(_TICK, timeout / 8) * 1e6)))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        client.setsockopt(socket.SOL_SOCKET, option, tick)


def receive(client: socket.socket, buffer: memoryview, flags: int = 0) -> int:
    """How many bytes came. That is none after a moment of silence."""
    try:
        count = client.recv_into(buffer, 0, flags)
    except BlockingIOError:
        return 0
    if not count:
        raise ConnectionError("the client has left")
    return count


def send_all(client: socket.socket, pieces: list[Bytes], deadline: float) -> bool:
    """Whether the client took them in time. The list is used up."""
    while True:
        try:
            count = client.sendmsg(pieces, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            count = 0
        if count == sum(map(len, pieces)):
            return True
        if time.monotonic() > deadline:
            return False
        while count >= len(pieces[0]):
            count -= len(pieces.pop(0))
        pieces[0] = memoryview(pieces[0])[count:]


def shut_down(connection: socket.socket) -> None:
    """Wakes every thread that waits on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
