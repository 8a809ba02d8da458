"""A raw file or a block device as a disk."""

import contextlib
import os
import stat
from collections.abc import Iterator

from blockhaul.export.disk import Disk
from blockhaul.export.volume_disk import VolumeDisk, identity_of
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.diskio import DiskFile
from blockhaul.runtime.text import path_text
from blockhaul.volumes.file import FileVolume, explained, file_identity


class CachedFile(DiskFile):
    """Goes through the page cache, since a guest reads the same again, and in small pieces."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._direct_fd = -1
        self._sees_cache = False

    def read_into(self, buffer: memoryview, offset: int) -> int:
        return self.read_cached(buffer, offset)

    def write(self, data: Bytes, offset: int) -> None:
        done = os.pwrite(self.fd, data, offset)
        while done < len(data):
            done += os.pwrite(self.fd, data[done:], offset + done)

    def sync(self) -> None:
        os.fdatasync(self.fd)


@contextlib.contextmanager
def file_disk(path: str | os.PathLike[str], *, writable: bool = False) -> Iterator[Disk]:
    label = path_text(path)
    with explained(f"open {label}"):
        fd = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
    is_file = stat.S_ISREG(os.fstat(fd).st_mode)
    with contextlib.closing(CachedFile(fd) if is_file else DiskFile(fd, writable=writable)) as file:
        yield VolumeDisk(FileVolume(file, label), identity_of(file_identity(path)), writable=writable)
