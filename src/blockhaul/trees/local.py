"""A directory on this machine as a tree. No link is followed, even one that appears meanwhile."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator, Sequence

from blockhaul.runtime.job import Job
from blockhaul.trees.base import Content, Item, OnProblem, Reading, Tree, UnreadableError
from blockhaul.trees.excludes import WalkRules
from blockhaul.trees.folders import Folders, read_xattrs
from blockhaul.trees.waiting import blocks_read, is_remote
from blockhaul.trees.walk import Walk, cause_of, describe, identity_of, times_of

_FIRST_FEW = 4  # files, which show whether a batch is in memory
_CHANGED = "it changed while it was read"
_REPLACED = "it was replaced while it was read"
# If it has become a FIFO, opening it must not wait.
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class LocalTree(Tree):
    def __init__(self, root: int, rules: WalkRules) -> None:
        """`root` is the descriptor of a directory, which the caller closes."""
        self.root = root
        self._rules = rules
        self._user = os.geteuid()

    def walk(self, job: Job, on_problem: OnProblem) -> Iterator[Item]:
        return Walk(self.root, self._rules, job, on_problem).items()

    def find(self, path: bytes) -> Item | None:
        with contextlib.suppress(OSError), Folders(self.root) as folders:
            folder, name = folders.parent_of(path)
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            return describe(folder, name, path, status, time.time_ns())
        return None

    @contextlib.contextmanager
    def open(self, item: Item, old_stamp: bytes = b"") -> Iterator[Content]:
        with _explained(), Folders(self.root) as folders:
            fd = self._open(folders, item)
        try:
            with _explained():
                if _is_another(os.fstat(fd), item):
                    raise UnreadableError(_REPLACED)
            yield _File(fd, item)
        finally:
            os.close(fd)

    def read_small(self, items: Sequence[Item], buffer: memoryview) -> list[Reading]:
        readings, place, before = list[Reading](), 0, blocks_read()
        with Folders(self.root) as folders:
            for item in items:
                if len(readings) == _FIRST_FEW and (
                    blocks_read() > before or is_remote(identity_of(item)[0])
                ):
                    self._ask_for(folders, items[_FIRST_FEW:])
                size = item.size
                try:
                    fd = self._open(folders, item)
                    try:
                        done = 0
                        while done < size and (
                            count := os.preadv(fd, (buffer[place + done : place + size],), done)
                        ):
                            done += count
                        readings.append(_ended(fd, item, done))
                    finally:
                        os.close(fd)
                except OSError as error:
                    readings.append(Reading(None, None, cause_of(error)))
                place += size
        return readings

    def _ask_for(self, folders: Folders, items: Sequence[Item]) -> None:
        """Have the kernel fetch them side by side."""
        for item in items:
            with contextlib.suppress(OSError):
                fd = self._open(folders, item)
                try:
                    os.posix_fadvise(fd, 0, item.size, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(fd)

    def _open(self, folders: Folders, item: Item) -> int:
        folder, name = folders.parent_of(item.path)
        if self._user in (0, item.uid):
            try:
                return os.open(name, _FLAGS | os.O_NOATIME, dir_fd=folder)
            except PermissionError:
                pass
        return os.open(name, _FLAGS, dir_fd=folder)


class _File(Content):
    """It ends at the size that the walk saw, however it grows."""

    def __init__(self, fd: int, item: Item) -> None:
        self._fd = fd
        self._item = item
        self._position = 0
        self._data_end = 0 if item.is_sparse else item.size

    def read_into(self, buffer: memoryview) -> int:
        with _explained():
            if self._position >= self._data_end:
                self._data_end = self._next(os.SEEK_HOLE, self._item.size)
            wanted = buffer[: max(0, self._data_end - self._position)]
            count = os.preadv(self._fd, (wanted,), self._position) if wanted else 0
        self._position += count
        return count

    def skip_hole(self) -> int:
        if self._position < self._data_end:  # it was cut short
            return 0
        start = self._position
        with _explained():
            self._position = self._next(os.SEEK_DATA, start)
        return self._position - start

    def seek(self, offset: int) -> None:
        self._position, self._data_end = offset, 0

    def finish(self) -> Reading:
        with _explained():
            return _ended(self._fd, self._item, self._position)

    def _next(self, whence: int, without_map: int) -> int:
        try:
            found = os.lseek(self._fd, self._position, whence)
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.EINVAL, errno.EOPNOTSUPP):
                raise
            found = os.fstat(self._fd).st_size if error.errno == errno.ENXIO else without_map
        return max(self._position, min(found, self._item.size))


def _is_another(status: os.stat_result, item: Item) -> bool:
    # On overlayfs, the device of an open file may not be that of its name.
    return status.st_ino != identity_of(item)[1] or bool((status.st_mode ^ item.mode) >> 12)


def _ended(fd: int, item: Item, length: int) -> Reading:
    status = os.fstat(fd)
    if _is_another(status, item):
        return Reading(None, None, _REPLACED)
    times = item.mtime, identity_of(item)[2]
    is_same = length == item.size == status.st_size and times_of(status) == times
    return Reading(length, read_xattrs(fd), None if is_same else _CHANGED)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableError(cause_of(error)) from error
