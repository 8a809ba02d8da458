"""Formatting a scratch file as a qcow2 image."""

import os
import struct

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import VolumeError

_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
_LARGEST_L1 = 32 * MIB
_QCOW2_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")


def write_empty_qcow2(fd: int, size: int) -> int:
    """Returns the bytes taken. QEMU formats only through a job, and qemu-img may be missing."""
    entries = max(1, -(-size // (_CLUSTER * _CLUSTER // 8)))
    if 8 * entries > _LARGEST_L1:
        raise VolumeError(f"the disk has {size} bytes, and the limit for a running VM is 2 PiB")
    # Header, reference table, reference counts, and an L1 table of zeros.
    clusters = 3 + -(-8 * entries // _CLUSTER)
    layout = (_CLUSTER_BITS, size, 0, entries, 3 * _CLUSTER, _CLUSTER, 1)
    header = _QCOW2_HEADER.pack(b"QFI\xfb", 3, 0, 0, *layout, 0, 0, 0, 0, 0, 4, _QCOW2_HEADER.size)
    os.ftruncate(fd, clusters * _CLUSTER)
    os.pwrite(fd, header, 0)
    os.pwrite(fd, (2 * _CLUSTER).to_bytes(8), _CLUSTER)
    os.pwrite(fd, b"\0\1" * clusters, 2 * _CLUSTER)
    return clusters * _CLUSTER
