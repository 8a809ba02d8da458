"""The sessions between PREPARE and READY. One that is not claimed in time ends by itself."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Hashable

from blockhaul.rdma import checksum
from blockhaul.rdma.addresses import Address, local_toward, plain
from blockhaul.rdma.errors import RdmaError, RequestError
from blockhaul.rdma.verbs.device import Port, find_ports
from blockhaul.rdma.verbs.queue_pair import QueuePair
from blockhaul.rdma.wire import (
    Headers,
    Prepare,
    RcToken,
    rc_checksum,
    rc_field,
    rc_headers,
    rc_hex,
)
from blockhaul.runtime.buffers import MIB, Bytes

MOST_SESSIONS = 256
_SLOWEST = 16 * MIB  # bytes a second. The one write shows no progress, so it gets a deadline


class Session:
    def __init__(
        self,
        request: Prepare,
        buffer: Bytes,
        pair: QueuePair,
        timeout: float,
        resources: contextlib.ExitStack,
    ) -> None:
        self.request = request
        self.buffer = buffer
        self._pair = pair
        self._timeout = timeout + len(buffer) / _SLOWEST
        self._resources = resources
        self._peer = request.token
        self._window = (0, 0)

    def note_ready(self, headers: Headers) -> None:
        number = rc_hex(headers, "qpn", 8)
        if rc_hex(headers, "cookie", 8) != self.request.cookie:
            raise RequestError(403, "AccessDenied", "that is not the session's cookie")
        if not number or self._peer.number not in (0, number):
            raise ValueError("x-amz-rdma-qpn is not the token's")
        self._peer = self._peer._replace(number=number)
        if self.request.op == "GET":
            self._window = rc_hex(headers, "mr-addr", 16), rc_hex(headers, "mr-rkey", 8)

    def transfer(self) -> None:
        """Afterwards the client cannot reach the buffer, so what is checked is what is stored."""
        request = self.request
        try:
            if not request.token.number:
                self._pair.connect(self._peer, request.psn)
            if request.op == "GET":
                self._pair.start_write(*self._window, request.cookie)
            if self._pair.wait(request.cookie, self._timeout) != len(self.buffer):
                raise RdmaError("the client wrote less than it announced")
        except RdmaError as error:
            raise RequestError(500, "RDMATransferFailed", str(error)) from None
        finally:
            self._pair.close()

    def reply(self, etag: str = "") -> dict[str, str]:
        fields = {
            "cookie": f"{self.request.cookie:08x}",
            "bytes_transferred": str(len(self.buffer)),
        }
        if self.request.op == "PUT":
            fields["checksum"] = rc_checksum(self.buffer)
        return rc_headers(**fields, **({"etag": etag} if etag else {}))

    def end(self) -> None:
        self._resources.close()


class Sessions:
    def __init__(self, local: Address | None, timeout: float) -> None:
        self._ports = find_ports(local)
        checksum.load()
        self._timeout = timeout
        self._permits = threading.Semaphore(MOST_SESSIONS)
        self._lock = threading.Lock()
        self._waiting: dict[tuple[str, Hashable], tuple[Session, threading.Timer]] = {}

    def host_of(self, token: RcToken) -> Address | None:
        """None where every port is InfiniBand's, on which a GID is no IP address."""
        return plain(token.gid) if any(port.address for port in self._ports) else None

    def prepare(
        self, request: Prepare, buffer: Bytes, owner: Hashable, release: Callable[[], None]
    ) -> dict[str, str]:
        with contextlib.ExitStack() as stack:
            stack.callback(release)
            if not self._permits.acquire(blocking=False):
                raise RequestError(503, "SlowDown", "too many RDMA sessions are open")
            stack.callback(self._permits.release)
            pair = QueuePair(self._port_for(request.token), buffer, receives=request.op == "PUT")
            stack.callback(pair.close)
            if request.token.number:  # now, so that the client's first packets are not dropped
                pair.connect(request.token, request.psn)
            session = Session(request, buffer, pair, self._timeout, stack.pop_all())
        name = secrets.token_hex(16)
        expiry = threading.Timer(self._timeout, self.cancel, (name, owner))
        expiry.daemon = True
        with self._lock:
            self._waiting[name, owner] = session, expiry
        expiry.start()
        return rc_headers(
            reply=f"200:{pair.token}",
            session=name,
            psn=f"{pair.psn:06x}",
            qpn=f"{pair.token.number:x}",
            mr_addr=f"{pair.address:x}",
            mr_rkey=f"{pair.key:x}",
        )

    def claim(self, headers: Headers, owner: Hashable) -> Session:
        if not (session := self._take(rc_field(headers, "session"), owner)):
            raise RequestError(
                404, "NoSuchSession", "the session has ended, or is another server's"
            )
        try:
            session.note_ready(headers)
        except BaseException:
            session.end()
            raise
        return session

    def cancel(self, name: str, owner: Hashable) -> None:
        if session := self._take(name, owner):
            session.end()

    def close(self) -> None:
        with self._lock:
            waiting = list(self._waiting)
        for name, owner in waiting:
            self.cancel(name, owner)

    def _take(self, name: str, owner: Hashable) -> Session | None:
        with self._lock:
            if not (found := self._waiting.pop((name, owner), None)):
                return None
        session, expiry = found
        expiry.cancel()
        return session

    def _port_for(self, token: RcToken) -> Port:
        host = self.host_of(token)
        local = local_toward(host) if host and len(self._ports) > 1 else None
        return next((port for port in self._ports if port.address == local), self._ports[0])
