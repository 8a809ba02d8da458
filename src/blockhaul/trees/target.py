"""Making entries in a directory. Nothing in it, or in what is written, can lead outside it.

Every name is reached through descriptors that follow no link. What exists is replaced, and never
written through, since it may have another name elsewhere.
"""

import contextlib
import ctypes
import errno
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, cast

from blockhaul.runtime.buffers import MIB, Bytes
from blockhaul.trees.base import Item, is_made_up
from blockhaul.trees.folders import Folders, by_name, read_xattrs

DEFAULT_ACL = b"system.posix_acl_default"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_SET_ID = stat.S_ISUID | stat.S_ISGID
# The target cannot hold it, or this user may not set it. Any other error fails the restore.
_REFUSALS = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.EINVAL, errno.E2BIG, errno.ERANGE)

OnRefusal = Callable[[bytes, str], None]
"""Hears of a path, and what of it could not be restored."""


class Described(Protocol):
    path: bytes
    mode: int
    uid: int
    gid: int
    mtime: int
    size: int
    target: bytes
    device: int
    xattrs: dict[bytes, bytes]


class OpenFile:
    """It is removed unless it is finished. One that replaces another has a temporary name."""

    __slots__ = ("entry", "fd", "name", "temporary")

    def __init__(self, entry: Described, fd: int, name: bytes, temporary: bytes | None) -> None:
        self.entry, self.fd, self.name, self.temporary = entry, fd, name, temporary

    def write(self, data: Bytes, offset: int) -> None:
        while (count := os.pwrite(self.fd, data, offset)) < len(data):
            data, offset = data[count:], offset + count


class Maker(Folders):
    """For one thread. Its methods raise OSError."""

    def __init__(self, root: int, on_refusal: OnRefusal) -> None:
        super().__init__(root)
        self._on_refusal = on_refusal
        self._root_before: Item | None = None

    def directory(self, path: bytes) -> bool:
        """Make it one that this user alone can write to. Returns whether it existed."""
        folder, name = self.parent_of(path)
        try:
            os.mkdir(name, 0o700, dir_fd=folder)
        except FileExistsError:
            if not stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
                os.unlink(name, dir_fd=folder)
                return self.directory(path)
            return True
        return False

    def open_up(self, path: bytes) -> None:
        """Let a directory that existed take new entries, and pass no ACL on to them."""
        with self._pinned(path, os.O_DIRECTORY) as link:
            if not path:
                status, xattrs = os.fstat(self._root), read_xattrs(self._root)
                owner = status.st_uid, status.st_gid
                self._root_before = Item(path, status.st_mode, *owner, xattrs=xattrs)
            with contextlib.suppress(PermissionError):
                os.chmod(link, stat.S_IMODE(os.stat(link).st_mode) | 0o700)
            with contextlib.suppress(OSError):
                os.removexattr(link, DEFAULT_ACL)

    def finish_existing(self, entry: Described, *, is_new: bool) -> None:
        """Give its metadata to a directory, or to a file whose content is right."""
        if is_made_up(entry.path, entry.device) and (before := self._root_before):
            before.mtime, before.device = time.time_ns(), entry.device
            entry = cast(Described, before)
        if stat.S_ISREG(entry.mode) and os.geteuid():  # its mode may bar its owner from xattrs
            with self._pinned(entry.path) as link, contextlib.suppress(PermissionError):
                os.chmod(link, 0o600)
        folder, name = self.parent_of(entry.path)
        flags = _DIRECTORY if stat.S_ISDIR(entry.mode) else os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(name, flags, dir_fd=folder)
        try:
            for extra in () if is_new else read_xattrs(fd).keys() - entry.xattrs.keys():
                with self._unless_refused(entry, "an old xattr is left"):
                    os.removexattr(fd, extra)
            self._describe(fd, entry)
        finally:
            os.close(fd)

    def start_file(self, entry: Described) -> OpenFile:
        folder, name = self.parent_of(entry.path)
        try:
            return OpenFile(entry, os.open(name, _NEW_FILE, 0o600, dir_fd=folder), name, None)
        except FileExistsError:
            temporary = _temporary_name()
            fd = os.open(temporary, _NEW_FILE, 0o600, dir_fd=folder)
            return OpenFile(entry, fd, name, temporary)

    def finish_file(self, file: OpenFile, *, has_holes: bool) -> None:
        if has_holes:
            os.ftruncate(file.fd, file.entry.size)
        self._describe(file.fd, file.entry)
        fd, file.fd = file.fd, -1
        os.close(fd)
        if file.temporary:
            _replace(self.parent_of(file.entry.path)[0], file.temporary, file.name)

    def discard(self, file: OpenFile) -> None:
        with contextlib.suppress(OSError):
            os.unlink(file.temporary or file.name, dir_fd=self.parent_of(file.entry.path)[0])
        if file.fd >= 0:
            os.close(file.fd)

    def special(self, entry: Described) -> bool:
        """A symbolic link, a device, a FIFO or a socket. Returns whether it could be made."""

        def make(folder: int, name: bytes) -> None:
            if stat.S_ISLNK(entry.mode):
                os.symlink(entry.target, name, dir_fd=folder)
            else:
                os.mknod(name, stat.S_IFMT(entry.mode) | 0o600, entry.device, dir_fd=folder)

        try:
            self._place(entry.path, make)
        except PermissionError as error:
            if error.errno != errno.EPERM:
                raise
            self._on_refusal(entry.path, "a device, FIFO or link could not be made")
            return False
        with self._pinned(entry.path) as link:
            if (os.stat(link).st_mode ^ entry.mode) >> 12:
                raise OSError(errno.EEXIST, "another program replaced it")
            self._describe(link, entry)
        return True

    def link(self, first: bytes, path: bytes) -> None:
        with Folders(self._root) as other:
            source, old = other.parent_of(first)

            def make(folder: int, name: bytes) -> None:
                os.link(old, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)

            self._place(path, make)

    def _place(self, path: bytes, make: Callable[[int, bytes], None]) -> None:
        folder, name = self.parent_of(path)
        try:
            make(folder, name)
        except FileExistsError:
            make(folder, temporary := _temporary_name())
            try:
                _replace(folder, temporary, name)
            finally:  # it stays if both were names of one file
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(temporary, dir_fd=folder)

    @contextlib.contextmanager
    def _pinned(self, path: bytes, flags: int = 0) -> Iterator[bytes]:
        """A name for the very thing at a path, even if that is a link, or is swapped for one."""
        folder, name = self.parent_of(path)
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW | flags, dir_fd=folder)
        try:
            yield by_name(fd, b"")[:-1]
        finally:
            os.close(fd)

    def _describe(self, file: int | bytes, entry: Described) -> None:
        """The owner comes first, since changing it clears set-id bits and capabilities."""
        mode = stat.S_IMODE(entry.mode)
        try:
            os.chown(file, entry.uid, entry.gid)
        except OSError as error:
            self._note(error, entry, "the owner could not be set")
            mode &= ~_SET_ID  # or it would run as whoever restores it
        if entry.xattrs:
            self._set_xattrs(file, entry, entry.xattrs)
        try:
            if not stat.S_ISLNK(entry.mode):
                os.chmod(file, mode)
        except OSError as error:
            self._note(error, entry, "the mode could not be set")
        try:
            os.utime(file, ns=(entry.mtime, entry.mtime))
        except OSError as error:
            self._note(error, entry, "the time could not be set")

    def _set_xattrs(
        self, file: int | bytes, entry: Described, xattrs: Mapping[bytes, bytes]
    ) -> None:
        # An ACL changes the mode, and may take away the right to set the others.
        for name in sorted(xattrs, key=lambda name: name.startswith(b"system.")):
            with self._unless_refused(entry, "an xattr or ACL could not be set"):
                _set_xattr(file, name, xattrs[name])

    @contextlib.contextmanager
    def _unless_refused(self, entry: Described, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._note(error, entry, what)

    def _note(self, error: OSError, entry: Described, what: str) -> None:
        if error.errno not in _REFUSALS:
            raise error
        if not is_made_up(entry.path, entry.device):
            self._on_refusal(entry.path, what)


def _set_xattr(file: int | bytes, name: bytes, value: bytes) -> None:
    try:
        os.setxattr(file, name, value)
    except OSError as error:
        # ext4 has one block for a file's xattrs, and then answers as if the disk were full.
        if (
            error.errno == errno.ENOSPC
            and (disk := os.statvfs(file)).f_bavail * disk.f_frsize > MIB
        ):
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG)) from error
        raise


def _temporary_name() -> bytes:
    return b".blockhaul-" + os.urandom(8).hex().encode()


def _replace(folder: int, new: bytes, name: bytes) -> None:
    try:
        os.rename(new, name, src_dir_fd=folder, dst_dir_fd=folder)
    except IsADirectoryError:
        os.rmdir(name, dir_fd=folder)  # only if it is empty
        os.rename(new, name, src_dir_fd=folder, dst_dir_fd=folder)


def sync_filesystem(fd: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(fd):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
