"""Reaching the directories below a root by descriptor, through no link and at any depth."""

import errno
import os
from typing import Self

from blockhaul.trees.base import Xattrs

_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Folders:
    """For one thread. It keeps the last directory open, since the next file is likely in it."""

    def __init__(self, root: int) -> None:
        self._root = self._fd = root
        self._path = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._move_to(self._root, b"")

    def parent_of(self, path: bytes) -> tuple[int, bytes]:
        """A descriptor that is valid until the next call, and the name in it."""
        folder, _, name = path.rpartition(b"/")
        if folder != self._path:
            if not (self._path and folder.startswith(self._path + b"/")):
                self._move_to(self._root, b"")
            for part in filter(None, folder[len(self._path) :].split(b"/")):
                below = self._path + b"/" + part if self._path else part
                self._move_to(os.open(part, _FLAGS, dir_fd=self._fd), below)
        return self._fd, name or b"."

    def _move_to(self, fd: int, path: bytes) -> None:
        if self._fd != self._root:
            os.close(self._fd)
        self._fd, self._path = fd, path


def by_name(folder: int, name: bytes) -> bytes:
    """For the calls that take no `dir_fd`."""
    return b"/proc/self/fd/%d/%b" % (folder, name)


def read_xattrs(file: int | bytes) -> Xattrs:
    """Of a descriptor, or of a path itself. They include its ACLs."""
    follow, found = isinstance(file, int), {}
    try:
        names = os.listxattr(file, follow_symlinks=follow)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        return {}
    for name in sorted(map(os.fsencode, names)):
        try:
            found[name] = os.getxattr(file, name, follow_symlinks=follow)
        except OSError as error:
            if error.errno != errno.ENODATA:  # it was removed since
                raise
    return found
