"""The far end of a connection, which says its piece and leaves."""

import io
import socket
import struct


class Peer:
    """As much of a socket as our servers and clients use. What they send is dropped."""

    family = socket.AF_INET

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def recv_into(self, buffer, count=0, flags=0):
        return self._data.readinto(buffer)

    def recv(self, count, flags=0):
        return self._data.read(count)

    def sendmsg(self, pieces, *_):
        return sum(map(len, pieces))

    def getsockname(self):
        return "127.0.0.1", 4420

    def getsockopt(self, *_):
        return struct.pack("iII", 0, 0, 0)

    def _ignore(self, *_):
        pass

    sendall = setsockopt = settimeout = shutdown = _ignore


def socket_with(data):
    """A real socket, with `data` waiting in it. Close both that are returned."""
    ours, theirs = socket.socketpair()
    theirs.sendall(data)
    theirs.shutdown(socket.SHUT_WR)
    return ours, theirs
