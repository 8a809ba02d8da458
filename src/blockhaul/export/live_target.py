"""Opening the target of a live restore. It has its name from the start, for a rerun to find."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.job import Job
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import Volume, WritableVolume
from blockhaul.volumes.destination import open_volume
from blockhaul.volumes.locator import Locator, backend_of, image_path, local_path

_GET_GENERATION = 0x80087601  # FS_IOC_GETVERSION
_DEVICE_IDS = ("dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "loop/backing_file")


@dataclass(frozen=True)
class Opened:
    volume: WritableVolume
    is_new: bool
    id: str | None
    """Tells it from a later one of the same name, where the storage allows that."""


class LiveTarget:
    def __init__(self, locator: Locator, rules: TargetRules) -> None:
        self.locator = locator
        self.rules = rules
        text, backend = os.fspath(locator), backend_of(locator)
        kind = text.partition(":")[0] if backend else None
        if backend and not (backend.target and backend.can_read_target):
            raise UsageError(
                f"{kind}: cannot be served while it is restored; give a file, a device, an image, "
                "an NBD URI, rbd: or lvm:"
            )
        self._path = image_path(locator) if kind else local_path(locator)
        if self._path is not None:
            text = f"{kind}:" * bool(kind) + os.path.abspath(self._path)
        self._is_raw = kind is None
        self.name = path_text(text)
        self.outlives_us = backend is None or backend.keeps_unflushed
        self.names_holes = not (backend and backend.maps_once)

    def check(self, job: Job, size: int) -> None:
        """Make every refusal, and change nothing."""
        with open_volume(job, self.locator, size, replace(self.rules, dry_run=True)):
            pass

    def start(self, stack: contextlib.ExitStack, job: Job, size: int) -> Opened:
        with contextlib.ExitStack() as first:
            target = first.enter_context(open_volume(job, self.locator, size, self.rules))
            volume = None if target.is_new else target.volume
            # A longer file is cut when it is closed, which must not wait for the export's end.
            if volume and (target.keeps_tail or not self._is_raw or volume.size == size):
                stack.enter_context(first.pop_all())
                return Opened(volume, False, self._id_of(volume))
        return replace(self.reopen(stack, job, size), is_new=target.is_new)

    @contextlib.contextmanager
    def found(self, job: Job, size: int, known: str | None) -> Iterator[Volume | None]:
        """The target of an earlier run, to read. None if it is gone or another."""
        rules = replace(self.rules, overwrite=True, dry_run=True)
        with open_volume(job, self.locator, size, rules) as target:
            if (volume := target.volume) is None or volume.size < size:
                yield None
            else:
                yield None if known and self._id_of(volume) not in (None, known) else volume

    def reopen(self, stack: contextlib.ExitStack, job: Job, size: int) -> Opened:
        """It is cut to `size`, if it can be."""
        rules = replace(self.rules, overwrite=True)
        target = stack.enter_context(open_volume(job, self.locator, size, rules))
        if target.is_new or target.volume is None:
            raise VolumeError(f"{self.name} was removed meanwhile; run this again")
        return Opened(target.volume, False, self._id_of(target.volume))

    def _id_of(self, volume: Volume) -> str | None:
        if self._path is None:
            return getattr(volume, "unique_id", None)
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as file:
            if stat.S_ISBLK((status := os.fstat(file.fileno())).st_mode):
                return _device_id(status.st_rdev)
            # An inode's number alone is used again, and on some filesystems does not last.
            generation = fcntl.ioctl(file, _GET_GENERATION, bytes(8))
            return f"inode {status.st_ino} {generation.hex()}"
        return None


def _device_id(number: int) -> str | None:
    """After a reboot, /dev/sdb may be another disk."""
    folder, start = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve(), b"0"
    if (folder / "partition").exists():
        folder, start = folder.parent, (folder / "start").read_bytes().strip()
    for name in _DEVICE_IDS:
        with contextlib.suppress(OSError):
            if found := (folder / name).read_bytes().strip():
                return f"device {found.hex()} {start.decode()}"
    return None
