"""Addresses to listen on, as people write them, and binding them with a clear refusal."""

import contextlib
import errno
import ipaddress
import os
import re
import resource
import socket
import stat
from collections.abc import Iterator, Sequence

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text

HostAndPort = tuple[str, int]
Address = str | HostAndPort
"""A unix socket's path, or a numeric host and a port."""

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

BACKLOG = 4096
_LONGEST_PATH = 107


def parse_address(text: str) -> Address:
    if not text or "\0" in text:
        raise UsageError("the address to listen on is HOST:PORT or a socket's path")
    if "://" in text:
        raise UsageError(f"{text!r:.80} is a URI; give HOST:PORT or a socket's path to listen on")
    if "/" in text or not (":" in text or text == "localhost" or re.fullmatch(r"[\d.]+", text)):
        if len(os.fsencode(text)) > _LONGEST_PATH:
            raise UsageError(f"a socket's path has at most {_LONGEST_PATH} bytes; shorten it")
        return text
    if not (address := _host_and_port(text)):
        raise UsageError(
            f"cannot listen on {text!r:.80}; write HOST:PORT or [IPV6]:PORT, with a port up to "
            "65535, or ./PATH for a socket"
        )
    return address


def parse_host_and_port(text: str, option: str) -> HostAndPort:
    """For what speaks HTTP, and so has no use for a socket's path."""
    if not (address := _host_and_port(text)):
        raise UsageError(
            f"{option} takes [HOST:]PORT, such as 9877, 0.0.0.0:9877 or [::1]:9877, "
            f"and not {text!r:.80}"
        )
    return address


def _host_and_port(text: str) -> HostAndPort | None:
    parts = re.fullmatch(r"(?:(?:\[([^]\0]+)\]|([^:[\]\0]*)):)?([0-9]{1,5})", text)
    if not parts or int(parts[3]) > 65535:
        return None
    return _resolve(parts[1] or parts[2] or "localhost"), int(parts[3])


def _resolve(host: str) -> str:
    if host == "localhost":
        return "127.0.0.1"
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"{host!r:.80} has no address; give one of this machine's") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def address_text(address: Address) -> str:
    if isinstance(address, str):
        return address
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(listener: socket.socket, *, secure: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return f"{'https' if secure else 'http'}://{address_text((host, port))}"


def is_loopback(host: str) -> bool:
    """By its spelling, with no look-up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_networks(texts: Sequence[str]) -> list[Network]:
    networks = []
    for text in texts:
        try:
            networks.append(ipaddress.ip_network(text))
        except ValueError:
            raise UsageError(
                f"cannot allow {text!r:.80}; give an address such as 192.0.2.7, or the first of a "
                "network, such as 192.0.2.0/24"
            ) from None
    return networks


def check_free(address: Address) -> None:
    """Find out early that it cannot be bound. No client can connect meanwhile."""
    with _explaining(address):
        if not isinstance(address, str):
            with socket.socket(_family_of(address)) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if probe.family == socket.AF_INET6:
                    probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                probe.bind(address)
            return
        os.stat(os.path.join(folder := os.path.dirname(address) or ".", "."))
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, "")
        if os.path.lexists(address) and not _is_abandoned(address):
            raise OSError(errno.EADDRINUSE, "")


def bind(address: Address, *, dual_stack: bool = False) -> socket.socket:
    """With `dual_stack`, `::` stands for every IPv4 address too."""
    with _explaining(address):
        if isinstance(address, str):
            return _bind_path(address)
        both = dual_stack and address[0] == "::" and socket.has_dualstack_ipv6()
        family = _family_of(address)
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)


def allow_connections() -> int:
    """Let this process open as many files as it may, and return that number."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


@contextlib.contextmanager
def _explaining(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        where = path_text(address_text(address))
        raise UsageError(f"cannot listen on {where}: {cause}; choose another address") from None


def _family_of(address: HostAndPort) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def _bind_path(path: str) -> socket.socket:
    if _is_abandoned(path):
        os.unlink(path)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        os.fchmod(listener.fileno(), 0o600)  # the file is made with this mode
        listener.bind(path)
        listener.listen(BACKLOG)
        stack.pop_all()
    return listener


def _is_abandoned(path: str) -> bool:
    """Whether it is the socket of a server that was killed."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            # A datagram socket learns whether one is bound there, and is no client of it.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                return probe.connect_ex(path) == errno.ECONNREFUSED
    return False
