"""Capturing a domain that is shut off, from its images. QEMU's locks keep it from starting."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from blockhaul.runtime.diskio import FLOCK
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.file import FileSource, explained
from blockhaul.volumes.libvirt import checkpoints
from blockhaul.volumes.libvirt.attachments import definitions, firmware_state
from blockhaul.volumes.libvirt.description import Description, Disk, describe
from blockhaul.volumes.libvirt.virsh import Domain
from blockhaul.volumes.locator import open_source
from blockhaul.volumes.qemu.bitmaps import owner_of
from blockhaul.volumes.qemu.live_cleanup import tidying
from blockhaul.volumes.source import Capture, Request, Source

# QEMU locks the first of these bytes to say that it writes, and the second to forbid that.
_WRITES, _FORBIDS_WRITES = 101, 201


@contextlib.contextmanager
def capture_stopped(
    domain: Domain, description: Description, request: Request
) -> Iterator[Capture]:
    sources = [image_source(domain, disk) for disk in description.disks]
    if domain.state() == "shut off (saved)":
        request.warn(
            f"{domain.label} was saved and not shut down, so its backup is only crash-consistent"
        )
    with contextlib.ExitStack() as stack:
        volumes = []
        checks: list[Callable[[], None]] = []
        for disk, source in zip(description.disks, sources, strict=True):
            stack.enter_context(source.claim(request))
            if disk.format == "raw" and disk.path:
                stack.enter_context(_without_writers(disk.path))
            capture = stack.enter_context(source.capture(request))
            volumes.append(replace(capture.volumes[0], name=disk.name))
            checks += filter(None, [capture.confirm])
        attachments = definitions(domain, description)
        attachments |= firmware_state(domain, description, request.warn)
        if describe(domain).is_active:
            raise VolumeError(f"{domain.label} was started just now; back up again")

        def confirm() -> None:
            for check in checks:
                check()

        yield Capture(volumes, attachments=attachments, confirm=confirm)
    with tidying(request, domain.label):
        for name in checkpoints.recorded(domain) if request.owner else ():
            if owner_of(name) == request.owner:
                checkpoints.forget(domain, name)


def image_source(domain: Domain, disk: Disk) -> Source:
    if disk.path is None:
        obstacle = "is not a file or a device on this host"
    elif not disk.is_plain:
        obstacle = "is encrypted, or a slice of a file"
    elif disk.format == "raw":
        return FileSource(disk.path)
    elif disk.format not in ("qcow2", "vmdk", "vhdx"):
        obstacle = f"is in the format {disk.format}"
    elif disk.backing is not None and checkpoints.image_chain(disk) is None:
        obstacle = "cannot be opened with the backing files that the domain gives it"
    else:
        return open_source(f"{disk.format}:{disk.path}")
    raise VolumeError(
        f"{domain.label} is shut off, and {disk.name} {obstacle}; "
        f"back it up after `virsh start --paused {domain.uuid}`"
    )


@contextlib.contextmanager
def _without_writers(path: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with explained(f"lock {path_text(path)}"):
            fd = stack.enter_context(open(path, "rb")).fileno()
            forbid = FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _FORBIDS_WRITES, 1, 0)
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, forbid)
            ask = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _WRITES, 1, 0)
            holder = FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, ask))[0]
        if holder != fcntl.F_UNLCK:
            raise VolumeError(f"another VM is writing to {path_text(path)}; back that one up")
        yield
