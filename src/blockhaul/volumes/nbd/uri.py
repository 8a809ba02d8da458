"""NBD URIs, as in the NBD project's doc/uri.md, with libnbd's `tls-certificates`."""

import os
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, quote, unquote, urlsplit

from blockhaul.runtime.addresses import is_loopback
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import host_name, path_text
from blockhaul.volumes.nbd.handshake import Tls
from blockhaul.volumes.nbd.stream import Address
from blockhaul.volumes.nbd.volume import DEFAULT_TIMEOUT
from blockhaul.wire import nbd

_PARAMETERS = ("x-dirty-bitmap", "x-next-bitmap", "x-timeout")
_TLS_PARAMETERS = ("tls-certificates", "tls-hostname", "tls-type", "tls-verify-peer")
_LONGEST_SOCKET = 107
_LONGEST_BITMAP = 1023
_LONGEST_TIMEOUT = 86400


@dataclass(frozen=True)
class Uri:
    label: str
    """The URI in one spelling, without the parameters that do not say which export it is."""
    address: Address
    export: str
    timeout: float
    dirty_bitmap: str | None
    next_bitmap: str | None
    tls_hostname: str | None
    """None without TLS."""
    certificates: str | None

    @property
    def identity(self) -> str:
        is_local = isinstance(self.address, str) or is_loopback(self.address[0])
        return f"{host_name()}:{self.label}" if is_local else self.label

    def tls(self) -> Tls | None:
        if self.tls_hostname is None:
            return None
        import ssl  # slow to import

        folder, name = self.certificates, "ca-cert.pem"
        try:
            context = ssl.create_default_context(cafile=folder and os.path.join(folder, name))
            name = "client-cert.pem and client-key.pem"
            if folder and os.path.lexists(own := os.path.join(folder, "client-cert.pem")):
                # An empty password, or OpenSSL would ask for one on the terminal.
                context.load_cert_chain(own, os.path.join(folder, "client-key.pem"), lambda: b"")
        except OSError as error:
            raise UsageError(
                f"cannot load {name} from {path_text(folder or '')}: {error.strerror}; "
                "tls-certificates is a directory of PEM files with no password"
            ) from error
        context.options |= ssl.OP_NO_RENEGOTIATION
        return Tls(context, self.tls_hostname)


def parse_uri(text: str) -> Uri:
    """No message repeats the URI, which may hold a password that was put there by mistake."""
    try:
        if re.search(r"[\x00-\x1f#]", text):
            raise ValueError("it holds a # or a control character")
        return _parse(urlsplit(text))
    except ValueError as error:
        raise UsageError(
            f"the NBD URI is wrong: {error}; write nbd://HOST[:PORT]/EXPORT or "
            "nbd+unix:///EXPORT?socket=PATH, with special characters as %XX"
        ) from None


def _parse(parts: SplitResult) -> Uri:
    is_unix, has_tls = parts.scheme.endswith("+unix"), parts.scheme.startswith("nbds")
    query = _query(parts, (*_PARAMETERS, *["socket"] * is_unix, *_TLS_PARAMETERS * has_tls))
    export = _text("the export", unquote(parts.path[1:], errors="strict"), nbd.MAX_STRING)
    path = "/" + quote(export)
    if parts.username is not None or query.get("tls-type", "x509") != "x509":
        raise ValueError("TLS works only with X.509 certificates, and with no user name")
    if query.get("tls-verify-peer", "1").lower() not in ("1", "true", "yes", "on"):
        raise ValueError("certificate checks cannot be turned off, so use tls-certificates")
    address: Address
    if is_unix:
        host, address = "localhost", _socket(parts, query)
        label = f"{parts.scheme}://{path}?socket={quote(os.fsencode(_absolute(address)))}"
    else:
        host, port = address = _host_and_port(parts)
        authority = (f"[{quote(host, ':')}]" if ":" in host else host) + f":{port}" * (
            port != nbd.PORT
        )
        label = f"{parts.scheme}://{authority}{path if export else ''}"
    timeout = query.get("x-timeout", str(DEFAULT_TIMEOUT))
    if not (re.fullmatch(r"\d+(\.\d+)?", timeout) and 0 < float(timeout) <= _LONGEST_TIMEOUT):
        raise ValueError(f"x-timeout is a number of seconds, above 0 and up to {_LONGEST_TIMEOUT}")
    for name in ("x-dirty-bitmap", "x-next-bitmap"):
        _text(name, query.get(name, ""), _LONGEST_BITMAP)
    return Uri(
        label,
        address,
        export,
        float(timeout),
        query.get("x-dirty-bitmap"),
        query.get("x-next-bitmap"),
        _host(query.get("tls-hostname", host)) if has_tls else None,
        query.get("tls-certificates"),
    )


def _query(parts: SplitResult, known: tuple[str, ...]) -> dict[str, str]:
    query: dict[str, str] = {}
    for pair in filter(None, parts.query.split("&")):
        name, _, value = pair.partition("=")
        value = unquote(value, errors="surrogateescape")  # a + is no space here
        if name not in known:
            raise ValueError(f"{parts.scheme}:// takes {', '.join(known)}, and not {name!r:.40}")
        if name in query or not value or "\0" in value[name == "socket" :]:
            raise ValueError(f"{name} needs one value, with no NUL in it")
        query[name] = value
    return query


def _socket(parts: SplitResult, query: dict[str, str]) -> str:
    if parts.netloc or "socket" not in query:
        raise ValueError(f"{parts.scheme}:// needs a socket, and takes no host")
    if len(os.fsencode(query["socket"])) > _LONGEST_SOCKET:
        raise ValueError(f"a socket's path has at most {_LONGEST_SOCKET} bytes")
    return query["socket"]


def _absolute(socket: str) -> str:
    return socket if socket.startswith("\0") else os.path.abspath(socket)


def _host_and_port(parts: SplitResult) -> tuple[str, int]:
    try:
        port = parts.port
    except ValueError:
        port = 0
    if port == 0:
        raise ValueError("a port is a number from 1 to 65535")
    return _host(unquote(parts.hostname or "")), port or nbd.PORT


def _host(name: str) -> str:
    try:
        if name.encode("idna") and name.isprintable():
            return name
    except UnicodeError:
        pass
    raise ValueError("it has no valid host name")


def _text(what: str, text: str, longest: int) -> str:
    if re.search("[\0\ud800-\udfff]", text) or len(text.encode()) > longest:
        raise ValueError(f"{what} must be at most {longest} bytes of UTF-8, with no NUL")
    return text
