"""Reads and writes the windows that clients lend."""

import functools
import re
import socket
import sys

from blockhaul.rdma.addresses import Address, local_toward, plain
from blockhaul.rdma.fabric.endpoint import Endpoint, Provider
from blockhaul.rdma.fabric.pool import Pool
from blockhaul.rdma.transports import FABRIC_PROVIDERS
from blockhaul.rdma.wire import FabricToken
from blockhaul.runtime.buffers import Bytes

_MOST_AT_ONCE = 8
# Each holds a thread of the HTTP server, which needs some for the clients that fall back.
MOST_WAITING = 24
_SHARED_MEMORY_NAME = re.compile(rb"fi_shm://\d{1,10}(:\d{1,10}){1,3}\0*")
# For each family and length of a sockaddr, where its IP address is.
_SOCKET_ADDRESSES: dict[tuple[int, int], slice] = {
    (socket.AF_INET, 16): slice(4, 8),
    (socket.AF_INET6, 28): slice(8, 24),
}


class FabricServer:
    """It listens only once it has had a client, and only on an address that leads to one."""

    def __init__(self, name: str, local: Address | None, timeout: float) -> None:
        self.name = name
        self._local = local
        self._timeout = timeout
        self._provider = Provider(FABRIC_PROVIDERS[name], local)
        self._pool = Pool(_MOST_AT_ONCE, _MOST_AT_ONCE // 2, timeout)
        if local:
            Endpoint(self._provider).close()  # a wrong address fails now, and not each transfer

    def takes(self, provider: str) -> bool:
        return provider == self._provider.name

    def host_of(self, token: FabricToken) -> Address | None:
        """None for shared memory. Raises ValueError for what is no endpoint of this provider."""
        name = token.endpoint
        family = int.from_bytes(name[:2], sys.byteorder)
        if self._provider.is_shared_memory:
            if _SHARED_MEMORY_NAME.fullmatch(name):
                return None
        elif place := _SOCKET_ADDRESSES.get((family, len(name))):
            return plain(name[place])
        raise ValueError(f"the token's endpoint is not one of {self._provider.name}")

    def move(self, token: FabricToken, buffer: Bytes, offset: int, *, pull: bool) -> None:
        if not 0 <= offset <= token.size - len(buffer):
            raise ValueError("the token's window is too small")
        if not buffer:
            return
        host = self.host_of(token)
        make = functools.partial(self._endpoint_for, host)
        most_waiting = None if offset else MOST_WAITING  # what has begun is not turned away
        with self._pool.borrow(make, host, token.endpoint, most_waiting) as ours:
            ours.move(token, buffer, offset, self._timeout, pull=pull)

    def close(self) -> None:
        self._pool.close()

    def _endpoint_for(self, host: Address | None) -> Endpoint:
        if host is None or self._local:
            return Endpoint(self._provider)
        return Endpoint(Provider(FABRIC_PROVIDERS[self.name], local_toward(host)))
