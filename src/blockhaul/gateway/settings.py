"""How a gateway is run. Importing this loads no server."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from blockhaul.runtime.addresses import HostAndPort
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.watched import File
from blockhaul.stores.base import MAX_GET_SIZE

_LONGEST_WAIT = 10.0


@dataclass(frozen=True)
class GatewaySettings:
    """The options of `blockhaul gateway`. Sizes are in bytes, and durations in seconds."""

    store: File
    tenants: File
    listen: HostAndPort = ("127.0.0.1", 9000)
    bucket: str = "backups"
    tls_cert: File | None = None
    tls_key: File | None = None
    insecure: bool = False
    metrics_listen: HostAndPort | None = None
    access_log: File | None = None
    processes: int = 1
    memory: int | None = None
    max_object_size: int = MAX_GET_SIZE
    max_connections: int = 512
    client_timeout: float = 20.0
    drain_delay: float = 0.0
    drain_timeout: float = 25.0
    rdma_transports: Sequence[str] = ()
    rdma_address: str | None = None
    rdma_peers: Sequence[str] = ()

    def __post_init__(self) -> None:
        for is_right, problem in (
            (
                re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", self.bucket),
                "--bucket takes 3 to 63 small letters, digits, dots and hyphens",
            ),
            (
                self.bucket not in ("healthz", "readyz"),
                "--bucket cannot have the name of a probe; choose another",
            ),
            (bool(self.tls_cert) == bool(self.tls_key), "give both --tls-cert and --tls-key"),
            (1 <= self.processes <= 256, "--processes takes from 1 to 256"),
            (self.memory is None or self.memory >= 8 * MIB, "--memory takes at least 8M"),
            (self.max_object_size >= MIB, "--max-object-size takes at least 1M"),
            (8 <= self.max_connections <= 100_000, "--max-connections takes from 8 to 100000"),
            (0 < self.client_timeout <= 3600, "--client-timeout takes more than 0, and up to 1h"),
            (0 <= self.drain_delay < math.inf, "--drain-delay takes 0 or more"),
            (0 <= self.drain_timeout < math.inf, "--drain-timeout takes 0 or more"),
            (
                self.rdma_transports or not (self.rdma_address or self.rdma_peers),
                "--rdma-address and --rdma-peer are for --rdma-transport, so give that too",
            ),
        ):
            if not is_right:
                raise UsageError(problem)

    @property
    def patience(self) -> float:
        """How long a request may wait for its turn. The client must not time out meanwhile."""
        return min(_LONGEST_WAIT, self.client_timeout / 2)
