"""The IP addresses that payloads travel between."""

import ipaddress
import socket

from blockhaul.rdma.errors import RdmaError
from blockhaul.runtime.errors import UsageError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def plain(address: str | bytes) -> Address:
    """An IPv4 address inside an IPv6 one is taken out. Raises ValueError."""
    parsed = ipaddress.ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def check_address(text: str | None) -> Address | None:
    try:
        return None if text is None else plain(text)
    except ValueError:
        raise UsageError(
            f"{text!r} is not an IP address; give that of this machine's RDMA interface"
        ) from None


def local_toward(host: Address) -> Address:
    """The address that the routing table would send from. Nothing is sent."""
    family = socket.AF_INET if host.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((str(host), 9))
            return plain(route.getsockname()[0])
    except OSError as error:
        raise RdmaError(f"there is no route to {host}: {error.strerror}") from None
