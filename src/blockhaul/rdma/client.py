"""The client's end: one interface for every transport, over an HTTP client of the caller's.

A buffer is registered where it lies, for one transfer. Once a call has returned or raised, no
peer can reach it.
"""

import contextlib
from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from blockhaul.rdma.addresses import Address, check_address
from blockhaul.rdma.errors import UnavailableError
from blockhaul.rdma.transports import FABRIC_PROVIDERS, check_transport
from blockhaul.rdma.wire import Headers
from blockhaul.runtime.buffers import Bytes


class Reply(NamedTuple):
    status: int
    headers: Headers


class Channel(Protocol):
    """The HTTP side of one transfer. Its requests should share a connection."""

    bucket: str
    key: str

    def send(self, method: str, headers: Headers, path: str | None = None) -> Reply:
        """Sign and send a request with no body, to the object unless `path` is given.

        Sign every header, with UNSIGNED-PAYLOAD. A refusal may be returned or raised.
        """


class Receipt(NamedTuple):
    """What a server said of a put that it took by RDMA."""

    is_checked: bool
    """Whether it gave the data's length and checksum. If not, check the object yourself."""
    etag: str


class Transport(ABC):
    """Safe to call from many threads. A failure raises RdmaError, or what the channel raised."""

    name: str
    carries_headers: bool
    """Whether a put can have a condition, a storage class or a lock."""

    @abstractmethod
    def put(self, channel: Channel, data: Bytes, headers: Headers | None = None) -> Receipt:
        """`data` is not empty. After a failure, the object may be whole, empty or absent."""

    @abstractmethod
    def get(self, channel: Channel, offset: int, buffer: memoryview) -> int:
        """`buffer` is not empty. Returns the count, short only where the object ends."""

    @abstractmethod
    def close(self) -> None:
        """Release what is idle. A later transfer opens it again."""


def open_transport(name: str, address: str | None = None, *, or_any: bool = False) -> Transport:
    """Raises UnavailableError if this machine cannot run it.

    `address` is the local IP address that payloads use. Without it, or with `or_any` where no
    device has it, the first device is used.
    """
    local = check_address(address)
    if or_any and local:
        with contextlib.suppress(UnavailableError):
            return _open(name, local)
        local = None
    return _open(name, local)


def _open(name: str, local: Address | None) -> Transport:
    if check_transport(name) in FABRIC_PROVIDERS:
        from blockhaul.rdma.fabric.client import FabricTransport

        return FabricTransport(name, local)
    from blockhaul.rdma.verbs.client import RcTransport

    return RcTransport(local)
