"""Raw files and block devices as volumes, taken byte for byte."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from blockhaul.runtime.buffers import GIB, MIB, allocate
from blockhaul.runtime.diskio import DiskFile
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import host_name, path_text
from blockhaul.volumes.base import Extent, Read, WritableVolume
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source

_NEXT_STEPS = {
    errno.ENOENT: "check the path",
    errno.EACCES: "run as a user who has the permission",
    errno.EPERM: "run as a user who has the permission",
    errno.EIO: "look for disk errors in the kernel log",
    errno.ENOSPC: "free some space or choose another target",
    errno.EDQUOT: "raise the quota or choose another target",
    errno.EFBIG: "its filesystem or a ulimit allows no file that large, so choose another target",
    errno.EROFS: "mount it for writing or choose another target",
    errno.EPIPE: "the program that read it has ended, so see its messages",
}


def volume_error(action: str, error: OSError) -> VolumeError:
    step = _NEXT_STEPS.get(error.errno or 0, "check the path and its filesystem")
    return VolumeError(f"cannot {action}: {error.strerror or error}; {step}")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise volume_error(action, error) from error


class FileVolume(WritableVolume):
    holes_are_certain = True

    def __init__(self, file: DiskFile, label: str) -> None:
        self._file = file
        self._label = label
        self._is_device = stat.S_ISBLK(os.fstat(file.fd).st_mode)
        self._known_data = Extent(0, 0)
        self.size = os.lseek(file.fd, 0, os.SEEK_END)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._read(self._file.read_into, buffer, offset)

    def instant_reader(self, offset: int, length: int) -> Read | None:
        is_cached = self._file.is_cached(offset, length)
        return functools.partial(self._read, self._file.read_cached) if is_cached else None

    def _read(self, how: Callable[[memoryview, int], int], buffer: memoryview, offset: int) -> None:
        try:
            count = how(buffer, offset)
        except OSError as error:
            action = f"read {len(buffer)} bytes at offset {offset} of {self._label}"
            raise volume_error(action, error) from error
        if count < len(buffer):
            raise self._shrank()

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        if self._is_device:
            yield from super().extents(offset, length)
            return
        end = offset + length
        while offset < end and (data := self._next_data(offset, end)):
            offset = min(data.end, end)
            yield Extent(data.offset, offset - data.offset)

    def data_size(self) -> int:
        if self._is_device:
            return self.size
        return min(self.size, os.fstat(self._file.fd).st_blocks * 512)

    def write(self, data: memoryview, offset: int) -> None:
        with explained(f"write to {self._label} at offset {offset}"):
            self._file.write(data, offset)

    def zero(self, offset: int, length: int) -> None:
        with explained(f"zero {self._label} at offset {offset}"):
            self._known_data = Extent(0, 0)
            if not self._file.punch(offset, length):
                zeros = allocate(MIB)
                for start in range(offset, offset + length, MIB):
                    self._file.write(zeros[: offset + length - start], start)

    def flush(self) -> None:
        with explained(f"flush {self._label}"):
            self._file.sync()

    def _next_data(self, offset: int, end: int) -> Extent | None:
        # Finding the next hole can take a walk over the whole file, whatever the range. So the
        # last answer is kept, and a small range of a large file is not asked about.
        known = self._known_data
        if known.offset <= offset < known.end:
            return Extent(offset, known.end - offset)
        fd = self._file.fd
        try:
            start = os.lseek(fd, offset, os.SEEK_DATA)
            if start >= end:
                return None
            if end - start <= MIB and self.size - end > GIB:
                return Extent(start, end - start)
            hole = os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):  # no hole map
                return Extent(offset, end - offset)
            if error.errno != errno.ENXIO:
                raise volume_error(f"find the data in {self._label}", error) from error
            # The end of a file that was cut looks just like a last hole.
            if os.fstat(fd).st_size < self.size:
                raise self._shrank() from None
            return None
        self._known_data = known = Extent(start, max(hole - start, 1))
        return known

    def _shrank(self) -> VolumeError:
        return VolumeError(
            f"{self._label} ended before its {self.size} bytes were read; "
            "stop what is changing it, or use a snapshot of it"
        )


@contextlib.contextmanager
def open_file_volume(
    path: str | os.PathLike[str], label: str, *, writable: bool = False
) -> Iterator[FileVolume]:
    """A file or device that exists, at the size that it has. The caller keeps other writers out."""
    with explained(f"open {label}"):
        file = DiskFile(os.open(path, os.O_RDWR if writable else os.O_RDONLY), writable=writable)
    with contextlib.closing(file):
        with explained(f"find the size of {label}"):
            volume = FileVolume(file, label)
        yield volume


def file_identity(path: str | os.PathLike[str]) -> str:
    # Links stay unresolved: /dev/vg/lv is the lasting name, and /dev/dm-3 is not.
    return f"{host_name()}:{path_text(os.path.abspath(path))}"


class FileSource(Source):
    """Nothing holds a file still, so a change during the backup can only be reported."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._label = path_text(os.path.abspath(path))
        self.identity = file_identity(path)
        with explained(f"open {self._label}"):
            mode = self._path.stat().st_mode
        self._refuse_other_kinds(mode)
        self.is_file = stat.S_ISREG(mode)

    def claim(self, request: Request) -> AbstractContextManager[object]:
        # Nothing is kept on a file, so runs under other names cannot be in the way.
        return claim_on_host(request.owner, self._label, f"{self.identity} {request.name}")

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        if not self.is_file and self._is_in_use():
            request.warn(
                f"{self._label} is mounted or in use. Unless it is frozen or read-only, its backup "
                "may miss recent writes and mix old and new data; back up a snapshot of it"
            )
        with explained(f"open {self._label}"):
            file = DiskFile(os.open(self._path, os.O_RDONLY))
        with contextlib.closing(file):
            before = os.fstat(file.fd)
            with explained(f"find the size of {self._label}"):
                volume = FileVolume(file, self._label)
                if not volume.size and os.pread(file.fd, 1, 0):
                    raise VolumeError(f"{self._label} has content but no size; copy it to a file")
            yield Capture([CapturedVolume(os.path.basename(self._label), volume)])
            after = os.fstat(file.fd)
            if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                request.warn(
                    f"{self._label} changed while it was read, so the snapshot may mix old and "
                    "new data; stop its writer, or use a snapshot of it, and back up again"
                )

    def _is_in_use(self) -> bool:
        try:
            os.close(os.open(self._path, os.O_RDONLY | os.O_EXCL))
        except OSError as error:
            return error.errno == errno.EBUSY
        return False

    def _refuse_other_kinds(self, mode: int) -> None:
        if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
            kind = "a directory" if stat.S_ISDIR(mode) else "a pipe, socket or character device"
            more = ", or pipe the data to `backup -`" * stat.S_ISFIFO(mode)
            raise VolumeError(f"{self._label} is {kind}; give a file or a block device{more}")
