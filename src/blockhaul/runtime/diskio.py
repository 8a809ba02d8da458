"""Reading and writing local files without changing what the page cache holds.

What is cached is read from the cache and stays there. Everything else goes by direct I/O, or,
where that cannot be had, through the cache and is dropped from it afterwards.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import stat
import struct
from pathlib import Path

from blockhaul.runtime.buffers import KIB, Bytes, address_of

# Direct I/O wants addresses, offsets and lengths in whole sectors. A page is a multiple of them.
ALIGNMENT = mmap.PAGESIZE
SMALLEST_DIRECT_WRITE = 64 * KIB
FLOCK = struct.Struct("hhqqi4x")  # fcntl's struct flock: type, whence, start, length, pid

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_PUNCH_HOLE_KEEP_SIZE = 0x03


class DiskFile:
    """Positional I/O on a descriptor, which it owns. Safe to call from many threads."""

    def __init__(self, fd: int, *, writable: bool = False) -> None:
        self.fd = fd
        path = f"/proc/self/fd/{fd}"
        try:
            self._direct_fd = os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_DIRECT)
        except OSError:
            self._direct_fd = -1
        self._direct = self._direct_fd >= 0
        # A device's cache can be stale, since a filesystem on it writes past that cache. And to
        # all but a file's owner and writers, the kernel reports every page as cached.
        status = os.fstat(fd)
        self._sees_cache = stat.S_ISREG(status.st_mode) and (
            status.st_uid == os.geteuid() or os.access(path, os.W_OK)
        )
        self._advise(0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would cache pages behind our back
        self._advise(0, 0, os.POSIX_FADV_NOREUSE)

    def close(self) -> None:
        """A late write then fails, and cannot reach the next file that gets these numbers."""
        direct, fd, self._direct_fd, self.fd = self._direct_fd, self.fd, -1, -1
        if direct >= 0:
            os.close(direct)
        os.close(fd)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer`, or as much of it as the file holds. Returns the count."""
        if not buffer:
            return 0
        cached = self._cached_pages(offset, len(buffer))
        if 0 not in cached:
            return self.read_cached(buffer, offset)
        done = 0
        if direct := self._direct_length(buffer, offset):
            try:
                done = os.preadv(self._direct_fd, [buffer[:direct]], offset)
            except OSError as error:
                self._give_up_direct(error)
        if done < len(buffer):
            done += self.read_cached(buffer[done:], offset + done)
            self._drop_new_pages(offset, cached)
        return done

    def is_cached(self, offset: int, length: int) -> bool:
        return self._sees_cache and 0 not in self._cached_pages(offset, length)

    def read_cached(self, buffer: memoryview, offset: int) -> int:
        """As `read_into`, for a range that `is_cached`. Any other would stay in the cache."""
        done = os.preadv(self.fd, [buffer], offset)
        while done < len(buffer) and (count := os.preadv(self.fd, [buffer[done:]], offset + done)):
            done += count
        return done

    def write(self, data: Bytes, offset: int) -> None:
        view = memoryview(data)
        done = 0
        if len(view) >= SMALLEST_DIRECT_WRITE and (direct := self._direct_length(view, offset)):
            try:
                done = os.pwrite(self._direct_fd, view[:direct], offset)
            except OSError as error:
                self._give_up_direct(error)
        while done < len(view):
            done += os.pwrite(self.fd, view[done:], offset + done)
        if not self._direct:
            self._advise(offset, done, os.POSIX_FADV_DONTNEED)  # starts the write-back

    def punch(self, offset: int, length: int) -> bool:
        """Make a range read as zeros without writing them. False where that cannot be done."""
        if _libc.fallocate(self.fd, _PUNCH_HOLE_KEEP_SIZE, offset, length) == 0:
            return True
        code = ctypes.get_errno()
        if code in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.ENODEV, errno.EBUSY):
            return False
        raise OSError(code, os.strerror(code))

    def sync(self) -> None:
        os.fsync(self.fd)
        if not self._direct:
            self._advise(0, 0, os.POSIX_FADV_DONTNEED)

    def _direct_length(self, view: memoryview, offset: int) -> int:
        if not self._direct or view.readonly or (offset | address_of(view)) % ALIGNMENT:
            return 0
        return len(view) - len(view) % ALIGNMENT

    def _give_up_direct(self, error: OSError) -> None:
        # Some filesystems take O_DIRECT at open and refuse it at the first transfer.
        if error.errno != errno.EINVAL:
            raise error
        self._direct = False

    def _cached_pages(self, offset: int, length: int) -> bytes:
        """One byte for each page that the range touches: 0 if it is not known to be cached."""
        start = offset - offset % ALIGNMENT
        length += offset - start
        count = -(-length // ALIGNMENT)
        if not self._sees_cache:
            return bytes(count)
        pages = ctypes.create_string_buffer(count)
        address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, self.fd, start)
        if address != -1:
            _libc.mincore(address, length, pages)
            _libc.munmap(address, length)
        return pages.raw

    def _drop_new_pages(self, offset: int, cached: bytes) -> None:
        start = offset - offset % ALIGNMENT
        end = 0
        while (first := cached.find(0, end)) >= 0:
            end = cached.find(1, first)
            end = len(cached) if end < 0 else end
            length = (end - first) * ALIGNMENT
            self._advise(start + first * ALIGNMENT, length, os.POSIX_FADV_DONTNEED)

    def _advise(self, offset: int, length: int, advice: int) -> None:
        with contextlib.suppress(OSError):
            os.posix_fadvise(self.fd, offset, length, advice)


def sync_directory(path: Path) -> None:
    """Make the names in a directory durable."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # SMB and some FUSE mounts
            raise
    finally:
        os.close(fd)
