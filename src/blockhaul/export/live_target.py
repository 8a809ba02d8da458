"""Opening the target of a live restore. It has its name from the start, for a rerun to find."""

import contextlib
import fcntl
import os
from dataclasses import dataclass, replace

from blockhaul.engine.restore import open_volume
from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.job import Job
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import WritableVolume
from blockhaul.volumes.locator import Locator, backend_of, image_path, local_path

_GET_GENERATION = 0x80087601  # FS_IOC_GETVERSION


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
        text = os.fspath(locator)
        kind = text.partition(":")[0] if backend_of(locator) else None
        if kind in ("ebs", "qmp", "libvirt"):
            raise UsageError(
                f"{kind}: cannot be served while it is restored; give a file, a device, an image, "
                "an NBD URI, rbd: or lvm:"
            )
        self._path = image_path(locator) if kind else local_path(locator)
        if self._path is not None:
            text = f"{kind}:" * bool(kind) + os.path.abspath(self._path)
        self.name = path_text(text)
        self.outlives_us = kind in (None, "rbd", "lvm")  # no other process holds its writes back
        self.names_holes = kind != "lvm"

    def check(self, job: Job, size: int) -> None:
        """Make every refusal, and change nothing."""
        with open_volume(job, self.locator, size, replace(self.rules, dry_run=True)):
            pass

    def start(self, stack: contextlib.ExitStack, job: Job, size: int) -> Opened:
        with contextlib.ExitStack() as first:
            target = first.enter_context(open_volume(job, self.locator, size, self.rules))
            if target.volume and not target.is_new:
                stack.enter_context(first.pop_all())
                return Opened(target.volume, False, self._id_of(target.volume))
        return replace(self._reopen(stack, job, size), is_new=True)

    def resume(
        self, stack: contextlib.ExitStack, job: Job, size: int, known: str | None
    ) -> Opened | None:
        """None if it is gone or another. That is found before it is opened for writing."""
        rules = replace(self.rules, overwrite=True, dry_run=True)
        with open_volume(job, self.locator, size, rules) as target:
            if target.volume is None or target.volume.size < size:
                return None
            if known and self._id_of(target.volume) not in (None, known):
                return None
        return self._reopen(stack, job, size)

    def _reopen(self, stack: contextlib.ExitStack, job: Job, size: int) -> Opened:
        rules = replace(self.rules, overwrite=True)
        target = stack.enter_context(open_volume(job, self.locator, size, rules))
        if target.is_new or target.volume is None:
            raise VolumeError(f"{self.name} was removed meanwhile; run this again")
        return Opened(target.volume, False, self._id_of(target.volume))

    def _id_of(self, volume: WritableVolume) -> str | None:
        if self._path is None or not os.path.isfile(self._path):
            return getattr(volume, "unique_id", None)
        # An inode's number alone is used again, and on some filesystems does not last.
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as file:
            generation = fcntl.ioctl(file, _GET_GENERATION, bytes(8))
            return f"inode {os.fstat(file.fileno()).st_ino} {generation.hex()}"
        return None
