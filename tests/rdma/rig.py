"""What the tests of RDMA share: marks, a server with no HTTP, and a link that can be cut."""

import contextlib
import socket
import threading

import pytest

from blockhaul.rdma.client import Reply
from blockhaul.rdma.server import transferred
from blockhaul.rdma.wire import CANCEL_PATH, PREPARE_PATH, TOKEN
from tests.support.guest import IS_INSIDE

ADDRESS = "10.0.2.15" if IS_INSIDE else "127.0.0.1"
WITH_GATEWAY = [pytest.mark.slow, pytest.mark.xdist_group("rdma")]
IN_GUEST = [pytest.mark.slow, pytest.mark.xdist_group("rdma-guest"), pytest.mark.guest("rdma")]


class Direct:
    """A channel whose requests go straight to an `RdmaServer` that holds one object."""

    bucket, key = "bucket", "key"

    def __init__(self, server, content=b""):
        self.server, self.content = server, content
        self.token = None
        self.released = threading.Event()

    def send(self, method, headers, path=None):
        if path == PREPARE_PATH:
            request = self.server.read_prepare(headers, ADDRESS)
            found = self.content[request.offset :][: request.size]
            buffer = found if request.op == "GET" else memoryview(bytearray(request.size))
            return Reply(200, self.server.prepare(request, buffer, "owner", self.released.set))
        if path == CANCEL_PATH:
            self.server.cancel(headers, "owner")
            return Reply(204, {})
        if path:
            with self.server.claim(headers, "owner") as session:
                session.transfer()
                if session.request.op == "PUT":
                    self.content = bytes(session.buffer)
                return Reply(200, session.reply())
        self.token = headers[TOKEN]
        window = self.server.window(self.token, ADDRESS)
        if method == "PUT":
            window.pull(buffer := memoryview(bytearray(window.size)))
            self.content = bytes(buffer)
            return Reply(200, transferred(200, window.size))
        first = int(headers["range"].removeprefix("bytes=").partition("-")[0])
        window.push(data := self.content[first:][: window.size])
        stated = f"bytes {first}-{first + len(data) - 1}/{len(self.content)}"
        return Reply(206, transferred(206, len(data)) | {"content-range": stated})


class Through:
    """A channel that is a function of the test's."""

    bucket, key = Direct.bucket, Direct.key

    def __init__(self, send):
        self.send = send


class Link:
    """Stands between the two ends of ofi-tcp. Once `budget` bytes have passed, it hangs up, or
    with `holds`, keeps the rest back until `go_on` is set."""

    def __init__(self, budget, *, holds=False):
        self.spent, self.go_on = threading.Event(), threading.Event()
        self._budget, self._holds = budget, holds
        self._sockets, self._fronts = [], {}

    def reroute(self, token):
        port = int.from_bytes(token.endpoint[2:4])
        if port not in self._fronts:
            self._sockets.append(listener := socket.create_server(("127.0.0.1", 0)))
            self._fronts[port] = listener.getsockname()[1].to_bytes(2)
            threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()
        name = token.endpoint
        return token._replace(endpoint=name[:2] + self._fronts[port] + name[4:])

    def close(self):
        self.go_on.set()
        for each in self._sockets:
            _hang_up(each)
            each.close()

    def _accept(self, listener, port):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := listener.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", port)))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14):
                self._budget -= len(data)
                if self._budget < 0 and not self.spent.is_set():
                    self.spent.set()
                    if not self._holds:
                        break
                    self.go_on.wait()
                target.sendall(data)
        _hang_up(source)
        _hang_up(target)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
