"""Scratch space, where QEMU saves old data before the guest overwrites it during a backup."""

import contextlib
import os
from collections.abc import Callable

from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.runtime.errors import BlockhaulError, UsageError, VolumeError
from blockhaul.runtime.repeating import repeating
from blockhaul.runtime.text import path_text
from blockhaul.volumes.file import explained

_LEAST_MIB = 8
_POLL = 0.05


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
