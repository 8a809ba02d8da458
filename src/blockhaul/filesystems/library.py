"""Calling libyal's libraries, which read a volume through a file object.

They verify no checksum, and they hide what a read raised. So all that they read is checked on its
way to them, and the first failure is raised in place of theirs.
"""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from blockhaul.filesystems.base import FilesystemError, damaged
from blockhaul.filesystems.mapped import MappedVolume, Run, read_at
from blockhaul.volumes.base import Volume

Check = Callable[[bytes], None]
SPARSE = 1


def load(module: str, kind: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FilesystemError(
            f"reading files from {kind} needs the extra `filesystems`; in blockhaul's source "
            "directory, run: pip install '.[filesystems]'"
        ) from error


class Window:
    """The file object. `shown` holds what a library gets at an offset, in place of the volume's."""

    def __init__(self, volume: Volume) -> None:
        self.shown: dict[int, bytes] = {}
        self._volume = volume
        self._position = 0
        self._check: Check | None = None
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def calling(self, what: str, check: Check | None = None) -> Iterator[None]:
        """Around every call that may read. `what` is named if the library fails."""
        with self._lock:
            self._check, self._failure = check, None
            try:
                yield
            except (OSError, OverflowError, UnicodeError, MemoryError) as error:
                if self._failure is None:
                    raise damaged(f"{what} cannot be parsed") from error
            if self._failure:
                raise self._failure

    def read(self, length: int) -> bytes:
        try:
            if (data := self.shown.get(self._position)) is None:
                data = read_at(self._volume, self._position, length)
                if self._check:
                    self._check(data)
        except BaseException as error:
            self._failure = self._failure or error
            return b""
        self._position += min(length, len(data))
        return data[:length]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self._volume.size)[whence]

    def tell(self) -> int:
        return self._position

    def get_size(self) -> int:
        return self._volume.size


def extents_of(entry: Any) -> Iterator[tuple[int, int, int, int]]:
    """Of a library's file: each one's offset in it, length, start in the volume, and flags."""
    offset = 0
    for index in range(entry.number_of_extents):
        start, length, flags = entry.get_extent(index)
        yield offset, length, start, flags
        offset += length


def mapped_content(entry: Any, volume: Volume, size: int) -> Volume:
    """It is read past the library, so that threads need not take turns."""
    runs, end = [], 0
    for offset, length, start, flags in extents_of(entry):
        end = offset + length
        if not flags & SPARSE:
            runs.append(Run(offset, length, volume, start))
    if end < size:
        raise damaged("a file's extents do not add up")
    return MappedVolume(size, runs)
