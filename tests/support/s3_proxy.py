"""A loopback proxy in front of MinIO, with which a test watches requests and injects faults.

    with S3Proxy(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.hook = first(2, lambda request: s3_error(503, "SlowDown"), method="PUT")

The hook is called with each Request, on that connection's thread. It returns None to pass the
request on, a Reply, DROP or STALL. `request.forward()` gives MinIO's own Reply, to alter or lose.
The proxy also serves as `http_proxy` and `https_proxy`. It connects to its upstream alone.
"""

import contextlib
import http.client
import itertools
import select
import socket
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

DROP = object()  # close the connection with no reply
STALL = object()  # say nothing until the proxy is closed


@dataclass
class Reply:
    """Header names are in lower case. A `body` that is not bytes is sent piece by piece, as it
    is, and then the connection is closed."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Iterable[bytes] = b""
    close: bool = False  # close afterwards without notice, and leave an unread upload unread


def s3_error(status, code, message="Injected by a test.", **fields):
    fields = {"Code": code, "Message": message, **fields}
    elements = "".join(f"<{name}>{escape(text)}</{name}>" for name, text in fields.items())
    return Reply(status, {"content-type": "application/xml"}, f"<Error>{elements}</Error>".encode())


def first(count, hook, method=None):
    """A hook that applies `hook` to the first `count` requests, of any method or of one."""
    seen = itertools.count()
    return lambda request: (
        hook(request) if method in (None, request.method) and next(seen) < count else None
    )


class Request:
    def __init__(self, handler):
        url = urlsplit(handler.path)
        self.method = handler.command
        self.target = handler.path  # as it was sent
        self.path = unquote(url.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.headers = {name.lower(): value for name, value in handler.headers.items()}
        self.stream = handler.rfile  # a hook that reads the upload from here sets `body`
        self._origin_form = url._replace(scheme="", netloc="").geturl()
        self._upstream = handler.upstream

    @property
    def size(self):
        return int(self.headers.get("content-length", 0))

    @property
    def body(self):
        """Read at first use. The log does not keep it."""
        if "_body" not in vars(self):
            self._body = self.stream.read(self.size)
        return self._body

    @body.setter
    def body(self, body):
        self._body = body

    def forward(self):
        self._upstream.request(self.method, self._origin_form, self.body, self.headers)
        response = self._upstream.getresponse()
        headers = {name.lower(): value for name, value in response.getheaders()}
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        if self.method != "HEAD":  # where it is the object's size
            headers.pop("content-length", None)
        return Reply(response.status, headers, response.read())


class S3Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream, hook=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(upstream)
        self.hook = hook
        self.requests = []
        self.connections = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.hang_up()
        self.server_close()

    def hang_up(self):
        """Close every connection, as a server does with idle ones."""
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        self.upstream = http.client.HTTPConnection(self.server.upstream.netloc)
        # Clients hang up at any moment, and MinIO then does too.
        with contextlib.closing(self.upstream), contextlib.suppress(ConnectionError):
            super().handle()

    def _serve(self):
        request = Request(self)
        self.server.requests.append(request)
        hook = self.server.hook
        reply = hook(request) if hook else None
        if reply is None and request.method == "CONNECT":
            self._tunnel()
        elif reply is STALL:
            self.server.closing.wait()
        elif reply is not DROP:
            reply = reply or request.forward()
            if not reply.close:
                _ = request.body
            request.body = None
            self._send(reply)
            if not reply.close and isinstance(reply.body, bytes):
                return
        self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = _serve  # noqa: N815

    def _send(self, reply):
        whole = isinstance(reply.body, bytes)
        length = {"content-length": len(reply.body)} if whole else {}
        self.send_response_only(reply.status)
        for name, value in (length | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in [reply.body] if whole else reply.body:
            self.wfile.write(piece)

    def _tunnel(self):
        self.upstream.connect()
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        other = {self.connection: self.upstream.sock, self.upstream.sock: self.connection}
        while True:
            for end in select.select(list(other), [], [])[0]:
                if not (data := end.recv(1 << 16)):
                    return
                other[end].sendall(data)

    def log_message(self, *_):
        pass
