"""A raw file or a block device as a disk."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from blockhaul.export.disk import Disk
from blockhaul.export.volume_disk import VolumeDisk, identity_of
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.diskio import ALIGNMENT, FLOCK, DiskFile
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.file import FileSource, FileVolume, explained
from blockhaul.volumes.target import open_target, refuse_if_in_use

_NO_OTHER_WRITER = FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 201, 1, 0)  # as QEMU says it

_NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0)  # portable builds of Python, such as conda's, lack it


class CachedFile(DiskFile):
    """Goes through the page cache, since a guest reads the same again, and in small pieces."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._direct_fd = -1
        self._probe = bytearray(1)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        return self.read_cached(buffer, offset)

    def is_cached(self, offset: int, length: int) -> bool:
        """A guess from the range's ends. If it is wrong, the read only takes longer."""
        if not _NO_WAIT:
            return False
        try:
            if length > ALIGNMENT:
                os.preadv(self.fd, [self._probe], offset, _NO_WAIT)
            os.preadv(self.fd, [self._probe], offset + max(length - 1, 0), _NO_WAIT)
        except OSError:
            return False
        return True

    def write(self, data: Bytes, offset: int) -> None:
        done = os.pwrite(self.fd, data, offset)
        while done < len(data):
            done += os.pwrite(self.fd, data[done:], offset + done)

    def sync(self) -> None:
        os.fdatasync(self.fd)


@contextlib.contextmanager
def file_disk(
    path: str | os.PathLike[str], *, writable: bool = False, force_in_use: bool = False
) -> Iterator[Disk]:
    """Writes go to the file itself, and are flushed at the end."""
    source, label = FileSource(path), path_text(path)
    with contextlib.ExitStack() as stack, explained(f"open {label}"):
        if writable and not source.is_file:
            rules = TargetRules(overwrite=True, force_in_use=force_in_use)
            volume = stack.enter_context(open_target(Path(path), 0, rules)).volume
            assert volume
        else:
            fd = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
            file = CachedFile(fd) if source.is_file else DiskFile(fd)
            stack.callback(file.close)
            if writable and not force_in_use:
                with contextlib.suppress(OSError):  # first, so that of two at least one sees it
                    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _NO_OTHER_WRITER)
                refuse_if_in_use(fd, label, lock=False)
            volume = FileVolume(file, label)
        opened = stack.pop_all()
    with opened:
        disk = VolumeDisk(volume, identity_of(source.identity), writable=writable)
        opened.callback(disk.flush)
        yield disk
