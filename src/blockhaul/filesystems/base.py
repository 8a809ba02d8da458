"""The interface of a filesystem. What cannot be read exactly raises UnreadableError."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fastcrc import crc32

from blockhaul.runtime.errors import VolumeError
from blockhaul.trees.base import Item, UnreadableError
from blockhaul.volumes.base import Volume

EXPORT = "serve the disk with `blockhaul export`"

Note = Callable[[str], None]


class FilesystemError(VolumeError):
    """Files inside a disk cannot be read, though the backup of the disk is sound."""


@dataclass
class Node:
    """An inode."""

    number: int
    item: Item
    """With no path yet."""
    name_count: int = 1
    content: Callable[[], Volume] | None = None
    """Of a regular file. The volume is safe to read from many threads."""
    lacks: list[str] = field(default_factory=list)
    """What of it cannot be read, though the rest can."""


class Filesystem(ABC):
    """For one thread."""

    root: int

    @abstractmethod
    def node(self, number: int) -> Node: ...

    @abstractmethod
    def children(self, number: int, note: Note) -> Iterable[tuple[bytes, int]]:
        """A directory's names and numbers. `note` hears of entries that are left out."""

    def child(self, number: int, path: bytes) -> int | None:
        """The last name of a path, in the directory that the rest of the path leads to."""
        problems: list[str] = []
        name = path.rpartition(b"/")[2]
        entries = self.children(number, problems.append)
        found = next((child for each, child in entries if each == name), None)
        if found is None and problems:
            raise UnreadableError(problems[0])
        return found


def damaged(what: str) -> UnreadableError:
    return UnreadableError(
        f"the filesystem is damaged ({what}); use an older snapshot, or {EXPORT} and --writable, "
        "and check the filesystem there"
    )


def unsupported(what: str) -> UnreadableError:
    return UnreadableError(f"{what}, which blockhaul cannot read; {EXPORT}, and mount it")


def needs_replay(what: str) -> UnreadableError:
    return UnreadableError(
        f"{what}, so files may be stale or torn; {EXPORT} and --writable, and mount it, which "
        "replays the journal and leaves the backup as it is"
    )


def check_fits(volume: Volume, size: int) -> None:
    if size > volume.size:
        raise damaged(f"it claims {size:,} bytes, and has only {volume.size:,}")


def crc32c(state: int, data: bytes) -> int:
    """As Linux computes it, with no inversion before or after."""
    return crc32.iscsi(data, state ^ 0xFFFFFFFF) ^ 0xFFFFFFFF


def blanked(data: bytes, offset: int, length: int) -> bytes:
    return data[:offset] + bytes(length) + data[offset + length :]
