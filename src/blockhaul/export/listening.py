"""What both servers share: where they listen, whom they let in, and a thread for each client.

An export is a backup in the clear. So no address but loopback is bound unless something decides
who may connect, or the user has said that nothing should.
"""

import contextlib
import ipaddress
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass

from blockhaul.export.failures import cause_of
from blockhaul.export.sockets import shut_down
from blockhaul.runtime.addresses import Address, address_text, bind, parse_address, parse_networks
from blockhaul.runtime.errors import UsageError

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

    _: KW_ONLY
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


def _checked_cores(cores: Collection[int]) -> frozenset[int]:
    available = os.sched_getaffinity(0)
    if missing := set(cores) - available:
        choices = ",".join(map(str, sorted(available)))
        raise UsageError(f"this process cannot run on core {min(missing)}; choose from {choices}")
    return frozenset(cores)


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
        self._socket = bind(address)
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
