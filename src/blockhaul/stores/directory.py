"""A store in a directory, local or on NFS. An object is a file, visible only once durable."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.diskio import SMALLEST_DIRECT_WRITE, DiskFile, sync_directory
from blockhaul.runtime.errors import (
    DeniedError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    StoreFullError,
    TransientStoreError,
)
from blockhaul.runtime.newfile import TEMPORARY_PREFIX, NewFile
from blockhaul.stores.base import ObjectInfo, Page, Placement, Store, check_size
from blockhaul.stores.throttled import portions

_NEXT_STEPS = {
    errno.ENOSPC: "free some space there and try again; earlier snapshots are whole",
    errno.EDQUOT: "raise the quota and try again; earlier snapshots are whole",
    errno.EACCES: "check the permissions, or run as a user who has them",
    errno.EPERM: "check the permissions, or run as a user who has them",
    errno.EROFS: "mount the filesystem for writing",
    errno.ENOTDIR: "a repository needs a directory, so choose another location",
}
_KINDS = {
    errno.ENOSPC: StoreFullError,
    errno.EDQUOT: StoreFullError,
    errno.EACCES: DeniedError,
    errno.EPERM: DeniedError,
}
# What a soft NFS mount gives while its server is away.
_TRANSIENT = (errno.ESTALE, errno.ETIMEDOUT)


def _is_passing(name: str) -> bool:
    """Whether its directory goes with its last file. There is one for each snapshot or prune."""
    return name.count("/") == 2 and not name.startswith(("data/", "meta/"))


class DirectoryStore(Store):
    lists_in_order = True

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).absolute()
        self._durable_directories: set[Path] = set()
        self.location = str(self._root)

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        path = self._root / name
        with self._explained("write", name):
            for attempts_left in (3, 2, 1, 0):
                try:
                    if _is_passing(name):
                        self._durable_directories.discard(path.parent)
                    self._write(name, data, if_absent)
                    break
                except FileNotFoundError:  # a delete took the empty directory away
                    if not attempts_left:
                        raise

    def _write(self, name: str, data: Bytes, if_absent: bool) -> None:
        path = self._root / name
        self._make_directory(path.parent)
        with NewFile(path, 0o666) as new:
            written = 0
            for piece in portions(data, SMALLEST_DIRECT_WRITE):
                new.file.write(piece, written)
                written += len(piece)
            try:
                new.publish(replace=not if_absent)
            except FileExistsError:
                sync_directory(path.parent)  # the caller may find it its own, and rely on it
                raise ObjectExistsError(f"{name} exists in {self.location}") from None

    def get(self, name: str) -> bytes:
        with self._explained("read", name), open(self._open(name), "rb", buffering=0) as file:
            check_size(name, os.fstat(file.fileno()).st_size)
            return file.readall()

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        with self._explained("read", name), contextlib.closing(DiskFile(self._open(name))) as file:
            return file.read_into(buffer, offset)

    def list_page(self, prefix: str, token: str | None) -> Page:
        directory, slash, start = prefix.rpartition("/")
        return Page(self._walk(directory + slash, start), None)

    def delete(self, name: str) -> None:
        path = self._root / name
        with self._explained("delete", name), contextlib.suppress(FileNotFoundError):
            path.unlink()
            sync_directory(path.parent)
            if _is_passing(name):
                with contextlib.suppress(OSError):  # it is not empty
                    path.parent.rmdir()

    def check_placement(self, placement: Placement) -> str | None:
        if placement.storage_class:
            raise self._lacks("storage classes")
        return super().check_placement(placement)

    def _open(self, name: str) -> int:
        try:
            return os.open(self._root / name, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise ObjectMissingError(f"{name} is not in {self.location}") from None

    def _walk(self, directory: str, start: str) -> Iterator[ObjectInfo]:
        with self._explained("list", directory):
            try:
                with os.scandir(self._root / directory) as entries:
                    names = sorted(
                        entry.name + "/" * entry.is_dir()
                        for entry in entries
                        if entry.name.startswith(start)
                        and not entry.name.startswith((TEMPORARY_PREFIX, ".nfs"))
                    )
            except (FileNotFoundError, NotADirectoryError):
                return
            for name in names:
                if name.endswith("/"):
                    if name != "lost+found/":
                        yield from self._walk(directory + name, "")
                    continue
                try:
                    status = os.stat(f"{self._root}/{directory}{name}")
                except FileNotFoundError:  # deleted since the directory was read
                    continue
                if stat.S_ISREG(status.st_mode):
                    yield ObjectInfo(directory + name, status.st_size, status.st_mtime)

    def _make_directory(self, path: Path) -> None:
        """Make `path` durable too if another process made it and has not synced it yet."""
        if path in self._durable_directories:
            return
        inside = self._root in path.parents
        if inside or not path.is_dir():
            self._make_directory(path.parent)
            try:
                path.mkdir(exist_ok=True)
            except FileExistsError:
                raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a directory") from None
            sync_directory(path.parent)
        self._durable_directories.add(path)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"cannot {verb} {self._root / name}: {error.strerror}"
            if error.errno in _TRANSIENT:
                raise TransientStoreError(cause) from error
            step = _NEXT_STEPS.get(error.errno or 0, "check the path and its filesystem")
            raise _KINDS.get(error.errno or 0, StoreError)(f"{cause}; {step}") from error
