"""A directory as the back end. Its files are those of a `DirectoryStore`, made as durably."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from blockhaul.gateway.backend import Backend, Download, Found, Upload
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.targets import Range, fault_of
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.diskio import DiskFile, sync_directory
from blockhaul.runtime.errors import (
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    TransientStoreError,
    UsageError,
)
from blockhaul.runtime.newfile import NewFile
from blockhaul.runtime.text import path_text
from blockhaul.runtime.watched import File
from blockhaul.stores.directory import DirectoryStore

# A repository has a directory in each of these for each snapshot or prune. It goes with its files.
_PASSING = ("snapshots", "marks", "leases", "index", "prunes", "checks")
_MOST_REMEMBERED = 20_000
_ABSENT = (FileNotFoundError, NotADirectoryError)


class DirectoryBackend(Backend, DirectoryStore):
    takes_pieces = True
    default_memory = 128 * MIB

    def __init__(self, root: File) -> None:
        DirectoryStore.__init__(self, root)
        if not os.path.isdir(root):
            raise UsageError(f"{path_text(root)} is not a directory; create or mount it first")
        self._inode = self._root.stat().st_ino

    def check(self) -> None:
        """An empty mount point must neither take backups nor say that there are none."""
        with contextlib.suppress(OSError):
            if self._root.stat().st_ino == self._inode:
                return
        raise TransientStoreError(
            f"{self.location} is gone or was replaced; mount it again, or restart the gateway"
        )

    def upload(self, key: str) -> Upload:
        return _FileUpload(self, key)

    def download(self, key: str, wanted: Range | None) -> Download:
        with contextlib.ExitStack() as stack:
            with self.explained("read", key):
                file = DiskFile(self._open(key))
                stack.callback(file.close)
                found = self._regular(key, os.fstat(file.fd))
            span = wanted.within(found.size) if wanted else range(found.size)
            position = span.start

            def fill(buffer: memoryview) -> None:
                nonlocal position
                with self._explained("read", key):
                    if file.read_into(buffer, position) != len(buffer):
                        raise StoreError(f"{self._root / key} was cut short while it was read")
                position += len(buffer)

            return Download(found, span, fill, stack.pop_all().close)

    def describe(self, key: str) -> Found:
        with self.explained("read", key):
            try:
                return self._regular(key, (self._root / key).stat())
            except _ABSENT:
                raise ObjectMissingError(key) from None

    def remove(self, key: str) -> None:
        path = self._root / key
        with self.explained("delete", key), contextlib.suppress(*_ABSENT, IsADirectoryError):
            path.unlink()
            if _is_passing(key):
                with contextlib.suppress(OSError):  # it is not empty
                    path.parent.rmdir()
                    path = path.parent
            sync_directory(path.parent)

    def objects(self, prefix: str, after: str) -> Iterator[Found]:
        with self.explained("list", prefix):
            directory, slash, start = prefix.rpartition("/")
            yield from self._after(directory + slash, start, after)

    @contextlib.contextmanager
    def explained(self, verb: str, key: str) -> Iterator[None]:
        """Checked again at the end, since what seemed absent may have gone with the directory."""
        self.check()
        try:
            with self._explained(verb, key):
                yield
        except ObjectMissingError:
            self.check()
            raise
        self.check()

    def make_room_for(self, key: str, *, afresh: bool) -> Path:
        path = self._root / key
        if afresh or len(self._durable_directories) > _MOST_REMEMBERED:
            self._durable_directories.clear()
        if _is_passing(key):  # another process may have made it anew, and not synced it yet
            self._durable_directories.discard(path.parent)
        self._make_directory(path.parent)
        return path

    def _after(self, directory: str, start: str, after: str) -> Iterator[Found]:
        try:
            with os.scandir(self._root / directory) as entries:
                named = (entry for entry in entries if entry.name.startswith(start))
                keys = (directory + entry.name + "/" * entry.is_dir() for entry in named)
                later = sorted(key for key in keys if key >= after[: len(key)])
        except _ABSENT:
            return
        for key in later:
            if fault_of(key.removesuffix("/")):
                continue
            if key.endswith("/"):
                yield from self._after(key, "", after)
            elif key > after:
                with contextlib.suppress(FileNotFoundError, ObjectMissingError):
                    yield self._regular(key, os.stat(f"{self._root}/{key}"))

    def _regular(self, key: str, status: os.stat_result) -> Found:
        if not stat.S_ISREG(status.st_mode):
            raise ObjectMissingError(key)
        return Found(key, status.st_size, status.st_mtime, _etag(status))


class _FileUpload(Upload):
    def __init__(self, backend: DirectoryBackend, key: str) -> None:
        self._backend = backend
        self._key = key
        self._new: NewFile | None = None
        self._written = 0

    def write(self, piece: memoryview) -> None:
        with self._explained():
            self._append(piece)

    def commit(self, last_piece: memoryview, *, if_absent: bool) -> str:
        with self._explained(), contextlib.closing(self):
            new, attempt = self._append(last_piece), 0
            while True:
                try:
                    path = self._backend.make_room_for(self._key, afresh=attempt > 0)
                    new.publish(replace=not if_absent)
                    return _etag(os.fstat(new.file.fd))
                except FileNotFoundError:  # a delete took the empty directory away
                    if (attempt := attempt + 1) > 3:
                        raise
                except FileExistsError:
                    if path.is_dir():
                        raise IsADirectoryError from None
                    sync_directory(path.parent)  # the client may find it its own, and rely on it
                    raise ObjectExistsError(self._key) from None

    def close(self) -> None:
        new, self._new, self.is_open = self._new, None, False
        if new:
            new.__exit__()

    def _append(self, piece: memoryview) -> NewFile:
        attempt = 0
        while self._new is None:
            try:
                path = self._backend.make_room_for(self._key, afresh=attempt > 0)
                self._new, self.is_open = NewFile(path, 0o666), True
            except (FileNotFoundError, PermissionError):  # ext4 says the latter as it goes
                if (attempt := attempt + 1) > 3:
                    raise
        self._new.file.write(piece, self._written)
        self._written += len(piece)
        return self._new

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        with self._backend.explained("write", self._key):
            try:
                yield
            except (IsADirectoryError, NotADirectoryError):
                raise S3Error(
                    "InvalidArgument", "in a directory, a key cannot be both an object and a folder"
                ) from None


def _is_passing(key: str) -> bool:
    return Path(key).parent.parent.name in _PASSING


def _etag(status: os.stat_result) -> str:
    """Shaped as that of an upload in parts, which no client takes for the content's MD5."""
    identity = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()
    return f'"{hashlib.blake2s(identity, digest_size=16).hexdigest()}-1"'
