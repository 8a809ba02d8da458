"""HTTP to one server, on kept-alive connections, from and into the caller's own buffers.

Whatever goes wrong on the network leaves here as a StoreError.
"""

import base64
import contextlib
import http.client
import os
import re
import socket
import ssl
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast
from urllib.parse import SplitResult, unquote, urlsplit

from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import StoreError, TransientStoreError, UnreachableError, UsageError
from blockhaul.stores.s3.pacing import PacedSocket

_PORTS = {"http": 80, "https": 443}
_LONGEST_IDLE = 60.0  # after that, a NAT may have forgotten the connection without a word
_BROKEN = (ConnectionError, ssl.SSLError)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port in (None, _PORTS[self.scheme]) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def split_url(text: str, what: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text.strip())
        plain = re.fullmatch(r"[!-~]+", url.geturl()) and not url.query and not url.fragment
        if plain and url.scheme in _PORTS and (url.hostname or "").encode("idna") and url.port != 0:
            return url
    raise UsageError(f"{what} is not a valid URL; give http://host:port or https://host:port")


def quotable(text: str) -> str:
    """Text from a server, made short and safe for a terminal."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * KIB]).split())
    return text if len(text) <= 200 else text[:200] + "..."


class Response:
    """A body that breaks off raises; it never just reads short."""

    def __init__(self, raw: http.client.HTTPResponse) -> None:
        self.status = raw.status
        self.headers = raw.headers
        self.length = raw.length
        self.delimited = raw.length is not None or bool(raw.chunked)
        self._raw = raw

    def read_into(self, buffer: memoryview) -> int:
        count = self._raw.readinto(buffer)
        if count < len(buffer) and self._raw.length:
            raise http.client.IncompleteRead(b"")
        return count

    def read(self, limit: int) -> bytes:
        """The body, or its first `limit` bytes."""
        if self._raw.length is not None and self._raw.length <= limit:
            return self._raw.read()
        body, piece = bytearray(), memoryview(bytearray(64 * KIB))
        while len(body) < limit and (count := self.read_into(piece[: limit - len(body)])):
            body += piece[:count]
        return bytes(body)


class Transport:
    """Safe to call from many threads. Each request in flight has a connection to itself."""

    def __init__(self, origin: Origin, timeout: float, ca_bundle: str | None) -> None:
        self._origin = origin
        self._timeout = timeout
        self._tls = _tls_context(ca_bundle) if origin.scheme == "https" else None
        self._proxy, self._proxy_headers = _find_proxy(origin)
        self._peer = f"{origin} (through the proxy {self._proxy})" if self._proxy else str(origin)
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._private = threading.local()
        self._abandoned = threading.Event()

    @contextlib.contextmanager
    def exchange(
        self, method: str, target: str, headers: Callable[[], Mapping[str, str]], body: Bytes
    ) -> Iterator[Response]:
        """`headers` is called each time that the request is sent."""
        idle = getattr(self._private, "idle", self._idle)
        abandoned, sock = self._abandoned, _take(idle) or _take(self._idle)
        try:
            while True:
                head = self._head(method, target, headers(), len(body))
                reused, sock = sock is not None, sock or self._connect()
                paced = PacedSocket(sock, self._timeout, abandoned)
                try:
                    raw = _ask(paced, method, head, body)
                    break
                except _BROKEN:
                    if not reused or paced.answered:
                        raise
                    sock.close()  # the server closed it while it was idle
                    sock = None
            yield Response(raw)
            finished = raw.status >= 200 and (raw.isclosed() or raw.length == 0)
            if finished and not raw.will_close and not abandoned.is_set():
                idle.append((sock, time.monotonic()))
                sock = None
        except (OSError, http.client.HTTPException) as error:
            raise TransientStoreError(
                f"a request to {self._peer} failed: {_cause(error)}"
            ) from None
        finally:
            if sock:
                sock.close()

    @contextlib.contextmanager
    def one_connection(self) -> Iterator[None]:
        """This thread's requests follow each other on one connection, unless that breaks."""
        self._private.idle = deque()
        try:
            yield
        finally:
            self._idle.extend(vars(self._private).pop("idle"))

    def own_address(self) -> str:
        """The local IP address of connections to the server. Sends no request."""
        sock = _take(self._idle) or self._connect()
        address: str = sock.getsockname()[0]
        self._idle.append((sock, time.monotonic()))
        return address

    def close(self) -> None:
        """Close idle connections, and cancel the requests in flight."""
        self._abandoned.set()
        self._abandoned = threading.Event()
        while sock := _take(self._idle):
            sock.close()

    def _head(self, method: str, target: str, headers: Mapping[str, str], length: int) -> bytes:
        headers = {**headers, "accept-encoding": "identity", "user-agent": "blockhaul"}
        if length or method in ("PUT", "POST"):
            headers["content-length"] = str(length)
        if self._proxy and not self._tls:
            target = f"{self._origin}{target}"
            headers |= self._proxy_headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()

    def _connect(self) -> socket.socket:
        hop = self._proxy or self._origin
        port = hop.port or _PORTS[hop.scheme]
        connection = http.client.HTTPConnection(hop.host, port, self._timeout)
        if self._proxy and self._tls:
            far_port = self._origin.port or _PORTS["https"]
            connection.set_tunnel(self._origin.host, far_port, self._proxy_headers)
        try:
            connection.connect()  # sets TCP_NODELAY
            if self._tls:
                return self._tls.wrap_socket(connection.sock, server_hostname=self._origin.host)
            return cast(socket.socket, connection.sock)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise self._not_connected(error) from None

    def _not_connected(self, error: Exception) -> StoreError:
        failed = f"cannot connect to {self._peer}"
        if isinstance(error, ssl.SSLCertVerificationError):
            return StoreError(
                f"{failed}: its certificate is not trusted ({error.verify_message}); check the "
                "endpoint, or name its certificate authority in AWS_CA_BUNDLE"
            )
        if getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return StoreError(f"{failed}: it does not speak TLS; check the scheme and the port")
        if re.match(r"Tunnel connection failed: 40[1357]", str(error)):
            return StoreError(f"{failed}: {_cause(error)}; check https_proxy and no_proxy")
        return UnreachableError(f"{failed}: {_cause(error)}")


def _take(idle: deque[tuple[socket.socket, float]]) -> socket.socket | None:
    with contextlib.suppress(IndexError):
        while True:
            sock, since = idle.pop()  # the latest has the widest TCP window
            if time.monotonic() - since < _LONGEST_IDLE:
                return sock
            sock.close()
    return None


def _ask(paced: PacedSocket, method: str, head: bytes, body: Bytes) -> http.client.HTTPResponse:
    response = http.client.HTTPResponse(cast(socket.socket, paced), method=method)
    try:
        paced.send_all(head)
        paced.send_all(body)
    except OSError:
        # A server that refuses an upload may say why and then stop listening.
        with contextlib.suppress(OSError, http.client.HTTPException):
            response.begin()
            if response.status >= 300:
                response.will_close = True
                return response
        raise
    response.begin()
    return response


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return quotable(error.strerror or str(error))
    if isinstance(error, http.client.IncompleteRead):
        return "its reply broke off"
    return "its reply is not HTTP"


def _tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    try:
        if ca_bundle and os.path.isdir(ca_bundle):
            return ssl.create_default_context(capath=ca_bundle)
        return ssl.create_default_context(cafile=ca_bundle and os.path.expanduser(ca_bundle))
    except OSError as error:
        raise UsageError(
            f"cannot load certificates from {ca_bundle}: {_cause(error)}; point AWS_CA_BUNDLE at "
            "a PEM file"
        ) from None


def _find_proxy(origin: Origin) -> tuple[Origin | None, dict[str, str]]:
    """The proxy for a server, if it has one, and the headers that the proxy needs."""
    text = urllib.request.getproxies().get(origin.scheme)
    if not text or urllib.request.proxy_bypass(origin.authority):
        return None, {}
    url = split_url(text if "://" in text else f"http://{text}", f"{origin.scheme}_proxy")
    if url.scheme != "http":
        raise UsageError(f"a proxy cannot be reached by TLS; set {origin.scheme}_proxy=http://...")
    headers = {}
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["proxy-authorization"] = f"Basic {base64.b64encode(login).decode()}"
    return Origin(url.scheme, url.hostname or "", url.port), headers
