"""TLS in which both ends show a certificate, from a directory that is laid out as QEMU's.

OpenSSL allows one call at a time on a connection. So it works on memory, and its lock is never
held while the socket is waited for.
"""

import contextlib
import os
import ssl
import threading
import time
from typing import TYPE_CHECKING

from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text
from blockhaul.wire.nbd import ProtocolError

if TYPE_CHECKING:
    from blockhaul.export.nbd.stream import Transport

_RECORD = 16 * KIB
_RECORD_HEADER = 5  # which ends with the length of the rest
_PIECE = 256 * KIB


def load_context(folder: str) -> ssl.SSLContext:
    if not folder:
        raise UsageError("--tls-certificates is empty; give a directory of PEM files")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 0
    name = "ca-cert.pem"
    try:
        context.load_verify_locations(os.path.join(folder, name))
        if os.path.lexists(revoked := os.path.join(folder, name := "ca-crl.pem")):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
        name = "server-cert.pem and server-key.pem"
        own, key = (os.path.join(folder, f"server-{part}.pem") for part in ("cert", "key"))
        context.load_cert_chain(own, key, lambda: b"")  # or OpenSSL would ask for a password
    except OSError as error:
        raise UsageError(
            f"cannot load {name} from {path_text(folder)}: {error.strerror}; "
            "--tls-certificates is a directory of PEM files with no password"
        ) from error
    return context


class Tls:
    """A Transport over another. Making it does the handshake."""

    def __init__(
        self, inner: "Transport", context: ssl.SSLContext, deadline: float, timeout: float
    ) -> None:
        self._inner = inner
        self._timeout = timeout
        self._header, self._body_to_come = b"", 0  # of a record that has begun
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._lock = threading.Lock()
        self._records = memoryview(bytearray(_PIECE))
        while not self._shake(deadline):
            self._fetch(deadline)

    def receive(self, view: memoryview, deadline: float, flags: int = 0) -> int:
        due = deadline
        while True:
            try:
                with self._lock:
                    data = self._tls.read(min(len(view), _RECORD))
            except ssl.SSLWantReadError:
                has_begun = self._header or self._body_to_come
                due = min(due, time.monotonic() + self._timeout) if has_begun else deadline
                self._fetch(due)
                continue
            except ssl.SSLError as error:
                raise _explained(error) from None
            if not data:
                raise ConnectionError("the client has left")
            view[: len(data)] = data
            return len(data)

    def send(self, head: Bytes, body: Bytes, deadline: float) -> None:
        body = memoryview(body)
        for start in range(0, max(1, len(body)), _PIECE):
            with self._lock:
                for part in (b"" if start else head, body[start : start + _PIECE]):
                    if part:
                        self._tls.write(part)
                records = self._outgoing.read()
            self._inner.send(records, b"", deadline)

    def finish(self, deadline: float) -> None:
        with contextlib.suppress(ssl.SSLError):  # it would go on to wait for the client's
            self._tls.unwrap()
        self._inner.send(self._outgoing.read(), b"", deadline)

    def _shake(self, deadline: float) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            raise _explained(error) from None
        finally:
            with contextlib.suppress(ConnectionError):  # the next read finds that out
                self._inner.send(self._outgoing.read(), b"", deadline)
        return True

    def _fetch(self, deadline: float) -> None:
        count = self._inner.receive(self._records, deadline)
        with self._lock:
            if self._outgoing.pending > _RECORD:  # alerts, which leave only with the next reply
                raise ProtocolError("kept trying to renegotiate TLS")
            self._incoming.write(self._records[:count])
        self._follow(self._records[:count])

    def _follow(self, data: memoryview) -> None:
        """OpenSSL does not say whether it holds a part of a record."""
        position = self._body_to_come
        while position < len(data):
            part = data[position : position + _RECORD_HEADER - len(self._header)]
            self._header += part
            position += len(part)
            if len(self._header) == _RECORD_HEADER:
                position += int.from_bytes(self._header[-2:])
                self._header = b""
        self._body_to_come = position - len(data)


def _explained(error: ssl.SSLError) -> ProtocolError:
    cause = getattr(error, "verify_message", None) or error.reason or error
    return ProtocolError(f"failed at TLS ({cause}); check the certificates at both ends")
