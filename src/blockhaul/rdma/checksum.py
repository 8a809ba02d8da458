"""CRC-64/NVME, the one checksum of hipobj-rc-v2. It comes with the `rdma` extra."""

import functools
from collections.abc import Callable

from blockhaul.rdma.errors import UnavailableError
from blockhaul.runtime.buffers import Bytes


@functools.cache
def load() -> Callable[[Bytes], int]:
    try:
        import anycrc  # type: ignore[import-untyped]
    except ImportError:
        raise UnavailableError("it needs `pip install 'blockhaul[rdma]'`") from None
    calculate: Callable[[Bytes], int] = anycrc.Model("CRC64-NVME").calc
    return calculate


def crc64_nvme(data: Bytes) -> int:
    return load()(data)
