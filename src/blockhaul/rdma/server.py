"""The server's end of every transport, for an HTTP server that has authenticated the request.

A request with x-amz-rdma-token:

    window = server.window(headers[TOKEN], peer)       # None: answer with DECLINED
    window.pull(buffer)  or  window.push(data)         # then answer with transferred(...)

A POST to PREPARE_PATH, and then one to READY_PATH, which must reach the same process:

    request = server.read_prepare(headers, peer)       # authorize it; for a GET, read the range
    reply = server.prepare(request, buffer, owner, release)
    with server.claim(headers, owner) as session:
        session.transfer()                             # for a PUT, store session.buffer
        reply = session.reply(etag)

`pull`, `push` and `transfer` wait for the network. Whatever is refused, or fails, raises
RequestError. Once a call has returned or raised, or `release` has been called, no peer can reach
the buffer. Safe to call from many threads.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from blockhaul.rdma.addresses import Address, check_address, plain
from blockhaul.rdma.errors import RdmaError, RequestError, UnavailableError
from blockhaul.rdma.transports import FABRIC_PROVIDERS, check_transport
from blockhaul.rdma.wire import (
    RC_PROTOCOL,
    REPLY,
    TRANSFERRED,
    FabricToken,
    Headers,
    Prepare,
    rc_field,
)
from blockhaul.runtime.addresses import parse_networks
from blockhaul.runtime.buffers import Bytes

if TYPE_CHECKING:
    from blockhaul.rdma.fabric.server import FabricServer
    from blockhaul.rdma.verbs.server import Session, Sessions

DECLINED = {REPLY: "501"}
"""For a GET, send these with the data in the body. For a PUT, store nothing and answer 501."""


def transferred(status: int, count: int) -> dict[str, str]:
    """The headers of a success, whose body is empty. `status` is the reply's own."""
    return {REPLY: str(status), TRANSFERRED: str(count)}


class Window:
    """A client's buffer."""

    def __init__(self, server: "FabricServer", token: FabricToken) -> None:
        self.size = token.size
        self.transport = server.name
        self._server = server
        self._token = token

    def pull(self, buffer: memoryview, offset: int = 0) -> None:
        """Fill `buffer` from the window, starting at `offset` in the window."""
        with _answering():
            self._server.move(self._token, buffer, offset, pull=True)

    def push(self, data: Bytes, offset: int = 0) -> None:
        """Returns once `data` has arrived at `offset` in the window."""
        with _answering():
            self._server.move(self._token, data, offset, pull=False)


class RdmaServer:
    def __init__(
        self,
        transports: Sequence[str],
        *,
        address: str | None = None,
        peers: Sequence[str] = (),
        timeout: float = 10.0,
    ) -> None:
        """Raises UnavailableError if this machine cannot run one of `transports`.

        `address` is the local IP address that payloads use; by default, that of the route.
        A token may name only the address that its request came from, or one in the networks
        `peers`. `timeout` is how many seconds a transfer may stall, or wait for its turn.
        """
        self.transports = tuple(dict.fromkeys(map(check_transport, transports)))
        self._peers = parse_networks(peers)
        local = check_address(address)
        self._fabrics: list[FabricServer] = []
        self._sessions: Sessions | None = None
        try:
            for name in self.transports:
                self._open(name, local, timeout)
        except UnavailableError as error:
            raise UnavailableError(f"cannot serve {name}: {error}") from None

    def window(self, token: str, peer: str) -> Window | None:
        """None if the token is for another transport. `peer` is the HTTP client's IP address."""
        if not FabricToken.is_one(token):
            return None
        with _answering():
            parsed = FabricToken.parse(token)
            server = next((s for s in self._fabrics if s.takes(parsed.provider)), None)
            if server is None:
                return None
            if not parsed.size:
                raise ValueError("the token's window is empty")
            self._check_peer(server.host_of(parsed), peer)
            return Window(server, parsed)

    def read_prepare(self, headers: Headers, peer: str) -> Prepare:
        sessions = self._speaking(headers)
        with _answering():
            request = Prepare.parse(headers)
            if host := sessions.host_of(request.token):
                self._check_peer(host, peer)
            return request

    def prepare(
        self, request: Prepare, buffer: Bytes, owner: Hashable, release: Callable[[], None]
    ) -> dict[str, str]:
        """Returns the headers of a 200 reply.

        For a PUT, `buffer` is writable and of `request.size`. For a GET it holds the range, which
        may be shorter, and is not empty. Only `owner` may claim the session. `release` is called
        once, on any thread, when the session has ended in any way; also if this raises.
        """
        assert self._sessions is not None  # since `read_prepare` gave a request
        with _answering():
            return self._sessions.prepare(request, buffer, owner, release)

    @contextlib.contextmanager
    def claim(self, headers: Headers, owner: Hashable) -> Iterator["Session"]:
        """For READY_PATH. Leaving the context ends the session."""
        with _answering():
            session = self._speaking(headers).claim(headers, owner)
        try:
            yield session
        finally:
            session.end()

    def cancel(self, headers: Headers, owner: Hashable) -> None:
        """For CANCEL_PATH, whose answer is 204."""
        with _answering():
            self._speaking(headers).cancel(rc_field(headers, "session"), owner)

    def close(self) -> None:
        for server in self._fabrics:
            server.close()
        if self._sessions:
            self._sessions.close()

    def _open(self, name: str, local: Address | None, timeout: float) -> None:
        if name in FABRIC_PROVIDERS:
            from blockhaul.rdma.fabric.server import FabricServer

            self._fabrics.append(FabricServer(name, local, timeout))
        else:
            from blockhaul.rdma.verbs.server import Sessions

            self._sessions = Sessions(local, timeout)

    def _speaking(self, headers: Headers) -> "Sessions":
        if self._sessions is None or headers.get("x-amz-rdma-protocol") != RC_PROTOCOL:
            unsupported = {"x-amz-rdma-protocol-status": "unsupported"}
            raise RequestError(501, "NotImplemented", "that protocol is not served", unsupported)
        return self._sessions

    def _check_peer(self, host: Address | None, peer: str) -> None:
        """Else a client could make the server connect to anything that the server can reach.

        No `host` means shared memory, which is for clients on this machine.
        """
        client = plain(peer)
        if host is None:
            if not client.is_loopback:
                raise ValueError("shared memory is only for clients that connect by loopback")
        elif host != client and not any(host in network for network in self._peers):
            raise ValueError(
                f"the token names {host}, and the request came from {client}; add the client's "
                "RDMA network to the server's peers"
            )


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RequestError(400, "InvalidRDMAToken", str(error)) from None
    except RequestError:
        raise
    except RdmaError as error:
        raise RequestError(500, "RDMATransferFailed", str(error)) from None
