"""A file that appears under its name only when it is whole and durable."""

import contextlib
import ctypes
import errno
import os
from pathlib import Path
from typing import Self

from blockhaul.runtime.diskio import DiskFile, sync_directory

TEMPORARY_PREFIX = ".blockhaul-partial-"

_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


class NewFile:
    """Write to `file`, then `publish`. Leaving the context without that leaves nothing.

    The file has no name while it is written, so not even a kill leaves it behind. Filesystems
    without O_TMPFILE, NFS among them, get a hidden name instead.
    """

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        self._temporary = path.with_name(TEMPORARY_PREFIX + os.urandom(8).hex())
        try:
            fd = os.open(path.parent, os.O_RDWR | os.O_TMPFILE, mode)
            self._named = False
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
            fd = os.open(self._temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            self._named = True
        self.file = DiskFile(fd, writable=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.file.close()
        finally:
            if self._named:
                with contextlib.suppress(OSError):
                    self._temporary.unlink()

    def publish(self, *, replace: bool) -> None:
        """Without `replace`, raises FileExistsError if the name is taken."""
        self.file.sync()
        if not self._named:
            self._link_unnamed(replace=replace)
        elif replace:
            self._temporary.replace(self._path)
        else:
            _rename_if_absent(self._temporary, self._path)
        sync_directory(self._path.parent)

    def _link_unnamed(self, *, replace: bool) -> None:
        def link(path: Path) -> None:
            # Passing a descriptor makes Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{self.file.fd}", path, src_dir_fd=self.file.fd)
            os.fsync(self.file.fd)  # the link count belongs to the file, not to its directory

        try:
            link(self._path)
        except FileExistsError:
            if not replace:
                raise
            self._named = True
            link(self._temporary)
            self._temporary.replace(self._path)


def _rename_if_absent(old: Path, new: Path) -> None:
    try:
        os.link(old, new)  # NFS has this, and no exclusive rename
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        # exFAT and SMB have no hard links.
        rename = ctypes.CDLL(None, use_errno=True).renameat2
        if rename(_AT_FDCWD, bytes(old), _AT_FDCWD, bytes(new), _RENAME_NOREPLACE):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code)) from None
