"""The transports that there are, by name. Importing this loads none of them."""

from blockhaul.runtime.errors import UsageError

FABRIC_PROVIDERS = {"ofi-verbs": "verbs;ofi_rxm", "ofi-shm": "shm", "ofi-tcp": "tcp"}
HARDWARE = ("ofi-verbs", "hipobj-rc-v2")
SOFTWARE = ("ofi-shm", "ofi-tcp")
TRANSPORTS = HARDWARE + SOFTWARE


def check_transport(name: str) -> str:
    if name not in TRANSPORTS:
        raise UsageError(f"there is no RDMA transport {name!r}; give {', '.join(TRANSPORTS)}")
    return name
