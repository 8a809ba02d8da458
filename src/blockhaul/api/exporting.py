"""Disks and their servers, which are loaded on demand."""

from contextlib import AbstractContextManager

from blockhaul.export.disk import Disk
from blockhaul.export.listening import Listening
from blockhaul.export.live_restore import LiveRestore
from blockhaul.export.nbd import NbdServer
from blockhaul.export.nvme import Namespace, NvmeTarget, Subsystem, default_nqn
from blockhaul.export.snapshot_disk import SnapshotDisk
from blockhaul.export.source_disk import source_disk
from blockhaul.export.volume_disk import VolumeDisk
from blockhaul.runtime.job import Job, Observer
from blockhaul.volumes.locator import SourceLike

__all__ = [
    "Disk",
    "Listening",
    "LiveRestore",
    "Namespace",
    "NbdServer",
    "NvmeTarget",
    "SnapshotDisk",
    "Subsystem",
    "VolumeDisk",
    "default_nqn",
    "open_disk",
]


def open_disk(
    source: SourceLike,
    *,
    member: str | None = None,
    writable: bool = False,
    force_in_use: bool = False,
    observer: Observer | None = None,
) -> AbstractContextManager[Disk]:
    """A file, a device or any other source as a disk. If `writable`, it is changed in place."""
    job = Job(observer=observer)
    return source_disk(source, job, member=member, writable=writable, force_in_use=force_in_use)
