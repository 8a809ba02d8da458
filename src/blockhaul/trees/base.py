"""The interface of a tree: anything that can be walked in order and read file by file."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import msgspec

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job

FIRST_MTIME, LAST_MTIME = -(1 << 63), (1 << 64) - 1  # in 1677 and 2554: what MessagePack holds
MADE_UP = 1
"""As the device of a root: nothing is known of its mode, owner and time, and none is restored."""

Xattrs = dict[bytes, bytes]
OnProblem = Callable[[bytes, str], None]
"""Hears of a path and what went wrong with it. The walk goes on."""


class Item(msgspec.Struct, array_like=True, gc=False):
    """A file, a directory or anything else in a tree."""

    path: bytes
    """Names joined by `/`. The root's is empty."""
    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    """Unix nanoseconds."""
    size: int = 0
    """Of a regular file."""
    target: bytes = b""
    device: int = 0
    xattrs: Xattrs | None = None
    """None if they come with the content, and are unchanged if the stamp is."""
    link: bytes | None = None
    """For a file with several names, the first of them in the tree."""
    stamp: bytes = b""
    """If not empty, and equal to an earlier one with the same size and mtime, so is the content."""
    is_sparse: bool = False
    """Whether it may have holes, and so is read through `open` however small."""
    handle: object = None


class Reading(msgspec.Struct, array_like=True, gc=False):
    """How reading a file went."""

    length: int | None = 0
    """None if the file is to be left out."""
    xattrs: Xattrs | None = None
    problem: str | None = None


class Moved(NamedTuple):
    """A range that holds what an earlier state of the file held at `old_offset`."""

    offset: int
    length: int
    old_offset: int


class UnreadableError(VolumeError):
    """One file cannot be read, and the rest of its tree may be. The message is only the cause."""


class Content(ABC):
    """A file that is read from start to end, by one thread."""

    unchanged: Sequence[Moved] = ()
    """In order. What is known without reading, against the state that `open` was told of."""

    @abstractmethod
    def read_into(self, buffer: memoryview) -> int:
        """Returns the count. That is 0 only at a hole or at the end."""

    def skip_hole(self) -> int:
        """Go past the hole that starts here. Returns its length, or 0 if there is none."""
        return 0

    def seek(self, offset: int) -> None:
        raise UnreadableError("it can only be read from its start")

    def finish(self) -> Reading:
        """After the last read. The length is ignored."""
        return Reading()


class Tree(ABC):
    """`read_small` is called from many threads, and the rest from one."""

    is_stream = False
    """Whether its root is a regular file, and so all of it."""
    stamps_are_hashes = False
    """Whether equal stamps mean equal content, whatever the mtimes are."""

    @abstractmethod
    def walk(self, job: Job, on_problem: OnProblem) -> Iterator[Item]:
        """The root first, and all in the order of `sort_key`."""

    @abstractmethod
    def open(self, item: Item, old_stamp: bytes = b"") -> AbstractContextManager[Content]:
        """It and its content may raise UnreadableError."""

    def build_on(self, token: str) -> None:
        """Hear, before the walk, the token of the tree that old stamps come from."""
        return

    def find(self, path: bytes) -> Item | None:
        """For a repair. None if there is no such path, or no way to look one up."""
        return None

    def read_small(self, items: Sequence[Item], buffer: memoryview) -> list[Reading]:
        """Read regular files back to back, each into a place of its item's size."""
        readings, place = [], 0
        for item in items:
            try:
                with self.open(item) as content:
                    length = read_through(content, buffer[place : place + item.size])
                    readings.append(msgspec.structs.replace(content.finish(), length=length))
            except UnreadableError as error:
                readings.append(Reading(None, None, str(error)))
            place += item.size
        return readings


class Dense(io.RawIOBase):
    """Content with its holes as zeros."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._zeros = 0

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if not self._zeros and (count := self._content.read_into(buffer)):
            return count
        self._zeros = self._zeros or self._content.skip_hole()
        count = min(self._zeros, len(buffer))
        buffer[:count] = bytes(count)
        self._zeros -= count
        return count

    def fill(self, buffer: memoryview) -> int:
        """Returns the count, which is short only at the end."""
        done = 0
        while done < len(buffer) and (count := self.readinto(buffer[done:])):
            done += count
        return done


def read_through(content: Content, buffer: memoryview) -> int:
    with contextlib.closing(Dense(content)) as dense:
        return dense.fill(buffer)


def sort_key(path: bytes) -> bytes:
    """A directory, then all that is in it, and names by their bytes."""
    return path.replace(b"/", b"\0")


def is_within(path: bytes, directory: bytes) -> bool:
    return not directory or path == directory or path.startswith(directory + b"/")


def is_tree_path(path: bytes) -> bool:
    """Whether it cannot lead out of the tree."""
    whole = b"/%b/" % path
    return not path or not (b"//" in whole or b"/./" in whole or b"/../" in whole or 0 in path)


def is_made_up(path: bytes, device: int) -> bool:
    return not path and device == MADE_UP


def shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace") or "."
