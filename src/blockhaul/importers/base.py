"""The interface of another tool's repository. A reader gets, lists, and never writes.

What is missing, altered or malformed raises DamageError, and what the reader cannot do raises
UnsupportedError. Each names the object or the feature. A wrong password raises WrongSecretError,
and a store that holds no such repository NoRepositoryError.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from blockhaul.runtime.errors import BlockhaulError, DamageError
from blockhaul.stores.base import Store

MAX_PIECE_SIZE = 1 << 30
_BELIEVED = 32 << 20


class UnsupportedError(BlockhaulError):
    """The other tool's repository uses a version or a feature that blockhaul cannot read."""


@dataclass(frozen=True, slots=True)
class Node:
    """A file, a directory or anything else that a directory holds."""

    name: bytes
    """As it was on disk. The reader need not check it."""
    mode: int
    """As `st_mode`, with the type."""
    size: int = 0
    """Of a regular file."""
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    """Unix nanoseconds."""
    target: bytes = b""
    """Of a symbolic link."""
    device: int = 0
    """As `st_rdev`."""
    xattrs: Mapping[bytes, bytes] = field(default_factory=dict)
    inode: tuple[int, int] | None = None
    """Equal for hard links to one file. None if it has only one name."""
    content_id: bytes = b""
    """Of a regular file. Within the repository, equal ones mean equal bytes."""
    handle: object = None
    """What the reader needs to find the content."""


class Piece(NamedTuple):
    """A part of a file, as the other tool stored it."""

    offset: int
    length: int
    key: str
    """Equal keys mean equal bytes. The reader can fetch the piece by it."""


@dataclass(frozen=True)
class ForeignSnapshot:
    id: str
    time: int
    """Unix nanoseconds."""
    host: str
    paths: tuple[str, ...]
    """What was backed up: paths, or a volume's id."""
    tags: tuple[str, ...]
    size: int | None
    """If it is known without reading more."""
    is_volume: bool
    """Whether its root is a regular file that holds a disk."""
    handle: object = field(default=None, compare=False, repr=False)


class Archive(ABC):
    """Safe to call from many threads."""

    id: str
    """The same wherever the repository is kept. Empty if snapshots' ids are unique without it."""

    @abstractmethod
    def snapshots(self, on_damage: Callable[[DamageError], None]) -> Sequence[ForeignSnapshot]:
        """The complete ones, oldest first. An unreadable one goes to `on_damage`."""

    @abstractmethod
    def root(self, snapshot: ForeignSnapshot) -> Node:
        """A directory or a regular file."""

    @abstractmethod
    def children(self, directory: Node) -> Sequence[Node]:
        """In any order."""

    @abstractmethod
    def pieces(self, file: Node) -> Iterator[Piece]:
        """In order, within the file's size and without overlap. The gaps hold zeros."""

    @abstractmethod
    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        """Each checked against its hash. Those that are stored side by side share a request."""


def read_range(store: Store, name: str, offset: int, length: int) -> memoryview:
    """Short if the object ends before the range. No wrong index sizes a large buffer."""
    if length > _BELIEVED and not store.get_into(
        name, offset + length - 1, memoryview(bytearray(1))
    ):
        length = 0
    buffer = memoryview(bytearray(length))
    return buffer[: store.get_into(name, offset, buffer) if length else 0]
