"""What both servers share: where they listen, whom they let in, and a thread for each client.

An export is a backup in the clear. So no address but loopback is bound unless something decides
who may connect, or the user has said that nothing should.
"""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import stat
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from blockhaul.export.failures import cause_of
from blockhaul.export.sockets import shut_down
from blockhaul.runtime.buffers import KIB, allocate, part_of
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.text import path_text

Address = str | tuple[str, int]
"""A unix socket's path, or a numeric host and a port."""

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_LONGEST_PATH = 107
_WARNINGS_A_MINUTE = 30
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class Server(ABC):
    """Listens from the moment that it is made, and serves on threads of its own."""

    address: str
    """What a client connects to, with the port that was chosen if 0 was asked for."""

    @abstractmethod
    def close(self) -> None:
        """Stop listening, end every connection, and return once no request is at a disk."""


@dataclass(frozen=True)
class Listening:
    """Where and how a server listens."""

    address: str
    """HOST:PORT, [IPV6]:PORT, a socket's path, or a PORT on loopback. Port 0 is any free one."""

    allow: Sequence[str] = ()
    """The addresses and networks that may connect. If there are none, all may."""

    insecure: bool = False
    """Listen beyond loopback although anyone there can connect."""

    cores: Collection[int] = ()
    """The server's threads run on these alone, if there are any."""

    max_connections: int = 64

    timeout: float = 30.0
    """Seconds that a client has for its handshake, and to finish a message that it has begun."""

    warn: Callable[[str], None] = lambda message: None
    """Told of clients that are refused or dropped, and of requests that fail."""


def parse_address(text: str) -> Address:
    if not text or "\0" in text:
        raise UsageError("the address to listen on is HOST:PORT or a socket's path")
    if "://" in text:
        raise UsageError(f"{text!r:.80} is a URI; give HOST:PORT or a socket's path to listen on")
    if "/" in text or not (":" in text or text == "localhost" or re.fullmatch(r"[\d.]+", text)):
        if len(os.fsencode(text)) > _LONGEST_PATH:
            raise UsageError(f"a socket's path has at most {_LONGEST_PATH} bytes; shorten it")
        return text
    parts = re.fullmatch(r"(?:(?:\[([^]]+)\]|([^:[\]]*)):)?([0-9]{1,5})", text)
    if not parts or int(parts[3]) > 65535:
        raise UsageError(
            f"cannot listen on {text!r:.80}; write HOST:PORT or [IPV6]:PORT, with a port up to "
            "65535, or ./PATH for a socket"
        )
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


def checked_address(listening: Listening, *, has_guard: bool, guard: str) -> Address:
    """The address, if it may be bound.

    `has_guard` says that the protocol decides who gets in, and `guard` how to make it do so.
    """
    address = parse_address(listening.address)
    if isinstance(address, str):
        if listening.allow:
            raise UsageError("a socket's clients have no address; use its permissions, not --allow")
        return address
    is_guarded = parse_networks(listening.allow) or has_guard or listening.insecure
    if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
        raise UsageError(
            f"{address_text(address)} is not loopback, so whoever can reach it could use the disk; "
            f"add --allow NETWORK, {guard} or --insecure"
        )
    return address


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


def _checked_cores(cores: Collection[int]) -> frozenset[int]:
    available = os.sched_getaffinity(0)
    if missing := set(cores) - available:
        choices = ",".join(map(str, sorted(available)))
        raise UsageError(f"this process cannot run on core {min(missing)}; choose from {choices}")
    return frozenset(cores)


class Buffers:
    """Buffers of any size, kept for reuse up to `keep` bytes.

    Taking never waits, so that a stalled connection starves no other. Each bounds what it holds.
    """

    def __init__(self, keep: int) -> None:
        self._room = keep
        self._free: dict[int, list[memoryview]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def cost(size: int) -> int:
        """The memory behind a buffer of that size."""
        return max(4 * KIB, 1 << (size - 1).bit_length())

    def take(self, size: int) -> memoryview:
        """Exactly `size` bytes, which may hold what another connection left there."""
        whole_size = self.cost(size)
        whole = None
        with self._lock:
            if free := self._free.get(whole_size):
                whole = free.pop()
                self._room += whole_size
        return part_of(whole or allocate(whole_size), 0, size)

    def give(self, buffer: memoryview) -> None:
        whole = memoryview(buffer.obj)
        with self._lock:
            if len(whole) <= self._room:
                self._room -= len(whole)
                self._free.setdefault(len(whole), []).append(whole)


class _Rationed:
    """Warnings, held to a rate, since clients decide how many there are."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._times: deque[float] = deque(maxlen=_WARNINGS_A_MINUTE)
        self._lock = threading.Lock()

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        with self._lock:
            if len(self._times) == _WARNINGS_A_MINUTE and now - self._times[0] < 60:
                return
            self._times.append(now)
        with contextlib.suppress(OSError):  # a lost terminal must not stop a disk
            self._warn(message)


class Listener(Server):
    """Once started, calls `serve` on a thread for each client, with its socket and its name.

    The socket blocks, and is closed when `serve` returns. To end a connection, `close` shuts it
    down and waits for that. Threads that `serve` starts inherit the pinning.
    """

    def __init__(
        self,
        listening: Listening,
        serve: Callable[[socket.socket, str], None],
        *,
        has_guard: bool,
        guard: str,
    ) -> None:
        if listening.max_connections < 1 or not listening.timeout > 0:
            raise UsageError("the number of connections and the timeout must be above 0")
        address = checked_address(listening, has_guard=has_guard, guard=guard)
        self._listening = listening
        self._serve = serve
        self._allowed = parse_networks(listening.allow)
        self._cores = _checked_cores(listening.cores)
        self._clients: dict[socket.socket, threading.Thread] = {}
        self.warn = _Rationed(listening.warn)
        self.warn_of_disk = _Rationed(listening.warn)  # or noisy clients could hide a failing disk
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._socket = _bind(address)
        self._file: tuple[str, os.stat_result] | None = None
        if isinstance(address, str):
            self._file = os.path.abspath(address), os.lstat(address)
        self.bound: Address = address if self._file else self._socket.getsockname()[:2]
        self.address = address_text(self.bound)
        self._acceptor = threading.Thread(target=self._accept, name="blockhaul-accept", daemon=True)

    def start(self) -> None:
        self._acceptor.start()

    def close(self) -> None:
        self._closing.set()
        shut_down(self._socket)
        if self._acceptor.ident is not None:
            self._acceptor.join()
        if self._file:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.lstat(self._file[0]), self._file[1]):
                    os.unlink(self._file[0])
            self._file = None
        self._socket.close()
        with self._lock:
            threads = list(self._clients.values())
            for client in self._clients:
                shut_down(client)
        for thread in threads:
            thread.join()

    def _accept(self) -> None:
        if self._cores:
            os.sched_setaffinity(0, self._cores)  # of this thread alone
        while not self._closing.is_set():
            try:
                self._admit(*self._socket.accept())
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                if not self._closing.wait(0.1):
                    self.warn(f"cannot accept a connection: {error}; check the process's limits")

    def _admit(self, client: socket.socket, origin: Address) -> None:
        name = address_text(origin[:2]) if isinstance(origin, tuple) else "a client of the socket"
        if refusal := self._refusal(origin):
            self.warn(f"refused {name}, {refusal}")
            client.close()
            return
        thread = threading.Thread(
            target=self._run, args=(client, name), name="blockhaul-client", daemon=True
        )
        with self._lock:
            try:
                thread.start()
            except RuntimeError:
                client.close()
                raise
            self._clients[client] = thread

    def _refusal(self, origin: Address) -> str | None:
        if self._allowed:
            host = ipaddress.ip_address(origin[0])
            if not any(host in network for network in self._allowed):
                return "which is not among the allowed addresses"
        if len(self._clients) >= (most := self._listening.max_connections):
            return f"since the limit of {most} connections is reached; raise --max-connections"
        return None

    def _run(self, client: socket.socket, name: str) -> None:
        try:
            if client.family != socket.AF_UNIX:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in {socket.TCP_NODELAY: 1, **_KEEP_ALIVE}.items():
                    client.setsockopt(socket.IPPROTO_TCP, option, value)
            self._serve(client, name)
        except ConnectionError:
            pass  # the client has left
        except Exception as error:  # whatever it is, it ends this connection alone
            if not self._closing.is_set():
                self.warn(f"dropped {name}: {cause_of(error)}")
        finally:
            with self._lock:
                del self._clients[client]
                client.close()


@contextlib.contextmanager
def _explaining(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        where = path_text(address_text(address))
        raise BlockhaulError(f"cannot listen on {where}: {cause}; choose another address") from None


def _family_of(address: tuple[str, int]) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def _bind(address: Address) -> socket.socket:
    with _explaining(address):
        if isinstance(address, str):
            return _bind_path(address)
        return socket.create_server(address, family=_family_of(address), backlog=socket.SOMAXCONN)


def _bind_path(path: str) -> socket.socket:
    if _is_abandoned(path):
        os.unlink(path)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        os.fchmod(listener.fileno(), 0o600)  # the file is made with this mode
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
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
