"""Whether the payloads of an S3 store go by RDMA. Asking loads nothing of RDMA itself."""

from dataclasses import KW_ONLY, dataclass

from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.machine import has_rdma_device

_MODES = ("auto", "require", "off")


@dataclass(frozen=True)
class Rdma:
    mode: str = "auto"
    """`auto` uses RDMA where it works, and else HTTP. `require` fails instead. Or `off`."""
    _: KW_ONLY
    transport: str | None = None
    """The only one to try. Naming one also makes `auto` try where there is no device."""
    address: str | None = None
    """The local IP address for payloads. By default, the one that the requests use."""
    least: int = 64 * KIB
    """A smaller payload stays in its request."""

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise UsageError(f"{self.mode!r} is no mode of RDMA; give auto, require or off")
        if self.least < 1:
            raise UsageError("the least payload for RDMA must be 1 byte or more")
        if self.transport is not None:
            from blockhaul.rdma.transports import check_transport

            check_transport(self.transport)
        if self.address is not None:
            from blockhaul.rdma.addresses import check_address

            check_address(self.address)

    @property
    def is_wanted(self) -> bool:
        if self.mode == "auto":
            return self.transport is not None or has_rdma_device()
        return self.mode == "require"
