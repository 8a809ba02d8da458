"""Scratch space, where QEMU saves old data before the guest overwrites it during a backup."""

import contextlib
import os
import struct
from collections.abc import Callable

from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.runtime.errors import BlockhaulError, UsageError, VolumeError
from blockhaul.runtime.repeating import repeating
from blockhaul.runtime.text import path_text
from blockhaul.volumes.file import explained

_LEAST_MIB = 8
_POLL = 0.05
_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
_LARGEST_L1 = 32 * MIB
_QCOW2_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")


def scratch_directory() -> str:
    return os.path.abspath(os.environ.get("BLOCKHAUL_SCRATCH_DIR") or "/var/tmp")


class Scratch:
    """The directory, and how much of it one backup may use."""

    def __init__(self) -> None:
        self.directory = scratch_directory()
        self.label = f"the scratch directory {path_text(self.directory)} (BLOCKHAUL_SCRATCH_DIR)"
        with explained(f"use {self.label}"):
            free = self._free()
        setting = os.environ.get("BLOCKHAUL_SCRATCH_MIB", "")
        if setting and not (setting.isdecimal() and len(setting) < 13):
            raise UsageError("BLOCKHAUL_SCRATCH_MIB is no number; give a whole number of MiB")
        if setting and int(setting) < _LEAST_MIB:
            raise UsageError(f"BLOCKHAUL_SCRATCH_MIB is too small; give {_LEAST_MIB} or more")
        if free < 2 * _LEAST_MIB * MIB:
            raise VolumeError(f"{self.label} has {free // KIB} KiB free; choose another")
        self.limit = (int(setting) if setting else free // 2 // MIB) * MIB
        self._reserve = min(GIB, free // 4)

    def shortage(self, used: int) -> str | None:
        """Why a backup that has used this much must end, if it must."""
        if used > self.limit - MIB:
            return (
                f"the guest overwrote more during the backup than the {self.limit // MIB} MiB "
                f"that it may keep in {self.label}; choose a larger directory, raise "
                "BLOCKHAUL_SCRATCH_MIB, or back up at a quieter time"
            )
        if self._free() < self._reserve:
            return f"{self.label} is nearly full; free some space, or choose another"
        return None

    def _free(self) -> int:
        status = os.statvfs(self.directory)
        return status.f_bavail * status.f_frsize


class Watchdog:
    """Ends a backup's hold on the disks when scratch space runs short."""

    def __init__(self, scratch: Scratch, used: Callable[[], int]) -> None:
        self._scratch = scratch
        self._used = used
        self.reason: str | None = None
        """Set before the hold ends, so a read that ended while this was None is sound."""

    def look(self) -> str | None:
        with contextlib.suppress(OSError):
            self.reason = self.reason or self._scratch.shortage(self._used())
        return self.reason

    def watch(self, let_go: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        has_let_go = False

        def look() -> None:
            nonlocal has_let_go
            if not has_let_go and self.look():
                with contextlib.suppress(BlockhaulError):  # then it is tried again
                    let_go()
                    has_let_go = True

        return repeating("scratch", look, lambda: _POLL)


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
